"""The part of an optimizer, or of several, that concerns one model."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

type ParameterGroup = dict[str, Any]


class Optimizers:
    """`given` is None, an optimizer or a list of them, each perhaps in a framework's wrapper."""

    def __init__(self, given: Any, parameters: Sequence[torch.Tensor]) -> None:
        self.parameters = parameters
        self._indices = {id(parameter): index for index, parameter in enumerate(parameters)}
        listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
        for each in listed:
            if not hasattr(each, "param_groups"):
                raise TypeError(f"optimizer must be an optimizer, not {type(each).__name__}")
        self.each: list[Any] = [
            getattr(each, "optimizer", each) for each in listed if self.updates(each)
        ]
        if listed and not self.each:
            raise ValueError("optimizer holds none of this model's parameters")

    def holds(self, parameter: torch.Tensor) -> bool:
        """Whether it is one of the model's."""
        return id(parameter) in self._indices

    def _holds_any(self, group: ParameterGroup) -> bool:
        return any(map(self.holds, group["params"]))

    def updates(self, optimizer: Optimizer) -> bool:
        """Whether `optimizer` holds any of the model's parameters."""
        return any(map(self._holds_any, optimizer.param_groups))

    @property
    def groups(self) -> list[ParameterGroup]:
        """The groups that hold any of the model's parameters. Loading a state replaces them."""
        return [g for each in self.each for g in each.param_groups if self._holds_any(g)]

    def members(self, group: ParameterGroup) -> list[int]:
        """The positions, among the model's parameters, of those in `group`."""
        return [self._indices[key] for key in map(id, group["params"]) if key in self._indices]

    def after_step(self, method: Callable[[Optimizer], None], of_any: bool = False) -> None:
        """Call `method`, while its object lives, when an optimizer updates the model, or any."""
        _listeners()[self] = weakref.WeakMethod(method), of_any


def is_sharded(optimizer: Any) -> bool:
    """By name, as importing PyTorch's distributed optimizers takes long, and warns."""
    return any(each.__name__ == "ZeroRedundancyOptimizer" for each in type(optimizer).__mro__)


@functools.cache
def _listeners() -> weakref.WeakKeyDictionary[Optimizers, Any]:
    """One hook serves all. A collected listener must not remove its own while PyTorch loops."""
    listeners: weakref.WeakKeyDictionary[Optimizers, Any] = weakref.WeakKeyDictionary()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def hook(optimizer: Optimizer, *_: object) -> None:
        for optimizers, (alive, of_any) in list(listeners.items()):
            if (call := alive()) and (of_any or optimizers.updates(optimizer)):
                call(optimizer)

    register_optimizer_step_post_hook(hook)
    return listeners
