"""Noticing an optimizer that trains copies of the weights, which the script then writes back."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from thinwire.pytorch.equalise import has_own_bytes


class MasterWeights:
    """Each such write would erase what the other machines have taught this one."""

    def __init__(self) -> None:
        self._suspects: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._is_cleared = False

    def note_step(self, optimizer: Optimizer, holds_weights: bool) -> None:
        self._is_cleared |= holds_weights
        if not self._is_cleared:
            self._suspects.add(optimizer)

    @torch.no_grad()
    def refuse(self, weights: Sequence[Tensor]) -> None:
        """The copies are each a tensor, or lie end to end in one."""
        if self._is_cleared or not self._suspects:
            return
        flat = (each.flatten() for each in weights)
        first = next((each for each in flat if (each != each[:1]).any()), None)
        groups = (group for each in self._suspects for group in each.param_groups)
        held = (getattr(each, "_local_tensor", each) for g in groups for each in g["params"])
        if first is not None and any(
            each.flatten()[: len(first)].to(first).equal(first)
            for each in filter(has_own_bytes, held)
        ):
            raise ValueError(
                "the optimizer trains copies of the weights, and writing those back would erase "
                "what Trickle brings from other machines; give it the model's own float32 "
                "parameters, and compute in 16 bits with autocast or FSDP's MixedPrecisionPolicy"
            )
        self._is_cleared = True
