"""Hugging Face's Accelerate."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakMethod, proxy, ref

from thinwire import extras

extras.require("accelerate", __name__)

from accelerate import Accelerator
from torch import nn

from thinwire.codecs.wrappers import CodecLike
from thinwire.integrations.checkpoints import load_from, save_to
from thinwire.integrations.common import optimizers_of
from thinwire.private_names import private, require_private
from thinwire.pytorch.equalise import sending_only_differences
from thinwire.pytorch.fsdp import FSDPHook
from thinwire.pytorch.hook import Hook
from thinwire.pytorch.register import register as register_model
from thinwire.pytorch.trickle.fsdp import FSDPTrickle
from thinwire.pytorch.trickle.hook import TrickleHook

# Each accelerator's hooks, by their models. A model that is freed takes its hook along.
_registered: WeakKeyDictionary[Accelerator, WeakKeyDictionary[nn.Module, Hook]] = (
    WeakKeyDictionary()
)


# `register` comes after `prepare`, by when DDP would have sent the whole model. The result is the
# same, so a model that is never registered loses nothing.
Accelerator.prepare_model = sending_only_differences()(Accelerator.prepare_model)


def register(
    accelerator: Accelerator,
    model: nn.Module,
    codec: CodecLike | None = None,
    *,
    sparse_codec: CodecLike | None = None,
) -> Hook:
    """Compress the gradients of `model`, as `accelerator.prepare` returned it.

    Call it once the optimizer is prepared too, and before `load_state`. From then on `save_state`
    and `load_state` include the hook, and `log` its `metrics()`. Under Trickle, `wait_for_everyone`
    and `end_training` call `hook.sync()`. `save_state`, and a prepared loader in eval mode, get
    the shared weights too.
    """
    if not isinstance(accelerator, Accelerator):
        raise TypeError(f"expected an Accelerator first, not {type(accelerator).__name__}")
    require_private(accelerator, "_models", "_optimizers")
    known = [each for each in accelerator._models if {*each.parameters()} == {*model.parameters()}]
    if not (known and getattr(model, "_is_accelerate_prepared", False)):
        raise ValueError("pass the model that accelerator.prepare() returned")
    scaler, optimizer = accelerator.scaler or False, optimizers_of(model, accelerator._optimizers)
    hook = register_model(
        model, codec, scaler=scaler, optimizer=optimizer, sparse_codec=sparse_codec
    )
    if accelerator not in _registered:
        hooks = _registered[accelerator] = WeakKeyDictionary()
        owner = proxy(accelerator)

        def live() -> list[Hook]:
            """A script that starts over, as with a smaller batch, has freed its earlier models."""
            return [each for module, each in hooks.items() if module in owner._models]

        def for_each(call: Callable[[Hook, str, str], None], folder: str) -> None:
            """Each hook has a file of its own."""
            for number, each in enumerate(live()):
                call(each, folder, f"thinwire_{number}")

        accelerator.log = _Logging(accelerator.log, live)
        accelerator.register_save_state_pre_hook(lambda _, __, folder: for_each(save_to, folder))
        accelerator.register_load_state_pre_hook(lambda _, folder: for_each(load_from, folder))
    if isinstance(hook, TrickleHook):
        _share_weights(accelerator, ref(known[-1]), hook)
    # An FSDP model and its hook hold each other, so a plain value would keep its own key alive.
    holds_model = isinstance(hook, FSDPHook | FSDPTrickle)
    _registered[accelerator][known[-1]] = proxy(hook) if holds_model else hook
    return hook


def _share_weights(accelerator: Accelerator, model: ref[nn.Module], hook: TrickleHook) -> None:
    """Scripts may save or evaluate on one rank alone, so only barriers can wait for the others."""

    def before(owner: Any, name: str, first: Callable[[], None], if_training: bool = True) -> None:
        """Have a method call `first`; unless `if_training`, only with the model in eval mode."""
        setattr(owner, name, _Preceded(getattr(owner, name), WeakMethod(first), model, if_training))

    hook.watch_for_own_weights()
    before(accelerator, "wait_for_everyone", hook.sync)
    before(accelerator, "end_training", hook.sync)
    before(accelerator, "save_state", hook.show_shared_point)
    for loader in private(accelerator, "_dataloaders"):
        before(loader, "begin", hook.show_shared_point, if_training=False)


@dataclass
class _StandIn:
    """For a method. Its copy is the method itself."""

    method: Callable[..., Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.method,)


@dataclass
class _Logging(_StandIn):
    """Adds the hooks' metrics to what is logged. Those of a second model get its number."""

    hooks: Callable[[], list[Hook]]

    def __call__(self, values: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        for number, hook in enumerate(self.hooks()):
            metrics = hook.metrics().items()
            values = {f"{k}_{number}" if number else k: each for k, each in metrics} | {**values}
        return self.method(values, *arguments, **options)


@dataclass
class _Preceded(_StandIn):
    """Calls another method `first`."""

    first: WeakMethod[Callable[[], None]]
    model: ref[nn.Module]
    if_training: bool

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        model, first = self.model(), self.first()
        if first and model is not None and (self.if_training or not model.training):
            first()
        return self.method(*arguments, **options)
