"""The weighted mean of arrays that lie apart."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import float64, int64

from thinwire._kernels.cpu import crew
from thinwire._kernels.cpu.addresses import address_of
from thinwire._kernels.cpu.dense.tiles import LANES, kept_finite, prefetch_ahead
from thinwire._kernels.cpu.jit import Kernel, inline, kernel, reads, writes
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, bytes_at, traced
from thinwire._kernels.dtypes import Array, DType
from thinwire._kernels.layout import TASK

_WIDTH = 2 * LANES
type _Addends = tuple[Array, Array, float]  # addresses, weights, and their sum


@functools.cache
def _averager(dtype: DType, by_power_of_two: bool) -> Kernel:
    itemsize = dtype.itemsize

    @traced
    def scaled(data: Memory, at: Vector, count: Vector, factor: Vector) -> Vector:
        prefetch_ahead(data, at * itemsize, _WIDTH * itemsize)
        return data.load(at * itemsize, _WIDTH, dtype, count) * factor

    @inline
    def term(address: int, length: int, at: int, n: int, factor: float) -> Any:
        return scaled(bytes_at(address, length * itemsize), at, n, factor)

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
        prefetch_ahead(out, at, _WIDTH)
        out.store(at, kept_finite(total, mean, dtype), count)

    @inline
    def put_lanes(addends: _Addends, out: Array, shrink: float, at: int, n: int) -> bool:
        """Say whether it did, which with a `shrink` of 1 takes a finite sum."""
        addresses, weights, whole = addends
        first = term(addresses[0], len(out), at, n, weights[0] * shrink)
        total = add(first, term(addresses[1], len(out), at, n, weights[1] * shrink))
        for addend in range(2, len(addresses)):
            total = add(total, term(addresses[addend], len(out), at, n, weights[addend] * shrink))
        if fits := shrink < 1 or is_finite(total):
            put(out, at, n, total, whole * shrink)
        return fits

    @inline
    def average_lanes(addends: _Addends, out: Array, safe: float, at: int, n: int) -> None:
        if not put_lanes(addends, out, 1.0, at, n):  # the sum overflowed, but the mean may fit
            put_lanes(addends, out, safe, at, n)

    @kernel(reads(np.int64), reads(np.float64), float64, float64, writes(dtype), int64, int64)
    def average_tasks(
        addresses: Array,
        weights: Array,
        whole: float,
        safe: float,
        out: Array,
        first: int,
        last: int,
    ) -> None:
        addends, end = (addresses, weights, whole), min(last * TASK, len(out))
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
    addresses = np.array([*map(address_of, addends)])
    crew.run(work, -(-len(out) // TASK), out.nbytes * len(addends), addresses, *settings, out)
