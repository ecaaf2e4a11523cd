"""Noticing a script that accumulates gradients without `no_sync()`."""

import functools
from collections.abc import Sequence

import torch
from torch.utils.hooks import unserializable_hook


class LeftoverCheck:
    """Sees whether the next backward pass adds to the gradients that the last one left."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._leftovers: dict[int, torch.Tensor | bool] = {}
        self._handles = [
            each.register_hook(unserializable_hook(functools.partial(self._look, each)))
            for each in parameters
            if each.requires_grad
        ]

    def _look(self, parameter: torch.Tensor, _: torch.Tensor) -> None:
        old = parameter.grad
        if id(parameter) not in self._leftovers:
            self._leftovers[id(parameter)] = old is not None and not old.is_sparse and old.any()

    def finish(self) -> bool:
        """Stop looking, and say whether it did."""
        for handle in self._handles:
            handle.remove()
        return any(self._leftovers.values())
