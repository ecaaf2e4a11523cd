"""Leaving the zeros out of messages on NCCL, where both sides must know a message's length.

As in `squeeze.py`, a mask has a bit for each block of 32 bytes that is not zero. Here the masks go
first, and the host waits for them to learn the lengths. That wait stalls the GPU, so a team does it
only while a census, which nobody waits for, finds enough zeros. Either way the same bytes arrive.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thinwire._kernels.dtypes import Array
from thinwire.collectives.boxes import Box, Parts
from thinwire.collectives.device_team import DeviceTeam
from thinwire.collectives.torch_transport import Queued

_BLOCK = 32
_BYTES_PER_MASK_BYTE = 8 * _BLOCK
# What squeezing must save a rank: about a millisecond at 1 Gbit/s, and this share of its bytes.
_LEAST_SAVING, _WORTHWHILE = 1 << 17, 1 / 8
_SHORTEST = 4096  # on average; padding shorter messages for a mask would cost over 3%
USES_BETWEEN_CENSUSES = 32


class _Census:
    """Whether one kind of message is worth squeezing. All ranks of a team decide alike."""

    def __init__(self) -> None:
        self.uses, self.squeezes = 0, False
        self.unread: tuple[Queued, Tensor] | None = None  # each rank's count of used blocks


class SqueezingTeam(DeviceTeam):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._dealt, self._shared, self._is_large = _Census(), _Census(), False

    def padded(self, lengths: Array) -> Array:
        length = float(lengths.mean())
        self._is_large = length >= _SHORTEST and length * len(self._peers) >= _LEAST_SAVING
        if not self._is_large:
            return super().padded(lengths)
        return -(-lengths // _BYTES_PER_MASK_BYTE) * _BYTES_PER_MASK_BYTE

    def _deal(self, outbox: Box, inbox: Box) -> Queued:
        sent, size = outbox.parts, len(self.ranks)
        if not (
            self._is_large and self._squeezes(self._dealt, outbox.whole, sent.nbytes * size, sent)
        ):
            return super()._deal(outbox, inbox)
        leaving, masks = _used(outbox.whole), _blank(inbox, _of_masks(inbox.parts))
        super()._deal(Box(_pack(leaving), _of_masks(sent)), masks).block()
        sources, short_sent = _locate(leaving, sent)
        places, short_received = _locate(_unpack(masks.whole), inbox.parts)
        short = _blank(inbox, short_received)
        queued = super()._deal(Box(_chosen(outbox.whole, sources), short_sent), short)
        queued.then = functools.partial(_restore, short.whole, places, inbox.whole)
        return queued

    def _share(self, box: Box) -> Queued:
        parts = box.parts
        if not (self._is_large and self._squeezes(self._shared, box.own, parts.nbytes, parts)):
            return super()._share(box)
        masks = _blank(box, _of_masks(parts))
        masks.own.copy_(_pack(_used(box.own)))
        super()._share(masks).block()
        places, short_parts = _locate(_unpack(masks.whole), parts)
        short = Box(_chosen(box.whole, places), short_parts)  # the others' parts are yet to come
        queued = super()._share(short)
        queued.then = functools.partial(_restore, short.whole, places, box.whole)
        return queued

    def _squeezes(self, census: _Census, outgoing: Tensor, total: int, parts: Parts) -> bool:
        """The `outgoing` of all ranks have `total` bytes."""
        uses, size = census.uses, len(self.ranks)
        census.uses += 1
        if uses % USES_BETWEEN_CENSUSES == 0:
            counts = outgoing.new_zeros(size, dtype=torch.int64)
            counts[self.me] = _used(outgoing).sum()
            queued = super()._share(Box(counts.view(torch.uint8), Parts([8] * size, self.me)))
            census.unread = queued, counts
            if uses:  # it will have arrived by the next step
                return census.squeezes
        if census.unread:
            (queued, counts), census.unread = census.unread, None
            streams = torch.get_device_module(counts.device)
            with streams.stream(streams.Stream(counts.device)):  # not behind this step's work
                queued.block()
                share = 1 - _BLOCK * sum(counts.tolist()) / total
            saving = share * parts.nbytes * (size - 1) / size
            census.squeezes = share >= _WORTHWHILE and saving >= _LEAST_SAVING
        return census.squeezes


def _blocks(buffer: Tensor) -> Tensor:
    return buffer.view(torch.int64).view(-1, _BLOCK // 8)


def _blank(like: Box, parts: Parts) -> Box:
    return Box(like.whole.new_empty(parts.nbytes), parts)


def _chosen(buffer: Tensor, places: Tensor) -> Tensor:
    return _blocks(buffer)[places].view(-1).view(torch.uint8)


def _used(buffer: Tensor) -> Tensor:
    return _blocks(buffer).any(1)


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)


def _pack(used: Tensor) -> Tensor:
    return (used.view(torch.uint8).view(-1, 8) << _shifts(used)).sum(1, dtype=torch.uint8)


def _unpack(mask: Tensor) -> Tensor:
    return (mask[:, None] >> _shifts(mask) & 1).view(-1)


def _of_masks(parts: Parts) -> Parts:
    return Parts((length // _BYTES_PER_MASK_BYTE for length in parts.lengths), parts.me)


def _locate(used: Tensor, parts: Parts) -> tuple[Tensor, Parts]:
    """The numbers of the used blocks, and the parts that they make. This waits for the GPU."""
    places = used.nonzero().view(-1)
    ends = places.new_tensor([span.stop // _BLOCK for span in parts.spans])
    counts = np.diff([0, *torch.searchsorted(places, ends).tolist()])
    return places, Parts((counts * _BLOCK).tolist(), parts.me)


def _restore(short: Tensor, places: Tensor, out: Tensor) -> None:
    _blocks(out).zero_().index_copy_(0, places, _blocks(short))
