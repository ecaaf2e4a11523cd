"""Hugging Face's Accelerate."""

from collections.abc import Callable
from weakref import WeakKeyDictionary, proxy

from thinwire import extras

extras.require("accelerate", __name__)

from accelerate import Accelerator
from torch import nn

from thinwire.codecs.wrappers import CodecLike
from thinwire.integrations.checkpoints import load_from, save_to
from thinwire.integrations.common import optimizers_of
from thinwire.private_names import require_private
from thinwire.pytorch.fsdp import FSDPHook
from thinwire.pytorch.hook import Hook
from thinwire.pytorch.register import register as register_model

# Each accelerator's hooks, by their models. A model that is freed takes its hook along.
_registered: WeakKeyDictionary[Accelerator, WeakKeyDictionary[nn.Module, Hook]] = (
    WeakKeyDictionary()
)


def register(
    accelerator: Accelerator,
    model: nn.Module,
    codec: CodecLike | None = None,
    *,
    sparse_codec: CodecLike | None = None,
) -> Hook:
    """Compress the gradients of `model`, as `accelerator.prepare` returned it.

    Call it once the optimizer is prepared too, and before `load_state`. From then on `save_state`
    and `load_state` include the hook.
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

        def for_each(call: Callable[[Hook, str, str], None], folder: str) -> None:
            """A script that starts over, as with a smaller batch, has freed its earlier models."""
            live = [each for module, each in hooks.items() if module in owner._models]
            for number, each in enumerate(live):
                call(each, folder, f"thinwire_{number}")

        accelerator.register_save_state_pre_hook(lambda _, __, folder: for_each(save_to, folder))
        accelerator.register_load_state_pre_hook(lambda _, folder: for_each(load_from, folder))
    # An FSDP model and its hook hold each other, so a plain value would keep its own key alive.
    _registered[accelerator][known[-1]] = proxy(hook) if isinstance(hook, FSDPHook) else hook
    return hook
