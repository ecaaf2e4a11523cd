"""Masks that keep zero rows exactly zero: a bit per row, set for zero, at a segment's end.

Adam would blow noise on an otherwise zero gradient up to full steps. A segment may begin or end
inside a row; its bit then speaks for the part that is in the segment.
"""

import functools
from typing import Any

import numpy as np
from numba import int64

from thinwire._kernels.cpu import pool
from thinwire._kernels.cpu.jit import Kernel, inline, kernel, reads, writes
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.tiles import LANES
from thinwire._kernels.cpu.trace import Memory, traced
from thinwire._kernels.dtypes import FLOATS, Array, DType, storage, unsigned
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


@traced
def _store_zeros(tile: Memory, at: Vector, count: Vector) -> None:
    tile.store(at, at.full(0, tile.dtype).repeat(LANES), count)


@inline
def hide(tile: Array, mask: Array, row: int, begin: int, end: int) -> None:
    """Clear the masked rows in `tile`, which holds the values from `begin` to `end`."""
    first, last = _rows(row, begin, end)
    for index in range(first, last):
        is_zero = (mask[index >> 3] >> (index & 7)) & 1
        stop = min((index + 1) * row, end) - begin
        for at in range(max(index * row - begin, 0), stop, LANES):
            _store_zeros(tile, at, (stop - at) * is_zero)  # a branch here would be unpredictable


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
        bits = values.load(at, LANES, unsigned(dtype), count)
        return ((bits << 1 if dtype in FLOATS else bits) != 0).view(np.uint16) != 0

    @inline
    def all_zero(values: Array, begin: int, end: int) -> bool:
        while not any_nonzero(values, begin, end - begin):
            begin += LANES
            if begin >= end:
                return True
        return False

    return all_zero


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
            # A task writes the bytes whose first row begins in it.
            begin = phase + (task - segment.first_task) * TASK
            first_byte = -(-begin // (8 * row)) if begin > phase else 0
            for byte in range(first_byte, -(-min(begin + TASK, end) // (8 * row))):
                bits = 0
                for bit in range(8):
                    low, high = (8 * byte + bit) * row, min((8 * byte + bit + 1) * row, end)
                    if low < high:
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
