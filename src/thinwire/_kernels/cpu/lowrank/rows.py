"""Arithmetic on rows of any length, 16 values at a time."""

from typing import Any

from thinwire._kernels.cpu.dense.tiles import LANES
from thinwire._kernels.cpu.jit import inline
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, traced
from thinwire._kernels.dtypes import Array


@traced
def zeros_for(memory: Memory, any_number: Vector) -> Vector:
    return any_number.full(0, memory.dtype).repeat(LANES)


@traced
def add_product(sums: Vector, a: Memory, b: Memory, at: Vector, count: Vector) -> Vector:
    return sums + a.load(at, LANES, count=count) * b.load(at, LANES, count=count)


@traced
def lane_sum(sums: Vector) -> Vector:
    return sums.fold(Vector.__add__)


@traced
def _add_multiple(target: Memory, source: Memory, times: Vector, at: Vector, count: Vector) -> None:
    old, new = (memory.load(at, LANES, count=count) for memory in (target, source))
    target.store(at, old + new * times, count)


@inline
def add_multiple(target: Array, source: Array, times: Any, count: int) -> None:
    whole = count - count % LANES
    for at in range(0, whole, LANES):
        _add_multiple(target, source, times, at, LANES)
    if whole < count:
        _add_multiple(target, source, times, whole, count - whole)


@inline
def dot(a: Array, b: Array, count: int) -> Any:
    """Two sums take turns, as each addition must wait for the one before."""
    even = odd = zeros_for(a, count)
    whole = count - count % (2 * LANES)
    for at in range(0, whole, 2 * LANES):
        even = add_product(even, a, b, at, LANES)
        odd = add_product(odd, a, b, at + LANES, LANES)
    for at in range(whole, count, LANES):
        even = add_product(even, a, b, at, count - at)
    return lane_sum(_add(even, odd))


@traced
def _add(a: Vector, b: Vector) -> Vector:
    return a + b


@inline
def is_zero(values: Array, count: int) -> bool:
    zero = True
    for i in range(count):
        zero &= values[i] == 0
    return zero
