"""Comparing magnitudes with a threshold, 64 values at a time.

Magnitudes are compared as signed integers, called keys: a float's bits without its sign, which
puts NaN above infinity, or an integer's unsigned magnitude with its top bit flipped.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from thinwire._kernels.cpu.bits import count_ones
from thinwire._kernels.cpu.dense.tiles import prefetch_ahead
from thinwire._kernels.cpu.jit import Kernel, inline
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, traced
from thinwire._kernels.dtypes import FLOATS, Array, DType

WORD = 64  # values per mask


class Keys(NamedTuple):
    """Kernel helpers for one dtype."""

    lowest: int  # zero's key
    highest: int
    load: Kernel  # (values, at) -> the keys of `WORD` values, with zeros past the array's end
    count_above: Kernel  # (values, threshold) -> how many keys exceed it


@traced
def above(keys: Vector, threshold: Vector) -> Vector:
    return (keys > threshold).view(np.int64)


@traced
def equal(keys: Vector, threshold: Vector) -> Vector:
    return (keys == threshold).view(np.int64)


@traced
def _look_ahead(values: Memory, at: Vector) -> None:
    prefetch_ahead(values, at, WORD)


@functools.cache
def keys_of(dtype: DType) -> Keys:
    signed = np.dtype(f"i{dtype.itemsize}")
    least, most = int(np.iinfo(signed).min), int(np.iinfo(signed).max)

    def to_keys(bits: Vector) -> Vector:
        if dtype in FLOATS:
            return bits & most
        return (abs(bits) if dtype.kind == "i" else bits) ^ least

    @traced
    def load_whole(values: Memory, at: Vector) -> Vector:
        return to_keys(values.load(at, WORD, signed))

    @traced
    def load_part(values: Memory, at: Vector, count: Vector) -> Vector:
        return to_keys(values.load(at, WORD, signed, count))

    @inline
    def load(values: Array, at: int) -> Any:
        _look_ahead(values, at)
        if at + WORD <= len(values):
            return load_whole(values, at)
        return load_part(values, at, len(values) - at)

    @inline
    def count_above(values: Array, threshold: int) -> int:
        at, count = 0, 0
        while at + WORD < len(values):
            count += count_ones(above(load_whole(values, at), threshold))
            at += WORD
        return count + count_ones(above(load_part(values, at, len(values) - at), threshold))

    return Keys(0 if dtype in FLOATS else least, most, load, count_above)
