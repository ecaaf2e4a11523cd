"""DDP's broadcast of buffers before a forward pass, in half a round trip and with only the changes.

Every rank keeps rank 0's buffers as they were last sent. So a rank that has changed its own gets
them back, as in plain DDP, though nothing travels for those that rank 0 left alone.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from thinwire._kernels.dtypes import BYTE, Array
from thinwire.collectives.transport import Transport, as_bytes
from thinwire.errors import PeerError
from thinwire.pytorch.equalise import bytes_of, spread

_BLOCK = 256  # bytes, which travel if any of them has changed


class BufferBroadcast:
    """`buffers` are the same on all ranks now. `homes` lists the ranks of each machine."""

    def __init__(
        self, transport: Transport, homes: Sequence[Sequence[int]], buffers: Sequence[Tensor]
    ) -> None:
        self._transport, self._homes = transport, homes
        self._blocks = _packed(_by_kind(buffers))

    def __call__(self, buffers: Sequence[Tensor]) -> int:
        """Give all ranks rank 0's. Return the bytes that this rank sent to other machines."""
        kinds, is_source = _by_kind(buffers), self._transport.rank == 0
        spans = _spans(kinds)
        if (count := spans[-1].stop) != len(self._blocks):  # one was replaced, on all ranks
            self._blocks = np.zeros((count, _BLOCK), BYTE)
        changed = np.zeros(count, bool)
        if is_source:
            earlier, self._blocks = self._blocks, _packed(kinds)
            changed = (earlier.view(np.uint64) != self._blocks.view(np.uint64)).any(1)
        size = np.frombuffer(count.to_bytes(8, "little"), BYTE)
        news = np.concatenate([size, np.packbits(changed)])
        sent = spread(self._transport, self._homes, news)
        if (news[:8] != size).any():
            raise PeerError(f"the buffers of ranks 0 and {self._transport.rank} differ in size")
        changed = np.unpackbits(news[8:], count=count).view(bool)
        sent += spread(self._transport, self._homes, as_bytes(blocks := self._blocks[changed]))
        if not is_source:
            self._blocks[changed] = blocks
            for tensors, span in zip(kinds, spans[1:], strict=True):
                flat = torch.from_numpy(self._blocks[span].ravel()).view(tensors[0].dtype)
                parts = _unflatten_dense_tensors(flat.to(tensors[0].device), tensors)
                _copy(tensors, parts)
        return sent


def _copy(tensors: list[Tensor], parts: tuple[Tensor, ...]) -> None:
    """PyTorch cannot write to a list of tensors if one is a conjugated or negated view."""
    if any(each.is_conj() or each.is_neg() for each in tensors):
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.copy_(part)
    else:
        torch._foreach_copy_(tensors, parts)


def _by_kind(buffers: Sequence[Tensor]) -> list[list[Tensor]]:
    kinds = defaultdict(list)
    for each in buffers:
        if each.numel():
            kinds[each.dtype, each.device].append(each)
    return [*kinds.values()]


def _spans(kinds: list[list[Tensor]]) -> list[slice]:
    """An empty one, and then each kind's blocks."""
    spans = [slice(0, 0)]
    for tensors in kinds:
        blocks = -(-sum(each.nbytes for each in tensors) // _BLOCK)
        spans.append(slice(spans[-1].stop, spans[-1].stop + blocks))
    return spans


def _packed(kinds: list[list[Tensor]]) -> Array:
    spans = _spans(kinds)
    blocks = np.zeros((spans[-1].stop, _BLOCK), BYTE)
    for tensors, span in zip(kinds, spans[1:], strict=True):
        data = bytes_of(_flatten_dense_tensors(tensors))
        blocks[span].ravel()[: len(data)] = data
    return blocks
