"""Counting the exchanges that a script adds up, when it accumulates without `no_sync()`."""

import functools
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

# A hook on every parameter would slow each step. Several allow for some being unused.
_WITNESSES = 4


class Accumulation:
    """Looks whether a backward pass adds to the gradients that the last exchange left.

    Counts may be tensors on `place`, as reading them would stall a GPU.
    """

    def __init__(self, parameters: Sequence[Tensor], place: torch.device) -> None:
        self.earlier: Tensor | int = 0  # exchanges whose sum the last one quantised again
        self.most: Tensor | int = 0  # since the caller last cleared it
        self._place = place
        self._leftovers: dict[int, Tensor | None] = {}
        for part in np.array_split(range(len(parameters)), _WITNESSES):
            if witnesses := [parameters[i] for i in part if parameters[i].requires_grad]:
                smallest = min(witnesses, key=Tensor.numel)
                look = functools.partial(_look, self._leftovers, weakref.ref(smallest))
                weakref.finalize(self, smallest.register_hook(unserializable_hook(look)).remove)

    def count_exchange(self) -> None:
        """Call this once its backward pass has reached all parameters."""
        found = [each.to(self._place) for each in self._leftovers.values() if each is not None]
        self._leftovers.clear()
        if found:
            self.earlier = torch.stack(found).any() * (self.earlier + 1)
            self.most = self.earlier.clamp(min=self.most)
        else:
            self.earlier = 0


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _look(leftovers: dict[int, Tensor | None], witness: weakref.ref[Tensor], _: Tensor) -> None:
    # Under no_sync(), only the first pass after an exchange tells.
    if id(witness) not in leftovers and (parameter := witness()) is not None:
        old = parameter.grad
        leftovers[id(witness)] = None if old is None or old.is_sparse else old.any()
