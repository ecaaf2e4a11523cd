"""Masks that keep zero rows exactly zero: a bit per row, set for zero, at a segment's end.

Adam would blow noise on an otherwise zero gradient up to full steps. A segment may begin or end
inside a row; its bit then speaks for the part that is in the segment.
"""

import functools
from typing import Any

import numpy as np
from numba import int64

from thinwire._kernels.cpu import pool
from thinwire._kernels.cpu.dense.tiles import LANES, Tile
from thinwire._kernels.cpu.jit import Kernel, inline, kernel, reads, writes
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, traced
from thinwire._kernels.dtypes import BOOL, FLOATS, Array, DType, storage, unsigned
from thinwire._kernels.layout import SEGMENT, TASK, Layout

_NO_PAYLOADS = np.empty((0, 0), np.uint8)


@inline
def locate(segment: Any) -> tuple[int, int]:
    """The mask's offset in the payload, and how far into its row the segment begins."""
    if segment.row == 0:
        return 0, 0
    phase = segment.position % segment.row
    return segment.offset + segment.nbytes + (phase + segment.count) // -(8 * segment.row), phase


@inline
def _rows(row: int, begin: int, end: int) -> tuple[int, int]:
    # Unsigned division spares the correction that flooring needs.
    first, last = np.uint64(begin) // np.uint64(row), np.uint64(end - 1) // np.uint64(row)
    return int64(first), int64(last) + 1


@inline
def may_hide(mask: Array, row: int, begin: int, end: int) -> bool:
    """Whether a bit is set near those of the values from `begin` to `end`."""
    first, last = _rows(row, begin, end)
    byte = first >> 3
    while byte * 8 < last and mask[byte] == 0:
        byte += 1
    return byte * 8 < last


@inline
def expand(words: Array, mask: Array, row: int, begin: int, end: int) -> None:
    """Set a bit in `words` for each masked value of the tile that runs from `begin` to `end`."""
    index = _rows(row, begin, end)[0]
    for word in range(len(words)):
        low = at = begin + 64 * word
        bits, high = np.uint64(0), min(low + 64, end)
        while at < high:
            # Each row overwrites the bits from its start up. A branch would be unpredictable.
            above = ~np.uint64(0) << np.uint64(at - low)
            is_zero = np.uint64((mask[index >> 3] >> (index & 7)) & 1)
            bits = bits & ~above | above * is_zero
            at = (index + 1) * row
            index += at <= high
        words[word] = bits


@traced
def hide(tile: Tile, words: Memory) -> Tile:
    """Clear the values whose bits `expand` has set."""
    hidden = [(words.load(i // 4) >> LANES * (i % 4)).astype(np.uint16) for i in range(LANES)]
    return [bits.view(BOOL).select(0, vector) for bits, vector in zip(hidden, tile, strict=True)]


@inline
def count_shown(payload: Array, segment: Any) -> int:
    """How many of a segment's values lie in rows that are not masked."""
    if segment.row == 0:
        return segment.count
    at, phase = locate(segment)
    shown, end = 0, phase + segment.count
    for index in range(-(-end // segment.row)):
        length = min((index + 1) * segment.row, end) - max(index * segment.row, phase)
        shown += length * (1 - ((payload[at + (index >> 3)] >> (index & 7)) & 1))
    return shown


@functools.cache
def _zero_test(dtype: DType) -> Kernel:
    @traced
    def any_nonzero(values: Memory, at: Vector, count: Vector) -> Vector:
        bits = values.load(at, 2 * LANES, unsigned(dtype), count)
        return ((bits << 1 if dtype in FLOATS else bits) != 0).view(np.uint32) != 0

    @inline
    def all_zero(values: Array, begin: int, end: int) -> bool:
        # A short row takes no branch on its values.
        while end - begin > 2 * LANES:
            if any_nonzero(values, begin, 2 * LANES):
                return False
            begin += 2 * LANES
        return not any_nonzero(values, begin, end - begin)

    return all_zero


@traced
def _fetch_row(values: Memory, at: Vector) -> None:
    """The processor does not fetch ahead of masked loads by itself."""
    for lane in (0, LANES, 2 * LANES):
        values.prefetch(at + lane)


@functools.cache
def _marker(dtype: DType) -> Kernel:
    all_zero = _zero_test(dtype)

    @kernel(
        *(reads(dtype), reads(SEGMENT), reads(np.int64)),
        *(writes(np.uint8), reads(np.uint8, 2), int64, int64),
    )
    def mark(
        values: Array,
        segments: Array,
        task_segments: Array,
        payload: Array,
        merged: Array,
        first: int,
        last: int,
    ) -> None:
        for task in range(first, last):
            segment = segments[task_segments[task]]
            if segment.row == 0:
                continue
            at, phase = locate(segment)
            origin, end, row = segment.start - phase, phase + segment.count, segment.row
            ahead = row * max(16, 1024 // row)
            # A task writes the bytes whose first row begins in it.
            begin = phase + (task - segment.first_task) * TASK
            first_byte = -(-begin // (8 * row)) if begin > phase else 0
            for byte in range(first_byte, -(-min(begin + TASK, end) // (8 * row))):
                bits = 0
                for bit in range(8):
                    low, high = (8 * byte + bit) * row, min((8 * byte + bit + 1) * row, end)
                    if low < high:
                        _fetch_row(values, origin + low + ahead)
                        bits |= all_zero(values, origin + max(low, phase), origin + high) << bit
                for source in range(len(merged)):
                    bits &= merged[source, at + byte]
                payload[at + byte] = bits

    return mark


def write(values: Array, layout: Layout, payload: Array, merged: Array | None) -> None:
    """Fill in the masks. If `values` is the mean of `merged`, rows that cancelled stay shown."""
    tables = (layout.segments, layout.task_segments)
    merged = _NO_PAYLOADS if merged is None else merged
    kernel_ = _marker(values.dtype)
    pool.run(kernel_, len(tables[1]), layout.count, storage(values), *tables, payload, merged)


@functools.cache
def _idle_finder(dtype: DType) -> Kernel:
    all_zero = _zero_test(dtype)

    @kernel(reads(dtype), reads(SEGMENT), writes(np.bool_))
    def find(values: Array, segments: Array, idle: Array) -> None:
        for i, segment in enumerate(segments):
            idle[i] = all_zero(values, segment.start, segment.start + segment.count)

    return find


def idle_segments(values: Array, layout: Layout) -> Array:
    """Which segments hold nothing but zeros."""
    idle = np.empty(len(layout.segments), np.bool_)
    _idle_finder(values.dtype)(storage(values), layout.segments, idle)
    return idle
