"""Kernels that convert between coordinates and flat indices.

Each takes a table with a row per axis, and returns its first row that is out of range, or -1.
"""

import functools
from collections.abc import Sequence

import numba
import numpy as np

from thinwire._kernels.cpu.arrays.columns import ROWS_AT_ONCE, store_columns
from thinwire._kernels.cpu.division import quotient, reciprocal, remainder
from thinwire._kernels.cpu.jit import Kernel, inline, kernel, reads, writes
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, traced
from thinwire._kernels.dtypes import Array, DType

_COLUMNS = 4
_LENGTH, _STRIDE, _MULTIPLIER, _SHIFT = range(_COLUMNS)

# Strays tend to come in crowds, so this many rows after one are confined without a branch.
_ROWS_AFTER_STRAY = 256

_int, _u = numba.int64, np.uint64


def axis_table(shape: Sequence[int], strides: Sequence[int], divisors: Sequence[int]) -> Array:
    """The table of lengths and strides, with the reciprocal of a number for each axis."""
    axes = zip(shape, strides, divisors, strict=True)
    rows = [(length, stride, *reciprocal(max(divisor, 1))) for length, stride, divisor in axes]
    return np.array(rows, np.uint64).reshape(-1, _COLUMNS)


@functools.cache
def raveler(dtype: DType, rank: int, mode: str) -> Kernel:
    """A kernel that ravels rows. Its table divides by the lengths."""
    raises = mode == "raise"

    @traced
    def confine(coordinate: Vector, length: Vector, multiplier: Vector, shift: Vector) -> Vector:
        wide = coordinate.astype(f"{dtype.kind}8")
        if mode == "wrap":
            return remainder(wide, length, multiplier, shift)
        return wide.maximum(0).minimum(length - 1).view(np.uint64)

    @inline
    def ravel_until_stray(coords: Array, axes: Array, out: Array, first: int, last: int) -> int:
        for row in range(first, last):
            flat = _u(0)
            for axis in range(rank):
                at = _u(coords[_u(row), axis])  # a negative coordinate becomes a huge one
                if at >= axes[axis, _LENGTH]:
                    return row
                flat += at * axes[axis, _STRIDE]
            out[_u(row)] = flat
        return last

    @kernel(reads(dtype, 2, "A"), reads(np.uint64, 2), writes(np.int64), _int, _int)
    def ravel(coords: Array, axes: Array, out: Array, first: int, last: int) -> int:
        while first < last:
            stray = ravel_until_stray(coords, axes, out, first, last)
            if raises and stray < last:
                return stray
            first = min(stray + _ROWS_AFTER_STRAY, last)
            for row in range(_u(stray), _u(first)):
                flat = _u(0)
                for axis in range(rank):
                    line = axes[axis]
                    at = confine(coords[row, axis], line[_LENGTH], line[_MULTIPLIER], line[_SHIFT])
                    flat += at * line[_STRIDE]
                out[row] = flat
        return -1

    return ravel


@functools.cache
def unraveler(dtype: DType, outermost_first: tuple[int, ...]) -> Kernel:
    """A kernel that unravels indices. Its table divides by the strides."""

    @traced
    def unravel_rows(
        flat: Memory, axes: Memory, out: Memory, row: Vector, count: Vector | None = None
    ) -> Vector:
        """Return the lane of the first bad index, or `ROWS_AT_ONCE`."""
        rest = flat.load(row, ROWS_AT_ONCE, count=count).astype(np.uint64)
        columns, bad = {}, rest < 0
        for axis in outermost_first:
            length, stride, *divisor = (axes.load(axis * _COLUMNS + n) for n in range(_COLUMNS))
            columns[axis] = quotient(rest, *divisor)
            bad |= columns[axis] >= length
            rest -= columns[axis] * stride
        store_columns(out, row, [columns[axis] for axis in sorted(columns)], count)
        # What is left lies in a gap between elements, or is the top bit, which quotients ignore.
        lanes = (bad | (rest != 0)).view(np.uint8)
        return (~lanes & (lanes - 1)).apply("ctpop").astype(np.int64)

    @kernel(reads(dtype), reads(np.uint64, 2), writes(np.int64, 2), _int, _int)
    def unravel(flat: Array, axes: Array, out: Array, first: int, last: int) -> int:
        rest = (last - first) % ROWS_AT_ONCE
        for row in range(first, last - rest, ROWS_AT_ONCE):
            lane = unravel_rows(flat, axes, out, row)
            if lane < ROWS_AT_ONCE:
                return row + lane
        lane = unravel_rows(flat, axes, out, last - rest, rest)
        return last - rest + lane if lane < rest else -1

    return unravel
