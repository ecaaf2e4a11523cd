"""The three products of a power iteration. Rows of zeros are skipped, and stay zero."""

import functools
import math
from typing import Any

import numpy as np
from numba import int64

from thinwire._kernels.cpu import crew
from thinwire._kernels.cpu.dense.tiles import LANES, padded, prefetch_ahead, saturated
from thinwire._kernels.cpu.jit import Kernel, inline, kernel, reads, writes
from thinwire._kernels.cpu.lowrank.rows import (
    HEIGHT,
    WIDTH,
    Block,
    add_outer,
    dots,
    is_zero,
    load_row,
    row_starts,
    zero_block,
)
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import CACHE_LINE, Memory, tail, traced
from thinwire._kernels.dtypes import Array, DType, storage, working
from thinwire._kernels.layout import Blend
from thinwire._kernels.matrices import MATRIX, SLICE, Matrices

_DEPTH = 8  # rows that are summed in registers, and are skipped together if all are zero


@functools.cache
def _row_projector(dtype: DType) -> Kernel:
    work = working(dtype)

    @traced
    def blend(
        values: Memory, carried: Memory, result: Memory, weight: Vector, at: Vector, count: Vector
    ) -> Vector:
        for memory in (values, carried, result):
            prefetch_ahead(memory, at, LANES)
        fresh = values.load(at, LANES, dtype, count).astype(work)
        blended = fresh + carried.load(at, LANES, count=count) * weight
        result.store(at, blended, count)
        return (blended != 0).view(np.uint16)

    @kernel(
        *(reads(dtype), reads(np.float64), reads(work), writes(work)),
        *(reads(MATRIX), reads(SLICE), reads(work), writes(work), int64, int64),
    )
    def project_rows(
        values: Array,
        weights: Array,
        carried: Array,
        result: Array,
        matrices: Array,
        bands: Array,
        right: Array,
        left: Array,
        first: int,
        last: int,
    ) -> None:
        for band in bands[first:last]:
            matrix, weight = matrices[band.matrix], weights[band.matrix]
            columns, rank = matrix.columns, matrix.rank
            whole = columns - columns % LANES
            for i in range(band.first, band.last):
                fresh, old = (
                    tail(values, matrix.start + i * columns),
                    tail(carried, matrix.state + i * columns),
                )
                row, used = tail(result, matrix.state + i * columns), False
                for at in range(0, whole, LANES):
                    used |= blend(fresh, old, row, weight, at, LANES) != 0
                if whole < columns:
                    used |= blend(fresh, old, row, weight, whole, columns - whole) != 0
                products = tail(left, matrix.left + i * rank)
                if used:
                    dots(products, tail(right, matrix.right), rank, row, columns)
                else:
                    padded(products[:rank], products, 0)

    return project_rows


def project_rows(
    values: Array, blend: Blend | None, matrices: Matrices, right: Array, left: Array
) -> None:
    """Apply `blend`, and write its result times the transpose of `right` to `left`."""
    if blend is None:
        matrices, blend = matrices.packed, Blend(np.zeros(len(matrices.table)), values, values)
    crew.run(
        _row_projector(values.dtype),
        len(matrices.bands),
        matrices.layout.count * 4,
        *(storage(values), *blend, matrices.table, matrices.bands, right, left),
    )


@traced
def _add_block(out: Memory, step: Vector, rows: Vector, sums: Block, count: Vector) -> None:
    starts = row_starts(step, rows)
    before = [load_row(out, at, count) for at in starts]  # all first, as a row may be repeated
    for at, olds, news in zip(starts, before, sums, strict=True):
        for i, old, new in zip(range(0, WIDTH, LANES), olds, news, strict=True):
            out.store(at + i, old + new, count - i)


@traced
def _fetch(values: Memory, at: Vector) -> None:
    for i in range(0, WIDTH, CACHE_LINE // values.dtype.itemsize):
        values.prefetch(at + i)


@inline
def _project_block(
    out: Array, weights: Array, values: Array, matrix: Any, rows: int, count: int
) -> None:
    rank, columns = matrix.rank, matrix.columns
    for i in range(_DEPTH, 2 * _DEPTH):
        _fetch(values, i * columns)
    for k in range(0, rank, HEIGHT):
        sums = zero_block(values, count)
        for i in range(rows):
            sums = add_outer(
                sums, tail(weights, i * rank + k), 1, rank - k, tail(values, i * columns), count
            )
        _add_block(tail(out, k * columns), columns, rank - k, sums, count)


@functools.cache
def _column_projector(work: DType) -> Kernel:
    @kernel(reads(work), reads(MATRIX), reads(SLICE), reads(work), writes(work), int64, int64)
    def project_columns(
        state: Array,
        matrices: Array,
        strips: Array,
        left: Array,
        right: Array,
        first: int,
        last: int,
    ) -> None:
        for strip in strips[first:last]:
            matrix, width = matrices[strip.matrix], strip.last - strip.first
            columns, rank, sums = (
                matrix.columns,
                matrix.rank,
                tail(right, matrix.right + strip.first),
            )
            for k in range(rank):
                for j in range(width):
                    sums[k * columns + j] = 0
            whole = width - width % WIDTH
            for i in range(0, matrix.rows, _DEPTH):
                weights, rows = tail(left, matrix.left + i * rank), min(_DEPTH, matrix.rows - i)
                if is_zero(weights, rows * rank):
                    continue
                values = tail(state, matrix.state + i * columns + strip.first)
                for at in range(0, whole, WIDTH):
                    _project_block(tail(sums, at), weights, tail(values, at), matrix, rows, WIDTH)
                if whole < width:
                    _project_block(
                        tail(sums, whole), weights, tail(values, whole), matrix, rows, width - whole
                    )

    return project_columns


def project_columns(state: Array, matrices: Matrices, left: Array, right: Array) -> None:
    """Write the transpose of `left` times the matrices in `state` to `right`."""
    crew.run(
        _column_projector(state.dtype),
        len(matrices.strips),
        matrices.layout.count * 4,
        *(state, matrices.table, matrices.strips, left, right),
    )


@functools.cache
def _expander(dtype: DType, subtracts: bool) -> Kernel:
    work = working(dtype)

    @traced
    def write(out: Memory, sums: tuple[Vector, ...], shown: Vector, count: Vector) -> Vector:
        prefetch_ahead(out, 0, WIDTH)
        finite = []
        for at, vector in zip(range(0, WIDTH, LANES), saturated(sums, dtype), strict=True):
            stored = shown.select(vector, 0).astype(dtype)
            if subtracts:
                stored = out.load(at, LANES, count=count - at) - stored.astype(work)
            out.store(at, stored, count - at)
            # What has been saturated is finite, or NaN.
            finite.append(abs(stored) < math.inf if subtracts else vector == vector)
        return ~shown | (functools.reduce(Vector.__and__, finite).view(np.uint16) == 2**LANES - 1)

    @inline
    def expand_block(
        out: Array, weights: Array, right: Array, matrix: Any, rows: int, used: int, count: int
    ) -> bool:
        """`used` has a bit for each row whose weights are not all zero."""
        sums, columns = zero_block(right, count), matrix.columns
        for k in range(matrix.rank if used else 0):
            sums = add_outer(
                sums, tail(weights, k), matrix.rank, rows, tail(right, k * columns), count
            )
        finite = write(out, sums[0], used & 1 != 0, count)
        finite &= rows < 2 or write(tail(out, columns), sums[1], used & 2 != 0, count)
        finite &= rows < 3 or write(tail(out, 2 * columns), sums[2], used & 4 != 0, count)
        return finite & (rows < 4 or write(tail(out, 3 * columns), sums[3], used & 8 != 0, count))

    @kernel(
        *(reads(work), reads(work), reads(MATRIX), reads(SLICE)),
        *(writes(work if subtracts else dtype), int64, int64),
    )
    def expand(
        left: Array, right: Array, matrices: Array, bands: Array, out: Array, first: int, last: int
    ) -> bool:
        finite = True
        for band in bands[first:last]:
            matrix = matrices[band.matrix]
            columns, start = matrix.columns, matrix.state if subtracts else matrix.start
            whole, rank, basis = columns - columns % WIDTH, matrix.rank, tail(right, matrix.right)
            for i in range(band.first, band.last, HEIGHT):
                weights, block = tail(left, matrix.left + i * rank), tail(out, start + i * columns)
                rows, used = min(HEIGHT, band.last - i), 0
                for row in range(rows):
                    used |= (not is_zero(tail(weights, row * rank), rank)) << row
                if subtracts and not used:
                    continue
                for at in range(0, whole, WIDTH):
                    finite &= expand_block(
                        tail(block, at), weights, tail(basis, at), matrix, rows, used, WIDTH
                    )
                if whole < columns:
                    rest = columns - whole
                    finite &= expand_block(
                        tail(block, whole), weights, tail(basis, whole), matrix, rows, used, rest
                    )
        return not finite

    return expand


def expand(left: Array, right: Array, matrices: Matrices, out: Array, subtract: bool) -> bool:
    """Write `left` times `right`, or subtract it from a state buffer; say if that was finite."""
    return not crew.run(
        _expander(matrices.layout.dtype, subtract),
        len(matrices.bands),
        matrices.layout.count * 4,
        *(left, right, matrices.table, matrices.bands, storage(out)),
    )
