"""Kernels that convert between coordinates and flat indices.

Each takes a table with a row per axis, and returns its first row that is out of range, or -1.
"""

import functools
from collections.abc import Iterable

import numba
import numpy as np

from thinwire._kernels.cpu.division import quotient, reciprocal, remainder
from thinwire._kernels.cpu.jit import Kernel, kernel, reads, writes
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import traced
from thinwire._kernels.dtypes import Array, DType

_AXIS, _LENGTH, _STRIDE, _MULTIPLIER, _SHIFT = range(5)

_int, _u = numba.int64, np.uint64
_quotient = traced(quotient)


def axis_table(axes: Iterable[tuple[int, int, int, int]]) -> Array:
    """The table for axes given as their number, length, stride and the number to divide by."""
    rows = [(*axis, *reciprocal(max(divisor, 1))) for *axis, divisor in axes]
    return np.array(rows, np.uint64).reshape(-1, _SHIFT + 1)


@functools.cache
def raveler(dtype: DType, rank: int, mode: str) -> Kernel:
    """A kernel that ravels rows; it divides by the lengths of the axes."""
    checked = mode == "raise"

    @traced
    def confine(coordinate: Vector, length: Vector, multiplier: Vector, shift: Vector) -> Vector:
        wide = coordinate.astype(f"{dtype.kind}8")
        if mode == "wrap":
            return remainder(wide, length, multiplier, shift)
        return (wide.maximum(0).minimum(length - 1) if mode == "clip" else wide).view(np.uint64)

    @kernel(reads(dtype, 2, "A"), reads(np.uint64, 2), writes(np.int64), _int, _int)
    def ravel(coords: Array, axes: Array, out: Array, first: int, last: int) -> int:
        for row in range(first, last):
            flat = _u(0)
            for number in range(rank):
                axis = axes[number]
                at = confine(
                    coords[_u(row), number], axis[_LENGTH], axis[_MULTIPLIER], axis[_SHIFT]
                )
                if checked and at >= axis[_LENGTH]:  # unsigned, so this catches negatives too
                    return row
                flat += at * axis[_STRIDE]
            out[_u(row)] = flat
        return -1

    return ravel


@functools.cache
def unraveler(dtype: DType, rank: int) -> Kernel:
    """A kernel that unravels indices; it divides by the strides, in the order of the table."""

    @kernel(reads(dtype, 1, "A"), reads(np.uint64, 2), writes(np.int64, 2), _int, _int)
    def unravel(flat: Array, axes: Array, out: Array, first: int, last: int) -> int:
        for row in range(first, last):
            rest = _u(flat[_u(row)])
            for step in range(rank):
                axis = axes[step]
                at = _quotient(rest, axis[_MULTIPLIER], axis[_SHIFT])
                if at >= axis[_LENGTH]:
                    return row
                out[_u(row), axis[_AXIS]] = at
                rest -= at * axis[_STRIDE]
            if rest:  # in a gap between elements, or the top bit, which the quotients ignore
                return row
        return -1

    return unravel
