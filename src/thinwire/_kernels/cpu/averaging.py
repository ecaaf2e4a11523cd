"""The weighted mean of arrays that lie apart."""

import functools
import math
import operator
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
type _Addends = tuple[Array, Array, Array, float]  # memory, starts, weights, and their sum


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
    def put_lanes(addends: _Addends, out: Array, shrink: float, at: int, n: int) -> bool:
        """Say whether it did, which with a `shrink` of 1 takes a finite sum."""
        data, starts, weights, whole = addends
        first = term(data, starts[0], at, n, weights[0] * shrink)
        total = add(first, term(data, starts[1], at, n, weights[1] * shrink))
        for addend in range(2, len(starts)):
            total = add(total, term(data, starts[addend], at, n, weights[addend] * shrink))
        if fits := shrink < 1 or is_finite(total):
            put(out, at, n, total, whole * shrink)
        return fits

    @inline
    def average_lanes(addends: _Addends, out: Array, safe: float, at: int, n: int) -> None:
        if not put_lanes(addends, out, 1.0, at, n):  # the sum overflowed, but the mean may fit
            put_lanes(addends, out, safe, at, n)

    @kernel(
        *(reads(BYTE), reads(np.int64), reads(np.float64), float64, float64),
        *(writes(dtype), int64, int64),
    )
    def average_tasks(
        data: Array,
        starts: Array,
        weights: Array,
        whole: float,
        safe: float,
        out: Array,
        first: int,
        last: int,
    ) -> None:
        addends, end = (data, starts, weights, whole), min(last * TASK, len(out))
        for at in range(first * TASK, end - end % _WIDTH, _WIDTH):
            average_lanes(addends, out, safe, at, _WIDTH)
        if end % _WIDTH:
            average_lanes(addends, out, safe, end - end % _WIDTH, end % _WIDTH)

    return average_tasks


@functools.lru_cache(maxsize=64)
def _prepared(dtype: DType, weights: tuple[float, ...]) -> tuple[Kernel, Array, float, float]:
    whole = functools.reduce(operator.add, weights)  # `sum` would round otherwise than decoders do
    safe = 0.5 ** (len(weights) - 1).bit_length()  # a power of two shrinks without rounding
    return _averager(dtype, math.frexp(whole)[0] == 0.5), np.array(weights), whole, safe


def average(weights: tuple[float, ...], addends: Sequence[Array], out: Array) -> None:
    """Of two or more flat float32 or float64 arrays, of which one may be `out`.

    No weight is above 1.
    """
    work, *settings = _prepared(out.dtype, weights)
    places = span(np.array([*map(address_of, addends)]), np.array(out.nbytes))
    crew.run(work, -(-len(out) // TASK), out.nbytes * len(addends), *places, *settings, out)
