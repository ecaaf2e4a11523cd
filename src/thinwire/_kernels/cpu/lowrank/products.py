"""The three products of a power iteration. Rows of zeros are skipped, and stay zero."""

import functools
import math
from typing import Any

import numpy as np
from numba import int64

from thinwire._kernels.cpu import pool
from thinwire._kernels.cpu.dense.tiles import LANES, prefetch_ahead, saturated
from thinwire._kernels.cpu.jit import Kernel, inline, kernel, reads, writes
from thinwire._kernels.cpu.lowrank.rows import add_multiple, dot, is_zero, zeros_for
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, traced
from thinwire._kernels.dtypes import Array, DType, storage, working
from thinwire._kernels.layout import Blend
from thinwire._kernels.matrices import MATRIX, SLICE, Matrices

_RUN = 4 * LANES  # columns whose sums are kept in registers together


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
        result.store(at, fresh + carried.load(at, LANES, count=count) * weight, count)
        return (fresh != 0).view(np.uint16)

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
                    values[matrix.start + i * columns :],
                    carried[matrix.state + i * columns :],
                )
                row, used = result[matrix.state + i * columns :], False
                for at in range(0, whole, LANES):
                    used |= blend(fresh, old, row, weight, at, LANES) != 0
                if whole < columns:
                    used |= blend(fresh, old, row, weight, whole, columns - whole) != 0
                for k in range(rank):
                    basis = right[matrix.right + k * columns :]
                    left[matrix.left + i * rank + k] = dot(row, basis, columns) if used else 0

    return project_rows


def project_rows(
    values: Array, blend: Blend, matrices: Matrices, right: Array, left: Array
) -> None:
    """Apply `blend`, and write its result times the transpose of `right` to `left`."""
    pool.run(
        _row_projector(values.dtype),
        len(matrices.bands),
        matrices.layout.count * 4,
        *(storage(values), *blend, matrices.table, matrices.bands, right, left),
    )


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
            columns, rank, sums = matrix.columns, matrix.rank, right[matrix.right + strip.first :]
            for k in range(rank):
                for j in range(width):
                    sums[k * columns + j] = 0
            for i in range(matrix.rows):
                weights = left[matrix.left + i * rank :]
                if not is_zero(weights, rank):
                    row = state[matrix.state + i * columns + strip.first :]
                    for k in range(rank):
                        add_multiple(sums[k * columns :], row, weights[k], width)

    return project_columns


def project_columns(state: Array, matrices: Matrices, left: Array, right: Array) -> None:
    """Write the transpose of `left` times the matrices in `state` to `right`."""
    pool.run(
        _column_projector(state.dtype),
        len(matrices.strips),
        matrices.layout.count * 4,
        *(state, matrices.table, matrices.strips, left, right),
    )


@traced
def _add_run(sums: tuple[Vector, ...], basis: Memory, weight: Vector, count: Vector) -> Any:
    parts = zip(sums, range(0, _RUN, LANES), strict=True)
    return [old + basis.load(at, LANES, count=count - at) * weight for old, at in parts]


@functools.cache
def _expander(dtype: DType, subtracts: bool) -> Kernel:
    work = working(dtype)

    @traced
    def write(out: Memory, sums: tuple[Vector, ...], count: Vector) -> Vector:
        prefetch_ahead(out, 0, _RUN)
        finite = []
        for at, vector in zip(range(0, _RUN, LANES), saturated(sums, dtype), strict=True):
            stored = vector.astype(dtype)
            if subtracts:
                stored = out.load(at, LANES, count=count - at) - stored.astype(work)
            out.store(at, stored, count - at)
            finite.append(abs(stored.astype(work)) < math.inf)
        return functools.reduce(Vector.__and__, finite).view(np.uint16) == 2**LANES - 1

    @inline
    def expand_run(
        out: Array, weights: Array, rank: int, right: Array, step: int, count: int
    ) -> bool:
        zeros = zeros_for(right, count)
        sums = zeros, zeros, zeros, zeros
        for k in range(rank):
            sums = _add_run(sums, right[k * step :], weights[k], count)
        return write(out, sums, count)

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
            whole = columns - columns % _RUN
            for i in range(band.first, band.last):
                weights, row = left[matrix.left + i * matrix.rank :], out[start + i * columns :]
                rank = 0 if is_zero(weights, matrix.rank) else matrix.rank
                if subtracts and rank == 0:
                    continue
                for at in range(0, whole, _RUN):
                    basis = right[matrix.right + at :]
                    finite &= expand_run(row[at:], weights, rank, basis, columns, _RUN)
                if whole < columns:
                    basis = right[matrix.right + whole :]
                    finite &= expand_run(
                        row[whole:], weights, rank, basis, columns, columns - whole
                    )
        return finite

    return expand


def expand(left: Array, right: Array, matrices: Matrices, out: Array, subtract: bool) -> bool:
    """Write `left` times `right`, or subtract it from a state buffer; say if that was finite."""
    finite = pool.run(
        _expander(matrices.layout.dtype, subtract),
        len(matrices.bands),
        matrices.layout.count * 4,
        *(left, right, matrices.table, matrices.bands, storage(out)),
    )
    return all(finite)
