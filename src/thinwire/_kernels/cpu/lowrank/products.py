"""The three products of a power iteration. Rows of zeros are skipped, and stay zero."""

import functools
import math
from typing import Any

import numpy as np
from ml_dtypes import finfo
from numba import int64

from thinwire._kernels.cpu import crew
from thinwire._kernels.cpu.dense.tiles import LANES, Tile, copy, padded, prefetch_ahead, saturated
from thinwire._kernels.cpu.jit import Kernel, inline, kernel, reads, writes
from thinwire._kernels.cpu.lowrank.rows import (
    HEIGHT,
    WIDTH,
    Block,
    dots,
    fused_product,
    is_zero,
    load_row,
    product,
    row_numbers,
    row_starts,
)
from thinwire._kernels.cpu.shortcuts import replaced_if
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import CACHE_LINE, Memory, stack_array, tail, traced
from thinwire._kernels.dtypes import BOOL, Array, DType, storage, unsigned, working
from thinwire._kernels.layout import Blend
from thinwire._kernels.matrices import MATRIX, SLICE, STRIP, Matrices

_WIDEST = 1024  # columns whose sums are made in one pass down the rows
_MOST_SUMS = 1 << 14  # at once: at least a strip of them for each of up to 512 ranks
_DEPTH = 8  # rows that are summed in registers, and are skipped together if all are zero


@functools.cache
def _row_projector(dtype: DType, blends: bool) -> Kernel:
    work = working(dtype)

    @traced
    def blend(
        values: Memory, carried: Memory, result: Memory, weight: Vector, at: Vector, count: Vector
    ) -> Vector:
        for memory in (values, carried, result) if blends else (values,):
            prefetch_ahead(memory, at, LANES)
        blended = values.load(at, LANES, dtype, count).astype(work)
        if blends:
            blended += carried.load(at, LANES, count=count) * weight
            result.store(at, blended, count)
        return blended.view(unsigned(work))

    @traced
    def either(left: Vector, right: Vector) -> Vector:
        return left | right

    @traced
    def has_magnitude(bits: Vector) -> Vector:
        return (bits << 1 != 0).any()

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
        picked = row_numbers()
        for band in bands[first:last]:
            matrix, weight, count = matrices[band.matrix], weights[band.matrix], 0
            columns, rank, products = matrix.columns, matrix.rank, tail(left, matrix.left)
            whole = columns - columns % LANES
            sides = tail(result, matrix.state), tail(right, matrix.right)
            for i in range(band.first, band.last):
                fresh, old = (
                    tail(values, matrix.start + i * columns),
                    tail(carried, matrix.state + i * columns),
                )
                row = tail(result, matrix.state + i * columns)
                bits = blend(fresh, old, row, weight, 0, min(columns, LANES))
                if blends or not has_magnitude(bits):
                    for at in range(LANES, whole, LANES):
                        bits = either(bits, blend(fresh, old, row, weight, at, LANES))
                    if 0 < whole < columns:
                        bits = either(bits, blend(fresh, old, row, weight, whole, columns - whole))
                if has_magnitude(bits):
                    picked[count], count = i, count + 1
                else:
                    padded(products[i * rank : (i + 1) * rank], products, 0)
                if count == HEIGHT or (count and i + 1 == band.last):
                    dots(products, sides, picked, (count, rank, columns), rank)
                    count = 0

    return project_rows


def project_rows(
    values: Array, blend: Blend | None, matrices: Matrices, right: Array, left: Array
) -> None:
    """Apply `blend`, and write its result times the transpose of `right` to `left`."""
    project = _row_projector(values.dtype, blend is not None)
    if blend is None:
        matrices, blend = matrices.packed, Blend(np.zeros(len(matrices.table)), values, values)
    crew.run(
        project,
        len(matrices.bands),
        matrices.layout.count * 4,
        *(storage(values), *blend, matrices.table, matrices.bands, right, left),
    )


@traced
def _add_block(out: Memory, step: Vector, rows: Vector, sums: Block) -> None:
    places = [at + i for at in row_starts(step, rows) for i in (0, LANES)]
    before = [out.load(at, LANES) for at in places]  # first, as a row may be repeated
    for at, old, new in zip(places, before, sums, strict=True):
        out.store(at, old + new)


@traced
def _fetch(values: Memory, at: Vector) -> None:
    for i in range(0, WIDTH, CACHE_LINE // values.dtype.itemsize):
        values.prefetch(at + i)


@inline
def _project_block(out: Array, weights: Array, values: Array, shape: Any, count: int) -> None:
    rank, columns, rows, pitch = shape
    for i in range(_DEPTH, 2 * _DEPTH):
        _fetch(values, i * columns)
    for k in range(0, rank, HEIGHT):
        sums = fused_product(tail(weights, k), values, (1, rank, columns), rows, rank - k, count)
        _add_block(tail(out, k * pitch), pitch, rank - k, sums)


@functools.cache
def _column_projector(work: DType) -> Kernel:
    # In the result itself, threads would share cache lines, and pass them to and fro.
    own_sums = stack_array(work, _MOST_SUMS)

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
        sums = own_sums()
        while first < last:
            strip, width, pitch = strips[first], 0, 0
            matrix = matrices[strip.matrix]
            columns, rank = matrix.columns, matrix.rank
            widest = min(_WIDEST, _MOST_SUMS // rank) - STRIP
            while first < last and strips[first].matrix == strip.matrix and pitch <= widest:
                first, width, pitch = first + 1, strips[first].last - strip.first, pitch + STRIP
            sums[: rank * pitch] = 0
            whole = width - width % WIDTH
            for i in range(0, matrix.rows, _DEPTH):
                weights, rows = tail(left, matrix.left + i * rank), min(_DEPTH, matrix.rows - i)
                if is_zero(weights, rows * rank):
                    continue
                values = tail(state, matrix.state + i * columns + strip.first)
                shape = rank, columns, rows, pitch
                for at in range(0, whole, WIDTH):
                    _project_block(tail(sums, at), weights, tail(values, at), shape, WIDTH)
                if whole < width:
                    rest = width - whole
                    _project_block(tail(sums, whole), weights, tail(values, whole), shape, rest)
            for k in range(rank):
                out = tail(right, matrix.right + k * columns + strip.first)
                copy(out, tail(sums, k * pitch), width)

    return project_columns


@functools.cache
def _storey_adder(work: DType) -> Kernel:
    @kernel(reads(work), reads(MATRIX), reads(np.int64), reads(MATRIX), writes(work), int64, int64)
    def add_storeys(
        parts: Array,
        storeys: Array,
        firsts: Array,
        matrices: Array,
        right: Array,
        first: int,
        last: int,
    ) -> None:
        for number in range(first, last):
            matrix = matrices[number]
            total, count = tail(right, matrix.right), matrix.rank * matrix.columns
            padded(total[:count], total, 0)
            for storey in storeys[firsts[number] : firsts[number + 1]]:
                part = tail(parts, storey.right)
                for i in range(count):
                    total[i] += part[i]

    return add_storeys


def project_columns(state: Array, matrices: Matrices, left: Array, right: Array) -> None:
    """Write the transpose of `left` times the matrices in `state` to `right`."""
    (storeys, strips, firsts, count), work = matrices.storeys, state.dtype
    parts = right if count == matrices.right_count else np.empty(count, work)
    arguments = state, storeys, strips, left, parts
    crew.run(_column_projector(work), len(strips), matrices.layout.count * 4, *arguments)
    if parts is not right:
        arguments = parts, storeys, firsts, matrices.table, right
        crew.run(_storey_adder(work), len(matrices.table), parts.nbytes, *arguments)


def _all(truths: list[Vector]) -> Vector:
    return functools.reduce(Vector.__and__, truths).all()


@functools.cache
def _expander(dtype: DType, subtracts: bool) -> Kernel:
    work, largest = working(dtype), float(finfo(dtype).max)

    def write_row(out: Memory, start: Vector, sums: Tile, shown: Vector, count: Vector) -> Vector:
        def limited() -> list[Vector]:
            vectors = [shown.select(vector, 0) for vector in saturated(sums, dtype)]
            return [_all([vector == vector for vector in vectors]), *vectors]

        prefetch_ahead(out, start, WIDTH)
        fits = _all([abs(vector) <= largest for vector in sums])
        finite, *vectors = replaced_if(~fits, [fits, *sums], limited)
        stored = {i * LANES: vector.astype(dtype) for i, vector in enumerate(vectors)}
        if subtracts:
            pairs = zip(stored.items(), load_row(out, start, count), strict=True)
            stored = {at: old - new.astype(work) for (at, new), old in pairs}
            finite = ~shown | _all([abs(vector) < math.inf for vector in stored.values()])
        for at, vector in stored.items():
            out.store(start + at, vector, count - at)
        return finite

    @traced
    def write(
        out: Memory, sums: Block, step: Vector, rows: Vector, used: Vector, count: Vector
    ) -> Vector:
        """`used` has a bit for each row whose weights are not all zero."""

        def row(i: int, finite: Vector) -> list[Vector]:
            shown = used >> i & 1 != 0
            return [finite & write_row(out, step * i, sums[2 * i : 2 * i + 2], shown, count)]

        [finite] = row(0, step.full(True, BOOL))
        for i in range(1, HEIGHT):
            [finite] = replaced_if(rows > i, [finite], functools.partial(row, i, finite))
        return finite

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
                terms, steps = rank if used else 0, (rank, 1, columns)
                for at in range(0, whole, WIDTH):
                    sums = product(weights, tail(basis, at), steps, terms, rows, WIDTH)
                    finite &= write(tail(block, at), sums, columns, rows, used, WIDTH)
                if whole < columns:
                    rest = columns - whole
                    sums = product(weights, tail(basis, whole), steps, terms, rows, rest)
                    finite &= write(tail(block, whole), sums, columns, rows, used, rest)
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
