"""Ascending positions in Elias-Fano code, whose size depends only on how many there are.

What is coded is each position less its index: the number of values skipped so far. That turns the
code into a plain bitmap when positions are dense, and into nothing when all are kept. The low bits
of all come first; then the high parts, in unary, unless they are bound to be zero.
"""

import functools
from typing import Any

import numpy as np

from thinwire._kernels.cpu.bits import (
    READ_BITS,
    append_ones,
    count_ones,
    merge_bytes,
    read_bits,
    store_word,
    trailing_zeros,
)
from thinwire._kernels.cpu.jit import Kernel, inline, kernel, reads
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.sparse.sparse_values import task_offsets
from thinwire._kernels.cpu.trace import Memory, stack_array, traced
from thinwire._kernels.dtypes import Array
from thinwire._kernels.formats import SHARE
from thinwire._kernels.layout import SEGMENT, TASK, Layout

_LANES = 8
_MAX_LOW_BITS = 48  # no array has more than 2**48 values

task_bytes = stack_array(np.uint8, TASK * _MAX_LOW_BITS // 8 + 16)
_new_cursor = stack_array(np.int64, 2)


def plan(counts: Array, kept: Array) -> tuple[Array, Array]:
    """The number of low bits that makes each code shortest, and the bytes that it then takes."""
    widths, kept = np.arange(_MAX_LOW_BITS + 1), kept[:, None]
    highest = (counts[:, None] - kept) >> widths
    bits = kept * widths + (kept + highest) * (highest > 0)
    return bits.argmin(axis=1), -(-bits.min(axis=1) // 8)


@inline
def _highest(segment: Any, share: Any) -> int:
    return (segment.count - share.kept) >> share.low_bits


@inline
def write(
    own: Array,
    segment: Any,
    share: Any,
    begin: int,
    offsets: Array,
    first: int,
    count: int,
    scratch: Array,
) -> None:
    """Add positions `begin + offsets[:count]`, from index `first` on, to a cleared code."""
    width, origin = share.low_bits, begin - first
    if width > 0:
        at, filled, word = 0, first * width & 7, 0
        for i in range(count):
            word |= ((origin + offsets[i] - i) & ((1 << width) - 1)) << filled
            store_word(scratch, at, word)
            filled += width
            at, word, filled = at + (filled >> 3), word >> (filled & ~7), filled & 7
        merge_bytes(own[first * width >> 3 :], scratch, at + (filled > 0))
    if _highest(segment, share) > 0:
        start = share.kept * width + first
        first_byte = (start + ((origin + offsets[0]) >> width)) >> 3
        start -= 8 * first_byte
        last_bit = start + ((origin + offsets[count - 1] - count + 1) >> width) + count - 1
        scratch[: (last_bit >> 3) + 1] = 0
        at, word = 0, 0
        for i in range(count):
            bit = start + ((origin + offsets[i] - i) >> width) + i
            word = (word if bit >> 6 == at else 0) | 1 << (bit & 63)
            at = bit >> 6
            store_word(scratch, 8 * at, word)
        merge_bytes(own[first_byte:], scratch, (last_bit >> 3) + 1)


@inline
def _unary_bits(own: Array, segment: Any, share: Any, bit: int, stop: int) -> int:
    """The unary part's next word, from `bit` to at most `stop`."""
    width = min(READ_BITS, stop - bit)
    if _highest(segment, share) == 0:
        return (1 << width) - 1
    return read_bits(own, share.kept * share.low_bits + bit, width)


@inline
def _seek(own: Array, segment: Any, share: Any, cursor: Array, target: int) -> None:
    """Move `cursor` on to the first position that is at least `target`."""
    width, stop = share.low_bits, share.kept + _highest(segment, share)
    bit, index = cursor[0], cursor[1]
    while bit < stop:
        word = _unary_bits(own, segment, share, bit, stop)
        after, following = index + count_ones(word), min(bit + READ_BITS, stop)
        if after > share.kept:
            break
        if ((following - after + 1) << width) + after > target:
            while word:
                one = bit + trailing_zeros(word)
                position = ((one - index) << width) + read_bits(own, index * width, width) + index
                if position >= target:
                    cursor[0], cursor[1] = one, index
                    return
                index, word = index + 1, word & (word - 1)
        bit, index = following, after
    cursor[0], cursor[1] = bit, index


@traced
def _join(ones: Memory, at: Vector, lows: Vector, run: tuple[Vector, ...], out: Memory) -> None:
    """Turn where ones are, and a word of low bits, into offsets."""
    width, origin, last = run
    lane = at.full(tuple(range(_LANES)))
    index, high = lane + at, ones.load(at, _LANES).astype(np.int64) - lane - at
    low = (lows >> (lane * width).minimum(63)) & ((width.full(1) << width) - 1)
    offset = (high << width) + low + index + origin
    out.store(at, offset.maximum(0).minimum(last).astype(out.dtype))


@inline
def locate(
    own: Array,
    segment: Any,
    share: Any,
    seed: int,
    begin: int,
    end: int,
    cursor: Array,
    offsets: Array,
) -> tuple[int, int]:
    """List the positions from `begin` to `end`; return the first one's index and their count.

    `cursor` holds a bit of the unary part and the ones before it: zeros, or what the call for the
    span before left there. Whatever the bytes, indices and offsets stay in range.
    """
    _seek(own, segment, share, cursor, begin)
    start, first, width = cursor[0], cursor[1], share.low_bits
    _seek(own, segment, share, cursor, end)
    ones, count, stop = task_offsets(), 0, min(cursor[0], start + TASK)
    for bit in range(start, stop, READ_BITS):
        count = append_ones(_unary_bits(own, segment, share, bit, stop), bit - start, ones, count)
    run = (width, ((start - first) << width) + first - begin, end - begin - 1)
    for i in range(0, count, min(_LANES, READ_BITS // max(width, 1))):
        _join(ones, i, read_bits(own, (first + i) * width, READ_BITS), run, offsets)
    return first, count


@functools.cache
def _checker() -> Kernel:
    @kernel(reads(np.uint8), reads(SEGMENT), reads(SHARE))
    def check(payload: Array, segments: Array, shares: Array) -> bool:
        offsets, cursor = task_offsets(), _new_cursor()
        for number, segment in enumerate(segments):
            own, share, found = payload[segment.offset :], shares[number], 0
            cursor[:] = 0
            for begin in range(0, segment.count, TASK):
                end = min(begin + TASK, segment.count)
                _, count = locate(own, segment, share, 0, begin, end, cursor, offsets)
                found += count
                ascending = True
                for i in range(1, count):
                    ascending &= offsets[i - 1] < offsets[i]
                if not ascending:
                    return False
            highest = _highest(segment, share)
            used = share.kept * share.low_bits + (share.kept + highest) * (highest > 0)
            if found != share.kept or read_bits(own, used, -used & 7):
                return False
            if cursor[0] != share.kept + highest:  # stopped at a one too many
                return False
        return True

    return check


def is_valid(payload: Array, layout: Layout, shares: Array) -> bool:
    """Whether each segment holds just its share of ascending positions, all in range."""
    return _checker()(payload, layout.segments, shares)
