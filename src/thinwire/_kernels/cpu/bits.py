"""Bit masks held in int64 words, and bit streams held in bytes, lowest bit first."""

import numpy as np

from thinwire._kernels.cpu.jit import inline
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, traced
from thinwire._kernels.dtypes import Array

READ_BITS = 56  # what one load holds, wherever in a byte it starts
APPEND_STEP = 4  # `append_ones` may write this many items past those that it finds


@traced
def count_ones(word: Vector) -> Vector:
    return word.apply("ctpop")


def _trailing_zeros(word: Vector) -> Vector:
    return ((word - 1) & ~word).apply("ctpop")


trailing_zeros = traced(_trailing_zeros)


@traced
def _append_some(word: Vector, base: Vector, found: Memory, at: Vector) -> Vector:
    for i in range(APPEND_STEP):
        found.store(at + i, (base + _trailing_zeros(word)).astype(found.dtype))
        word &= word - 1
    return word


@inline
def append_ones(word: int, base: int, found: Array, count: int) -> int:
    """Add `base` plus the index of each set bit to `found[:count]`; return the new count."""
    end = count + count_ones(word)
    while True:  # writing too many is cheaper than a branch per bit
        word = _append_some(word, base, found, count)
        count += APPEND_STEP
        if count >= end:
            return end


@traced
def _load_word(stream: Memory, at: Vector) -> Vector:
    return stream.load(at, 1, np.int64)


@traced
def _load_last_word(stream: Memory, at: Vector, count: Vector) -> Vector:
    return stream.load(at, 8, np.uint8, count).view(np.int64)


@traced
def store_word(stream: Memory, at: Vector, word: Vector) -> None:
    stream.store(at, word)


@inline
def read_bits(stream: Array, bit: int, width: int) -> int:
    """Up to `READ_BITS` bits. Those past the end of `stream` are zero."""
    at, left = bit >> 3, len(stream) - (bit >> 3)
    word = _load_word(stream, at) if left >= 8 else _load_last_word(stream, at, left)
    return (word >> (bit & 7)) & ((1 << width) - 1)


@traced
def _merge_byte(stream: Memory, at: Vector, byte: Vector) -> None:
    stream.atomic("or", at, byte)


@inline
def merge_bytes(stream: Array, part: Array, count: int) -> None:
    """Begin a cleared `stream` with `part[:count]`. Other threads may share its two end bytes."""
    if count > 0:
        _merge_byte(stream, 0, part[0])
        for i in range(1, count - 1):
            stream[i] = part[i]
        _merge_byte(stream, count - 1, part[count - 1])
