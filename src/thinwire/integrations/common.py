"""What the frameworks share: finding the optimizer, and keeping a hook in their checkpoints."""

import warnings
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from thinwire.codecs import parse
from thinwire.codecs.parse import CodecLike
from thinwire.codecs.stateful import Stateful
from thinwire.pytorch.hook import Hook
from thinwire.pytorch.register import register


class _Optimizers:
    """Several optimizers, as the one whose settings a hook follows."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self._optimizers = optimizers

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]


def optimizer_of(model: nn.Module, optimizers: Iterable[Optimizer]) -> Any:
    """What a hook should follow, from the optimizers of all of a framework's models."""
    parameters = set(model.parameters())
    own = [
        getattr(each, "optimizer", each)  # under Accelerate's wrapper
        for each in optimizers
        if any(parameters.intersection(group["params"]) for group in each.param_groups)
    ]
    return _Optimizers(own) if own[1:] else next(iter(own), None)


class LateHook:
    """For trainers, which wrap the model only when training begins. Until then `hook` is None."""

    def __init__(self, codec: CodecLike | None = None) -> None:
        self.hook: Hook | None = None
        self._codec = None if codec is None else parse.codec(codec)
        self._model: weakref.ref[nn.Module] | None = None

    def _register(self, model: nn.Module, scaler: Any, optimizers: Iterable[Optimizer]) -> Hook:
        """A second run on the same wrapper keeps its hook."""
        scaler, optimizer = scaler or False, optimizer_of(model, optimizers)
        if self.hook is not None and self._model is not None and self._model() is model:
            self.hook._follow(scaler, optimizer)
        else:
            self.hook = register(model, self._codec, scaler=scaler, optimizer=optimizer)
            self._model = weakref.ref(model)
        return self.hook

    def __getstate__(self) -> dict[str, Any]:
        """A hook belongs to its process, and trainers pickle callbacks to start others."""
        return {**vars(self), "hook": None, "_model": None}


def rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def _own_file(folder: str, name: str) -> Path:
    return Path(folder, f"{name}_rank_{rank_and_size()[0]}.pt")


def save_to(hook: Hook, folder: str, name: str = "thinwire") -> None:
    """Write this rank's state to a file of its own, as frameworks do for random states."""
    file = _own_file(folder, name)
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save(hook.state_dict(), file)


def load_from(hook: Hook, folder: str, name: str = "thinwire") -> None:
    """Undo `save_to`, by the rules of `restore`."""
    file = _own_file(folder, name)
    restore(hook, torch.load(file, "cpu", weights_only=True) if file.exists() else None)


def restore(hook: Hook, state: Mapping[str, Any] | None) -> None:
    """Continue from this rank's saved state, if it has one. All ranks must call this.

    A framework's checkpoint should stay usable after a change of codec or world size. So a state
    that does not fit is not an error here: residuals and momentum restart at zero, with a warning.
    """
    problem = "it has no state for some rank"
    loaded = False
    if state is not None:
        try:
            hook.load_state_dict(state)
            loaded = True
        except ValueError as error:
            problem, *_advice = str(error).split(";")
    outcomes = [(state and state["steps"], loaded)] * rank_and_size()[1]
    if len(outcomes) > 1:
        dist.all_gather_object(outcomes, outcomes[0])
    steps = next((each for each, _ in outcomes if each is not None), None)
    # If one rank restarts all do, as some state must be equal on all of them.
    if set(outcomes) == {(steps, True)}:
        return
    fresh: dict[str, Any] = {"steps": steps or 0, "has carried": False, "carried": {}}
    hook.load_state_dict(hook.state_dict() | fresh)
    if steps is not None and (isinstance(hook.codec, Stateful) or (state and state["carried"])):
        warnings.warn(
            f"thinwire's residuals and momentum restart at zero, as the checkpoint does not fit: "
            f"{problem}",
            stacklevel=2,
        )
