"""Arithmetic on rows of any length, with sums kept in registers, a few rows at a time."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from thinwire._kernels.cpu.dense.tiles import LANES
from thinwire._kernels.cpu.jit import has_avx512, inline
from thinwire._kernels.cpu.shortcuts import looped
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, stack_array, traced
from thinwire._kernels.dtypes import Array

# A block of sums has this many rows and columns. More would not fit in the registers.
# No result depends on the height.
HEIGHT, WIDTH = 4 if has_avx512() else 2, 2 * LANES
type Block = Sequence[Vector]  # two to a row
_UNROLLED = 4

row_numbers = stack_array(np.int64, HEIGHT)


def _zeros(like: Memory, any_number: Vector) -> Block:
    return [any_number.full(0, like.dtype).repeat(LANES)] * (2 * HEIGHT)


def _added(sums: Block, terms: Block) -> Block:
    return [old + new for old, new in zip(sums, terms, strict=True)]


def load_row(memory: Memory, at: Vector, count: Vector) -> list[Vector]:
    return [memory.load(at + i, LANES, count=count - i) for i in range(0, WIDTH, LANES)]


def row_starts(step: Vector, rows: Vector) -> list[Vector]:
    """A block with too few rows repeats its last one."""
    return [(rows - 1).minimum(i) * step for i in range(HEIGHT)]


def _plus_products(sums: Block, pairs: Sequence[tuple[Vector, Vector]], fuses: bool) -> Block:
    if not fuses:
        return _added(sums, [a * b for a, b in pairs])
    return [a.apply("fmuladd", b, total) for (a, b), total in zip(pairs, sums, strict=True)]


def _product(
    fuses: bool, left: Memory, right: Memory, steps: Any, terms: Vector, rows: Vector, count: Vector
) -> Block:
    """A block of `left` times `right`. `steps` lead down and across `left`, and down `right`."""
    starts, (_, across, down) = row_starts(steps[0], rows), steps

    def add_one(k: Vector, sums: Block) -> Block:
        row = load_row(right, k * down, count)
        pairs = [(half, left.load(at + k * across)) for at in starts for half in row]
        return _plus_products(sums, pairs, fuses)

    def add_many(k: Vector, sums: Block) -> Block:
        for i in range(_UNROLLED):
            sums = add_one(k + i, sums)
        return sums

    most = terms & -_UNROLLED
    sums = looped(terms.full(0), most, _UNROLLED, _zeros(right, terms), add_many)
    return looped(most, terms, 1, sums, add_one)


@traced
def product(*operands: Any) -> Block:
    """For what all ranks work out, and must get the same bits for on any processor."""
    return _product(False, *operands)


@traced
def fused_product(*operands: Any) -> Block:
    return _product(True, *operands)


def _totals(vectors: Sequence[Vector]) -> Vector:
    """A lane for each vector's `fold`, with the same bits. Halves of two are added at once."""
    lanes = LANES
    while half := lanes // 2:
        if len(vectors) > 1:
            pairs, width = [*zip(vectors[::2], vectors[1::2], strict=True)], 2 * vectors[0].lanes
        else:
            pairs, width = [(vectors[0], vectors[0])], vectors[0].lanes
        lower = [i for i in range(width) if i % lanes < half]
        upper = [i + half for i in lower]
        vectors, lanes = [a.shuffle(lower, b) + a.shuffle(upper, b) for a, b in pairs], half
    return vectors[0]


@traced
def _some_dots(out: Memory, sides: Any, picked: Memory, shape: Any, first: Vector) -> None:
    (matrix, many), (count, rank, length) = sides, shape
    rows = [picked.load((count - 1).minimum(i)) for i in range(HEIGHT)]
    starts = [row * length for row in rows]
    others = [first * length + at for at in row_starts(length, rank - first)]

    def add(present: Vector | None, at: Vector, sums: Block) -> Block:
        for start in starts:
            matrix.prefetch(start + at + HEIGHT * length)
        own = [matrix.load(start + at, LANES, count=present) for start in starts]
        theirs = [many.load(start + at, LANES, count=present) for start in others]
        return _plus_products(sums, [(a, b) for a in own for b in theirs], fuses=True)

    def half(begin: int) -> Block:
        """Every other vector of a row is summed apart, which fixes the order of the additions."""
        stop, zeros = length & -LANES, [_zeros(many, length)[0]] * HEIGHT**2
        sums = looped(length.full(begin), stop, WIDTH, zeros, partial(add, None))
        is_own = stop & LANES == begin
        return looped(stop, is_own.select(length, stop), WIDTH, sums, partial(add, length - stop))

    totals = _totals(_added(half(0), half(LANES)))
    for i, row in enumerate(rows):
        own = totals.shuffle(range(i * HEIGHT, (i + 1) * HEIGHT))
        out.store(row * rank + first, own, rank - first)


@inline
def dots(
    out: Array, sides: tuple[Array, Array], picked: Array, shape: tuple[int, ...], needed: int
) -> None:
    """Write some rows of the first of `sides` times the transpose of the second.

    `shape` has the number of `picked` rows, up to `HEIGHT`; the second's rows; and their length.
    Columns of the result after the `needed` ones may be left out.
    """
    for first in range(0, needed, HEIGHT):
        _some_dots(out, sides, picked, shape, first)


@inline
def is_zero(values: Array, count: int) -> bool:
    for i in range(count):  # noqa: SIM110 - Numba has no generators
        if values[i] != 0:
            return False
    return True
