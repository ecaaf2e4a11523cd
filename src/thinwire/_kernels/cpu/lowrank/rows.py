"""Arithmetic on rows of any length, with sums kept in registers, a few rows at a time."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from thinwire._kernels.cpu.dense.tiles import LANES
from thinwire._kernels.cpu.jit import has_avx512, inline
from thinwire._kernels.cpu.shortcuts import looped
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, tail, traced
from thinwire._kernels.dtypes import Array

# A block of sums has this many rows and columns. More would not fit in the registers.
# No result depends on the height.
HEIGHT, WIDTH = 4 if has_avx512() else 2, 2 * LANES
type Block = Sequence[Vector]  # two to a row
_UNROLLED = 4


def _zeros(like: Memory, any_number: Vector) -> Block:
    return [any_number.full(0, like.dtype).repeat(LANES)] * (2 * HEIGHT)


def _added(sums: Block, terms: Block) -> Block:
    return [old + new for old, new in zip(sums, terms, strict=True)]


def load_row(memory: Memory, at: Vector, count: Vector) -> list[Vector]:
    return [memory.load(at + i, LANES, count=count - i) for i in range(0, WIDTH, LANES)]


def row_starts(step: Vector, rows: Vector) -> list[Vector]:
    """A block with too few rows repeats its last one."""
    return [(rows - 1).minimum(i) * step for i in range(HEIGHT)]


@traced
def product(
    left: Memory, right: Memory, steps: Any, terms: Vector, rows: Vector, count: Vector
) -> Block:
    """A block of `left` times `right`. `steps` lead down and across `left`, and down `right`."""
    starts, (_, across, down) = row_starts(steps[0], rows), steps

    def add_one(k: Vector, sums: Block) -> Block:
        row = load_row(right, k * down, count)
        return _added(sums, [half * left.load(at + k * across) for at in starts for half in row])

    def add_many(k: Vector, sums: Block) -> Block:
        for i in range(_UNROLLED):
            sums = add_one(k + i, sums)
        return sums

    most = terms & -_UNROLLED
    sums = looped(terms.full(0), most, _UNROLLED, _zeros(right, terms), add_many)
    return looped(most, terms, 1, sums, add_one)


@traced
def _some_dots(out: Memory, many: Memory, rows: Vector, one: Memory, count: Vector) -> None:
    starts, whole = row_starts(count, rows), count & -WIDTH

    def add(present: Vector, at: Vector, sums: Block) -> Block:
        pairs = (
            zip(load_row(many, i + at, present), load_row(one, at, present), strict=True)
            for i in starts
        )
        return _added(sums, [a * b for halves in pairs for a, b in halves])

    zeros = _zeros(one, count)
    sums = looped(count.full(0), whole, WIDTH, zeros, partial(add, count.full(WIDTH)))
    sums = looped(whole, count, WIDTH, sums, partial(add, count - whole))
    for low, high, at in zip(sums[::2], sums[1::2], row_starts(rows.full(1), rows), strict=True):
        out.store(at, (low + high).fold(Vector.__add__))


@inline
def dots(out: Array, many: Array, rows: int, one: Array, count: int) -> None:
    """Write the dot product of `one` with each of the rows of `many`, all `count` long."""
    for k in range(0, rows, HEIGHT):
        _some_dots(tail(out, k), tail(many, k * count), rows - k, one, count)


@inline
def is_zero(values: Array, count: int) -> bool:
    for i in range(count):  # noqa: SIM110 - Numba has no generators
        if values[i] != 0:
            return False
    return True
