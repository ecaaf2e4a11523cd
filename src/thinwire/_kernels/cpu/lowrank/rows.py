"""Arithmetic on rows of any length, with sums kept in registers, four rows at a time."""

from typing import Any, TypeAlias

from thinwire._kernels.cpu.dense.tiles import LANES
from thinwire._kernels.cpu.jit import inline
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, tail, traced
from thinwire._kernels.dtypes import Array

# A block of sums has this many rows and columns. More would not fit in AVX2's registers.
HEIGHT, WIDTH = 4, 2 * LANES
Block: TypeAlias = tuple[tuple[Vector, ...], ...]


@traced
def zero_block(like: Memory, any_number: Vector) -> Block:
    return ((any_number.full(0, like.dtype).repeat(LANES),) * (WIDTH // LANES),) * HEIGHT


def load_row(memory: Memory, at: Vector, count: Vector) -> list[Vector]:
    return [memory.load(at + i, LANES, count=count - i) for i in range(0, WIDTH, LANES)]


def row_starts(step: Vector, rows: Vector) -> list[Vector]:
    """A block with too few rows repeats its last one."""
    return [(rows - 1).minimum(i) * step for i in range(HEIGHT)]


@traced
def add_outer(
    sums: Block, column: Memory, step: Vector, rows: Vector, row: Memory, count: Vector
) -> Any:
    """Add the product of a column, whose values lie `step` apart, and a row."""
    vectors = load_row(row, count.full(0), count)
    return [
        [old + vector * column.load(at) for old, vector in zip(olds, vectors, strict=True)]
        for olds, at in zip(sums, row_starts(step, rows), strict=True)
    ]


@traced
def _add_products(
    sums: Block, many: Memory, step: Vector, rows: Vector, one: Memory, count: Vector
) -> Any:
    vectors = load_row(one, count.full(0), count)
    return [
        [old + a * b for old, a, b in zip(olds, load_row(many, at, count), vectors, strict=True)]
        for olds, at in zip(sums, row_starts(step, rows), strict=True)
    ]


@traced
def _store_totals(out: Memory, sums: Block, rows: Vector) -> None:
    for (low, high), at in zip(sums, row_starts(rows.full(1), rows), strict=True):
        out.store(at, (low + high).fold(Vector.__add__))


@inline
def dots(out: Array, many: Array, rows: int, one: Array, count: int) -> None:
    """Write the dot product of `one` with each of the rows of `many`, all `count` long."""
    whole = count - count % WIDTH
    for k in range(0, rows, HEIGHT):
        sums = zero_block(one, count)
        for at in range(0, whole, WIDTH):
            sums = _add_products(
                sums, tail(many, k * count + at), count, rows - k, tail(one, at), WIDTH
            )
        if whole < count:
            rest = tail(many, k * count + whole)
            sums = _add_products(sums, rest, count, rows - k, tail(one, whole), count - whole)
        _store_totals(tail(out, k), sums, rows - k)


@inline
def is_zero(values: Array, count: int) -> bool:
    for i in range(count):  # noqa: SIM110 - Numba has no generators
        if values[i] != 0:
            return False
    return True
