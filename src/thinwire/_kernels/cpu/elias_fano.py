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
    count_ones,
    merge_bytes,
    read_bits,
    store_word,
    trailing_zeros,
)
from thinwire._kernels.cpu.jit import Kernel, inline, kernel, reads
from thinwire._kernels.cpu.sparse_values import SHARE, task_offsets
from thinwire._kernels.cpu.trace import stack_array
from thinwire._kernels.dtypes import Array
from thinwire._kernels.layout import SEGMENT, TASK, Layout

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
    width, kept, highest = share.low_bits, share.kept, _highest(segment, share)
    bit, index, count = cursor[0], cursor[1], 0
    while bit < kept + highest:
        step = min(READ_BITS, kept + highest - bit)
        word = read_bits(own, kept * width + bit, step) if highest > 0 else (1 << step) - 1
        after = index + count_ones(word)
        if after > kept:
            break
        if count == 0 and ((bit + step - after + 1) << width) + after <= begin:
            word, index = 0, after
        while word:
            one = bit + trailing_zeros(word)
            position = ((one - index) << width) + read_bits(own, index * width, width) + index
            if position >= end or count == TASK:
                cursor[0], cursor[1] = one, index
                return index - count, count
            offsets[np.uint64(count)] = position - begin
            count, index, word = count + (position >= begin), index + 1, word & (word - 1)
        bit += step
    cursor[0], cursor[1] = bit, index
    return index - count, count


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
