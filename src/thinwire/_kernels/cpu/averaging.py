"""The plain mean of arrays that lie apart."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from numba import float64, int64

from thinwire._kernels.cpu import crew
from thinwire._kernels.cpu.dense.tiles import LANES
from thinwire._kernels.cpu.jit import Kernel, inline, kernel, reads, writes
from thinwire._kernels.cpu.scattered import address_of, span
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, traced
from thinwire._kernels.dtypes import BYTE, Array, DType
from thinwire._kernels.layout import TASK

_WIDTH = 2 * LANES


@functools.cache
def _averager(dtype: DType, by_power_of_two: bool) -> Kernel:
    @traced
    def term(data: Memory, start: Vector, at: Vector, count: Vector, factor: Vector) -> Vector:
        return data.load(start + at * dtype.itemsize, _WIDTH, dtype, count) * factor

    @traced
    def add(total: Vector, more: Vector) -> Vector:
        return total + more

    @traced
    def is_finite(total: Vector) -> Vector:
        return (abs(total) < math.inf).all()

    @traced
    def put(out: Memory, at: Vector, count: Vector, total: Vector, divisor: Vector) -> None:
        # Multiplying is then as exact, and faster.
        mean = total * (1 / divisor.astype(dtype)) if by_power_of_two else total / divisor
        out.store(at, mean, count)

    @inline
    def put_lanes(data: Array, starts: Array, out: Array, shrink: float, at: int, n: int) -> bool:
        """Say whether it did, which with a `shrink` of 1 takes a finite sum."""
        total = add(term(data, starts[0], at, n, shrink), term(data, starts[1], at, n, shrink))
        for addend in range(2, len(starts)):
            total = add(total, term(data, starts[addend], at, n, shrink))
        if fits := shrink < 1 or is_finite(total):
            put(out, at, n, total, len(starts) * shrink)
        return fits

    @inline
    def average_lanes(data: Array, starts: Array, out: Array, safe: float, at: int, n: int) -> None:
        if not put_lanes(data, starts, out, 1.0, at, n):  # the sum overflowed, but the mean may fit
            put_lanes(data, starts, out, safe, at, n)

    @kernel(reads(BYTE), reads(np.int64), writes(dtype), float64, int64, int64)
    def average_tasks(
        data: Array, starts: Array, out: Array, safe: float, first: int, last: int
    ) -> None:
        end = min(last * TASK, len(out))
        for at in range(first * TASK, end - end % _WIDTH, _WIDTH):
            average_lanes(data, starts, out, safe, at, _WIDTH)
        if end % _WIDTH:
            average_lanes(data, starts, out, safe, end - end % _WIDTH, end % _WIDTH)

    return average_tasks


def average(addends: Sequence[Array], out: Array) -> None:
    """Of two or more flat float32 or float64 arrays, of which one may be `out`."""
    places = span(np.array([*map(address_of, addends)]), np.array(out.nbytes))
    safe = 0.5 ** (len(addends) - 1).bit_length()  # a power of two shrinks without rounding
    effort = out.nbytes * len(addends)
    work = _averager(out.dtype, len(addends).bit_count() == 1)
    crew.run(work, -(-len(out) // TASK), effort, *places, out, safe)
