"""A model's tensors as flat buffers that kernels may change."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from thinwire._kernels.dtypes import Buffer
from thinwire.arrays import interop
from thinwire.pytorch.parameters import in_memory_order

_HEAD = 16


class FlatTensors:
    """`tensors` is asked each time, as PyTorch may move them. Empty ones are left out."""

    def __init__(self, tensors: Callable[[], Iterable[Tensor]]) -> None:
        self._tensors = tensors
        self._addresses: list[int] | None = None  # at which the buffers are views
        self._buffers: list[Buffer] = []

    def layouts(self) -> list[list[int]]:
        """Each tensor's shape in memory."""
        return [[*in_memory_order(each).shape] for each in self._tensors()]

    @torch.no_grad()
    def heads(self, place: torch.device) -> Tensor:
        """A copy of each tensor's first few values in memory."""
        heads = (each.as_strided([min(each.numel(), _HEAD)], [1]) for each in self._tensors())
        return torch.cat([each.to(place) for each in heads])

    @contextmanager
    def opened(self) -> Iterator[list[Buffer]]:
        """Those that cannot be viewed are copied, and written back."""
        tensors = [*self._tensors()]
        if (addresses := [*map(Tensor.data_ptr, tensors)]) == self._addresses:
            yield self._buffers
            return
        ordered = [in_memory_order(each) for each in tensors if each.numel()]
        buffers = [interop.as_buffer(each.contiguous().view(-1)) for each in ordered]
        flat = zip(ordered, map(interop.as_tensor, buffers), strict=True)
        copied = [(each, copy) for each, copy in flat if copy.data_ptr() != each.data_ptr()]
        self._addresses, self._buffers = (None, []) if copied else (addresses, buffers)
        yield buffers
        for tensor, copy in copied:
            tensor.copy_(copy.view_as(tensor))
