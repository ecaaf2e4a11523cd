"""Masks that keep zero rows exactly zero: a bit per row, set for zero, at a segment's end.

Adam would blow noise on an otherwise zero gradient up to full steps. A segment may begin or end
inside a row; its bit then speaks for the part that is in the segment.
"""

import functools
from typing import Any

import numpy as np
from numba import int64

from thinwire._kernels.cpu import crew
from thinwire._kernels.cpu.bits import READ_BITS, count_ones, read_bits
from thinwire._kernels.cpu.dense.tiles import LANES, Tile
from thinwire._kernels.cpu.jit import Kernel, inline, kernel, reads, writes
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, stack_array, traced
from thinwire._kernels.dtypes import BOOL, FLOATS, Array, DType, storage, unsigned
from thinwire._kernels.layout import SEGMENT, TASK, TILE, Layout

_NO_PAYLOADS = np.empty((0, 0), np.uint8)
_WORD = 32  # values that are tested, or hidden, at once
_NARROW = 16  # up to this length, rows are tested eight at a time
_FRACTION_BITS = 20  # of the fixed-point row numbers within a tile


@inline
def locate(segment: Any) -> tuple[int, int]:
    """The mask's offset in the payload, and how far into its row the segment begins."""
    if segment.row == 0:
        return 0, 0
    phase = segment.position % segment.row
    return segment.offset + segment.nbytes + (phase + segment.count) // -(8 * segment.row), phase


@traced
def _spread(rows: Vector, fraction: Vector, step: Vector) -> Vector:
    """A bit for each of 32 values, from the bits of their rows."""
    index = (step.astype(np.uint32) * tuple(range(_WORD)) + fraction) >> _FRACTION_BITS
    return ((rows.astype(np.uint32) >> index) & 1 != 0).view(np.uint32)


@inline
def expand(words: Array, mask: Array, row: int, begin: int) -> bool:
    """If the tile at `begin` has masked values, set their bits in `words` and return True."""
    first = int64(np.uint64(begin) // np.uint64(row))  # unsigned, so that nothing is floored
    # To a tile, all rows that are longer than itself look alike.
    length = min(row, TILE)
    step = int64(np.uint32(1 << _FRACTION_BITS) // np.uint32(length)) + 1
    at = (length - min((first + 1) * row - begin, length)) * step
    index, last = first, first + ((at + (TILE - 1) * step) >> _FRACTION_BITS)
    while read_bits(mask, index, min(last + 1 - index, READ_BITS)) == 0:
        index += READ_BITS
        if index > last:
            return False
    for word in range(len(words)):
        rows = read_bits(mask, first + (at >> _FRACTION_BITS), _WORD)
        words[word] = _spread(rows, at & ((1 << _FRACTION_BITS) - 1), step)
        at += _WORD * step
    return True


@traced
def hides_all(words: Memory) -> Vector:
    return words.load(0, TILE // _WORD).fold(Vector.__and__) == 2**_WORD - 1


@traced
def hide(tile: Tile, words: Memory) -> Tile:
    """Clear the values whose bits `expand` has set."""
    hidden = [(words.load(i // 2) >> LANES * (i % 2)).astype(np.uint16) for i in range(LANES)]
    return [bits.view(BOOL).select(0, vector) for bits, vector in zip(hidden, tile, strict=True)]


@inline
def count_shown(payload: Array, segment: Any) -> int:
    """How many of a segment's values lie in rows that are not masked."""
    if segment.row == 0:
        return segment.count
    at, phase = locate(segment)
    mask, end = payload[at : segment.offset + segment.nbytes], phase + segment.count
    rows = 0
    for bit in range(0, 8 * len(mask), READ_BITS):
        rows += count_ones(read_bits(mask, bit, READ_BITS))
    before = phase * read_bits(mask, 0, 1)
    after = -end % segment.row * read_bits(mask, (end - 1) // segment.row, 1)
    return segment.count - (rows * segment.row - before - after)


@functools.cache
def _zero_tests(dtype: DType) -> tuple[Kernel, Kernel]:
    @traced
    def nonzero(values: Memory, at: Vector, count: Vector) -> Vector:
        bits = values.load(at, _WORD, unsigned(dtype), count)
        return ((bits << 1 if dtype in FLOATS else bits) != 0).view(np.uint32)

    @inline
    def all_zero(values: Array, begin: int, end: int) -> bool:
        # A short row takes no branch on its values.
        while end - begin > _WORD:
            if nonzero(values, begin, _WORD):
                return False
            begin += _WORD
        return not nonzero(values, begin, end - begin)

    return nonzero, all_zero


@traced
def _mark_narrow_rows(flags: Memory, at: Vector, row: Vector) -> Vector:
    """A mask's byte, from the `row` bytes that hold a bit for each nonzero value of its rows."""
    # Four rows fit in a word. The second four begin on a byte, or in the middle of one.
    low, high = (flags.load(start, 1, np.int64).repeat(8) for start in (at, at + (row >> 1)))
    shifts = row * (0, 1, 2, 3, 0, 1, 2, 3) + (row & 1) * (0, 0, 0, 0, 4, 4, 4, 4)
    words = low.shuffle((0, 1, 2, 3, 8, 9, 10, 11), high)
    return (words & (((row.full(1) << row) - 1) << shifts) == 0).view(np.uint8)


@traced
def _store_flags(flags: Memory, at: Vector, word: Vector) -> None:
    flags.store(at, word.astype(np.uint32))


@traced
def _fetch_row(values: Memory, at: Vector) -> None:
    """The processor does not fetch ahead of masked loads by itself."""
    for lane in (0, LANES, 2 * LANES):
        values.prefetch(at + lane)


@functools.cache
def _marker(dtype: DType) -> Kernel:
    nonzero, all_zero = _zero_tests(dtype)
    new_flags = stack_array(np.uint8, TASK // 8 + 4 * _NARROW)

    @inline
    def flag_nonzero(flags: Array, values: Array, phase: int) -> None:
        """A bit per value, after `phase` clear ones."""
        _store_flags(flags, 0, nonzero(values, 0, len(values)) << phase)
        at, byte = _WORD - phase, _WORD // 8
        while at + _WORD <= len(values):
            _fetch_row(values, at + 1024)
            _store_flags(flags, byte, nonzero(values, at, _WORD))
            at, byte = at + _WORD, byte + _WORD // 8
        for extra in range(0, 2 * _WORD, _WORD):  # the tail, and the rest of its row
            word = nonzero(values, at + extra, len(values) - at - extra)
            _store_flags(flags, byte + extra // 8, word)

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
        flags = new_flags()
        for task in range(first, last):
            segment = segments[task_segments[task]]
            if segment.row == 0:
                continue
            at, phase = locate(segment)
            origin, end, row = segment.start - phase, phase + segment.count, segment.row
            # A task writes the bytes whose first row begins in it.
            begin = phase + (task - segment.first_task) * TASK
            first_byte = -(-begin // (8 * row)) if begin > phase else 0
            last_byte = -(-min(begin + TASK, end) // (8 * row))
            mask = payload[at + first_byte : at + last_byte]
            low, high = 8 * row * first_byte, min(8 * row * last_byte, end)
            if row <= _NARROW and low < high:
                own = values[origin + max(low, phase) : origin + high]
                flag_nonzero(flags, own, max(phase - low, 0))
                for byte in range(len(mask)):
                    mask[byte] = _mark_narrow_rows(flags, byte * row, row)
                mask[-1] &= 0xFF >> (8 * row * last_byte - high) // row
            else:
                ahead = row * max(16, 1024 // row)
                for byte in range(len(mask)):
                    bits = 0
                    for bit in range(8):
                        if low < end:
                            _fetch_row(values, origin + low + ahead)
                            start, stop = origin + max(low, phase), origin + min(low + row, end)
                            bits |= all_zero(values, start, stop) << bit
                        low += row
                    mask[byte] = bits
            for source in range(len(merged)):
                theirs = merged[source, at + first_byte :]
                for byte in range(len(mask)):
                    mask[byte] &= theirs[byte]

    return mark


def write(values: Array, layout: Layout, payload: Array, merged: Array | None) -> None:
    """Fill in the masks. If `values` is the mean of `merged`, rows that cancelled stay shown."""
    tables = (layout.segments, layout.task_segments)
    merged = _NO_PAYLOADS if merged is None else merged
    kernel_ = _marker(values.dtype)
    crew.run(kernel_, len(tables[1]), layout.count, storage(values), *tables, payload, merged)


@functools.cache
def _idle_finder(dtype: DType) -> Kernel:
    _, all_zero = _zero_tests(dtype)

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
