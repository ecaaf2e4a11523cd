"""Single instructions that Numba has no name for, for kernels that work on one value at a time."""

import numpy as np

from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, traced


@traced
def bit_length(number: Vector) -> Vector:
    """As `int.bit_length`, for a uint64."""
    for shift in (1, 2, 4, 8, 16, 32):
        number |= number >> shift
    return number.apply("ctpop").view(np.int64)


@traced
def choose(condition: Vector, if_true: Vector, if_false: Vector) -> Vector:
    """A conditional expression without a branch."""
    return condition.select(if_true, if_false)


@traced
def prefetch(array: Memory, byte_offset: Vector) -> None:
    """Ask for a cache line of an array with any strides. It may lie outside the array."""
    array.prefetch(byte_offset.astype(np.int64) >> (array.dtype.itemsize.bit_length() - 1))
