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
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._is_cleared = False

    def note_step(self, optimizer: Optimizer) -> None:
        if not self._is_cleared:
            self._optimizers.add(optimizer)

    @torch.no_grad()
    def refuse(self, parameters: Sequence[Tensor]) -> None:
        """Looks once, when an optimizer has stepped. Copies may lie end to end in one tensor."""
        if self._is_cleared or not self._optimizers:
            return
        held = {p for each in self._optimizers for g in each.param_groups for p in g["params"]}
        left_out = [_local(each) for each in parameters if each not in held]
        if (weight := next(filter(_varies, left_out), None)) is not None:
            # Where some parameters are trained, an equal tensor may just be another model's.
            least = weight.itemsize + (len(left_out) < len(parameters))
            others = filter(has_own_bytes, map(_local, held - {*parameters}))
            if any(each.itemsize >= least and _begins_with_copy(each, weight) for each in others):
                raise ValueError(
                    "the optimizer trains copies of the weights, and writing those back would "
                    "erase what Trickle brings from other machines; give it the model's own "
                    "parameters, and compute in 16 bits with autocast or MixedPrecisionPolicy"
                )
        self._is_cleared = True


def _local(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def _varies(tensor: Tensor) -> bool:
    flat = tensor.flatten()
    return bool((flat != flat[:1]).any())


def _begins_with_copy(tensor: Tensor, weight: Tensor) -> bool:
    is_alias = tensor.untyped_storage().data_ptr() == weight.untyped_storage().data_ptr()
    return not is_alias and tensor.flatten()[: weight.numel()].to(weight).equal(weight.flatten())
