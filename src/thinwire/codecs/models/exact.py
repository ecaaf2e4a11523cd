"""The arrays of a model that travel bit for bit: whole, or as changes from a base."""

from collections.abc import Iterator

import numpy as np
import xxhash

from thinwire._kernels.cpu import changes
from thinwire._kernels.cpu.scattered import Blocks, address_of, copy_arrays
from thinwire._kernels.dtypes import BYTE, Array
from thinwire._kernels.layout import starts_of
from thinwire.codecs.models.division import Division
from thinwire.codecs.models.packet import ModelPacket


def whole(division: Division, values: Array) -> Array:
    payload = np.empty(division.exact_bytes, BYTE)
    copy_arrays(division.exact_blocks, address_of(payload) + division.exact_offsets, values)
    return payload


def _by_width(
    division: Division, chosen: Array | bool = True
) -> Iterator[tuple[int, Array, Blocks]]:
    """Each width, with a mask of its blocks among the `chosen` ones, and those blocks."""
    blocks = division.exact_blocks
    widths = division.widths[blocks.arrays]
    for width in 1, 2, 4:
        if (own := (widths == width) & chosen).any():
            yield width, own, Blocks(*(each[own] for each in blocks))


def differences(division: Division, values: Array, base: Array) -> tuple[Array, Array, int, int]:
    """The payload, each block's length, and these arrays' digests in `base` and in `values`."""
    parts, lengths = [np.empty(0, BYTE)], np.empty(len(division.exact_blocks.sizes), np.int64)
    before = after = 0
    for width, own, blocks in _by_width(division):
        codes, lengths[own], old, new = changes.encode(
            blocks, width, base, values, division.outline.keys
        )
        parts, before, after = parts + codes, before + old, after + new
    return np.concatenate(parts), lengths, before, after


def witness(division: Division, payload: Array, lengths: Array, base: Array) -> int:
    """A digest of the first value that changes in each block. It shows an update applied twice."""
    blocks = Blocks(*(each[lengths > 0] for each in division.exact_blocks))
    starts, lengths = starts_of(lengths)[lengths > 0], lengths[lengths > 0]
    firsts, coded = np.zeros(len(starts), np.int64), lengths < blocks.sizes
    firsts[coded] = payload[np.add.outer(starts[coded], (2, 3))] @ (1, 256)
    widths, (memory, places) = division.widths[blocks.arrays], blocks.within(base)
    places = places + np.minimum(firsts * widths, blocks.sizes - widths)
    return xxhash.xxh3_64_intdigest(memory[places[:, None] + np.arange(4) % widths[:, None]].data)


def decode(packet: ModelPacket, chosen: Array, targets: Array, base: Array | None) -> None:
    """Write those of the `chosen` arrays that are exact."""
    division, payload = packet.division, packet.exact
    sources = address_of(payload) + division.exact_offsets if base is None else base
    moved = (chosen & ~division.is_lossy & (sources != targets)).nonzero()[0]
    copy_arrays(Blocks.of(division.outline.nbytes, moved), targets, sources)
    if base is not None:
        lengths, starts = packet.lengths, starts_of(packet.lengths)
        changed = chosen[division.exact_blocks.arrays] & (lengths > 0)
        for width, own, blocks in _by_width(division, changed):
            changes.patch(blocks, width, targets, payload, starts[own], lengths[own])
