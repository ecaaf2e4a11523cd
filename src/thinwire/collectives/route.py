"""Sending sparse entries to other ranks, in numbers that those do not know beforehand."""

import itertools
from collections.abc import Callable, Iterable

import numpy as np

from thinwire._kernels.dtypes import Array, DType
from thinwire.codecs import api, wire
from thinwire.codecs.base import Codec
from thinwire.collectives.transport import Transport, as_bytes


def _slices(counts: Iterable[int]) -> list[slice]:
    bounds = itertools.accumulate(counts, initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


class Route:
    """Sends rank i the next `counts[i]` entries, or all to all. They arrive in rank order."""

    def __init__(self, transport: Transport, coords: Array, counts: Array | None = None) -> None:
        self._transport, self._dtype = transport, coords.dtype
        self._to = [slice(0, len(coords))] * transport.size if counts is None else _slices(counts)
        width = _bytes_needed(coords)
        told = np.array([(part.stop - part.start, width) for part in self._to], np.int64)
        each = _slices([1] * transport.size)
        self.counts, widths = self._start(told, each, each)().T
        self._from = _slices(self.counts)
        self._coords = self.send(coords.astype(f"u{widths.max()}"))

    def send(self, rows: Array, then: Array | None = None) -> Callable[[], Array]:
        """Start sending a row per entry. Waiting gives those sent here, followed by `then`."""
        return self._start(rows, self._to, self._from, then)

    def send_encoded(self, rows: Array, codec: Codec, seed: int) -> Callable[[], Array]:
        """As `send`. This rank's own rows come back decoded too, so that all see the same."""
        transport, rank = self._transport, self._transport.rank
        seeds = [(seed + sender) % 2**64 for sender in range(transport.size)]
        spans = [(part.start, part.stop) for part in self._to]
        encoded = {span: api.encode(rows[slice(*span)], codec, seeds[rank]) for span in set(spans)}
        arrived = np.empty((self._from[-1].stop, *rows.shape[1:]), rows.dtype)
        packets = [
            wire.blank(codec, rows.dtype, arrived[part].shape, seed)
            for part, seed in zip(self._from, seeds, strict=True)
        ]
        packets[rank] = encoded[spans[rank]]
        wait = transport.start(
            {peer: encoded[spans[peer]].payload for peer in transport.peers},
            {peer: packets[peer].payload for peer in transport.peers},
        )

        def finish() -> Array:
            wait()
            for packet, part in zip(packets, self._from, strict=True):
                api.decode(packet, out=arrived[part])
            return arrived

        return finish

    def coords(self) -> Array:
        """Wait for the coordinates of the entries sent here."""
        return self._coords().astype(self._dtype)

    def _start(
        self, rows: Array, to: list[slice], from_: list[slice], then: Array | None = None
    ) -> Callable[[], Array]:
        rank, peers = self._transport.rank, self._transport.peers
        then, end = rows[:0] if then is None else then, from_[-1].stop
        arrived = np.empty((end + len(then), *rows.shape[1:]), rows.dtype)
        wait = self._transport.start(
            {peer: as_bytes(rows[to[peer]]) for peer in peers},
            {peer: as_bytes(arrived[from_[peer]]) for peer in peers},
        )
        arrived[from_[rank]], arrived[end:] = rows[to[rank]], then

        def finish() -> Array:
            wait()
            return arrived

        return finish


def _bytes_needed(coords: Array) -> int:
    """The width of an unsigned type from which the coordinates can be cast back."""
    narrowest: DType = np.min_scalar_type(coords.max(initial=0))
    return coords.itemsize if coords.min(initial=0) < 0 else narrowest.itemsize
