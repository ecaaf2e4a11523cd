"""The three products of a power iteration. Rows of zeros stay zero.

`expand` has the CPU's bits. The projections stay with one rank, so they may use `tl.dot`, which
fuses its products with its sums. Their order depends on nothing but the shapes.
"""

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from thinwire._kernels.gpu.kernel import THREADS, Kernel, triton_type
from thinwire._kernels.gpu.matrix_tables import corner, my_matrix, padded_rank, tiling
from thinwire._kernels.gpu.numbers import (
    any_true,
    bits_of,
    is_finite,
    load,
    rounded,
    saturated,
    widened,
)
from thinwire._kernels.layout import Blend
from thinwire._kernels.matrices import Matrices

# The shapes of tiles were the best of about six each on an H100, for ranks 4 and 16.
_ROWS, _ROWS_WIDTH = tl.constexpr(16), 128  # `project_rows` reads these at a time
_DEPTH, _COLUMNS_WIDTH = tl.constexpr(32), 128  # and `project_columns` these
_HEIGHT, _WIDTH = tl.constexpr(8), tl.constexpr(256)  # and `expand` writes these
# Columns are summed in bands of this many rows, or a tall matrix would leave most of a GPU idle.
_BAND = tl.constexpr(256)
_BANDS_AT_ONCE = tl.constexpr(16)


def _fitted(side: int, matrices: Matrices, factor: torch.Tensor) -> int:
    """A tile's side, shortened for a large factor so that the sums stay in registers."""
    return max(side * 64 // max(padded_rank(matrices) * factor.itemsize, 64), 16)


@triton.jit
def _plus_product(sums: tensor, a: tensor, b: tensor) -> tensor:
    return tl.dot(a, b, sums, input_precision="ieee", out_dtype=sums.dtype)


@triton.jit
def _before(index: tensor, end: tensor) -> tensor:
    """Compare small indices with a wide `end` in 32 bits."""
    return index < tl.minimum(end, 1 << 30).to(tl.int32)


@Kernel
def _project_rows_kernel(
    table: tensor,
    jobs: tensor,
    values: tensor,
    weights: tensor,
    carried: tensor,
    result: tensor,
    right: tensor,
    left: tensor,
    RANK: constexpr,
    WIDTH: constexpr,
) -> None:
    WORK: constexpr = left.dtype.element_ty
    matrix, tile = my_matrix(table, jobs)
    row, k = tile * _ROWS + tl.arange(0, _ROWS)[:, None], tl.arange(0, RANK)[None, :]
    column = tl.arange(0, WIDTH)
    sums, used = tl.zeros([_ROWS, RANK], WORK), tl.zeros([_ROWS, WIDTH], tl.int1)
    for first in range(0, matrix.columns, WIDTH):
        inside = _before(column, matrix.columns - first)
        # Loaded along its vectors, the basis would make the product's threads share memory banks.
        flat = tl.arange(0, WIDTH * RANK)
        wanted = (flat % RANK < matrix.rank) & _before(flat // RANK, matrix.columns - first)
        vectors = right + matrix.right + first + flat % RANK * matrix.columns + flat // RANK
        basis = load(vectors, wanted).reshape(WIDTH, RANK)
        at = first + row * matrix.columns + column[None, :]
        exists = (row < matrix.rows) & inside[None, :]
        if weights is None:
            x = load(values + matrix.state + at, exists)
        else:
            x = widened(load(values + matrix.start + at, exists))
            x += load(carried + matrix.state + at, exists) * tl.load(weights + matrix.number).to(
                WORK
            )
            tl.store(result + matrix.state + at, x, exists)
        used |= x != 0
        sums = _plus_product(sums, x, basis)
    sums = tl.where(tl.max(used.to(tl.int32), 1, keep_dims=True) != 0, sums, 0)
    at = left + matrix.left + row * matrix.rank + k
    tl.store(at, sums, (row < matrix.rows) & (k < matrix.rank))


def project_rows(
    values: torch.Tensor,
    blend: Blend | None,
    matrices: Matrices,
    right: torch.Tensor,
    left: torch.Tensor,
) -> None:
    table, jobs, _ = tiling(matrices, values.device, _ROWS.value, None)
    arguments = (table, jobs, values, *(blend or (None, None, None)), right, left)
    shape = padded_rank(matrices), _fitted(_ROWS_WIDTH, matrices, left)
    # With the usual threads, Triton 3.9 spills part of a tile.
    _project_rows_kernel(jobs.shape[0], *arguments, *shape, threads=2 * THREADS.value)


@Kernel
def _project_columns_kernel(
    table: tensor,
    jobs: tensor,
    state: tensor,
    left: tensor,
    parts: tensor,
    RANK: constexpr,
    WIDTH: constexpr,
) -> None:
    matrix, tile = my_matrix(table, jobs)
    top, first_column = corner(matrix, tile, _BAND, WIDTH)
    k, row, column = tl.arange(0, RANK)[:, None], tl.arange(0, _DEPTH), tl.arange(0, WIDTH)[None, :]
    sums = tl.zeros([RANK, WIDTH], left.dtype.element_ty)
    inside = _before(column, matrix.columns - first_column)
    for first in range(top, tl.minimum(top + _BAND, matrix.rows), _DEPTH):
        exists = _before(row, matrix.rows - first)
        at = left + matrix.left + first * matrix.rank + (row[None, :] * matrix.rank + k)
        weights = load(at, exists[None, :] & (k < matrix.rank))
        at = state + matrix.state + first_column + (first + row[:, None]) * matrix.columns + column
        sums = _plus_product(sums, weights, load(at, exists[:, None] & inside))
    part = parts + tl.program_id(0).to(tl.int64) * matrix.rank * WIDTH
    tl.store(part + k * WIDTH + column, sums, k < matrix.rank)


@Kernel
def _add_bands_kernel(
    table: tensor,
    jobs: tensor,
    first_parts: tensor,
    parts: tensor,
    right: tensor,
    WIDTH: constexpr,
) -> None:
    matrix, strip = my_matrix(table, jobs)
    k, band, within = tl.program_id(1), tl.arange(0, _BANDS_AT_ONCE)[:, None], tl.arange(0, WIDTH)
    first, across = tl.load(first_parts + matrix.number) + strip, tl.cdiv(matrix.columns, WIDTH)
    sums, bands = (
        tl.zeros([_BANDS_AT_ONCE, WIDTH], right.dtype.element_ty),
        tl.cdiv(matrix.rows, _BAND),
    )
    for done in range(0, bands, _BANDS_AT_ONCE):
        part = parts + ((first + (done + band) * across) * matrix.rank + k) * WIDTH
        sums += load(part + within[None, :], done + band < bands)
    column = strip * WIDTH + within
    at = right + matrix.right + k * matrix.columns + column
    tl.store(at, tl.sum(sums, 0), column < matrix.columns)


def project_columns(
    state: torch.Tensor, matrices: Matrices, left: torch.Tensor, right: torch.Tensor
) -> None:
    width = _fitted(_COLUMNS_WIDTH, matrices, left)
    table, jobs, firsts = tiling(matrices, state.device, _BAND.value, width)
    parts = right.new_empty(jobs.shape[0] * matrices.rank * width)
    shape = padded_rank(matrices), width
    _project_columns_kernel(jobs.shape[0], table, jobs, state, left, parts, *shape)
    table, strips, _ = tiling(matrices, state.device, None, width)
    arguments = (table, strips, firsts, parts, right, width)
    _add_bands_kernel(strips.shape[0], *arguments, layers=matrices.rank)


@Kernel
def _expand_kernel(
    table: tensor,
    jobs: tensor,
    left: tensor,
    right: tensor,
    out: tensor,
    finite: tensor,
    DTYPE: constexpr,
    SUBTRACTS: constexpr,
) -> None:
    matrix, tile = my_matrix(table, jobs)
    top, first_column = corner(matrix, tile, _HEIGHT, _WIDTH)
    row, column = tl.arange(0, _HEIGHT)[:, None], tl.arange(0, _WIDTH)[None, :]
    has_row, has_column = (
        _before(row, matrix.rows - top),
        _before(column, matrix.columns - first_column),
    )
    # Past the matrix, its first row and column stand in, which spares the loop its masks.
    weights = left + matrix.left + top * matrix.rank + tl.where(has_row, row, 0) * matrix.rank
    basis = right + matrix.right + first_column + tl.where(has_column, column, 0)
    sums = tl.zeros([_HEIGHT, _WIDTH], left.dtype.element_ty)
    bits = bits_of(tl.zeros([_HEIGHT, 1], sums.dtype))
    for k in range(matrix.rank):
        weight = tl.load(weights + k)
        sums += tl.load(basis + k * matrix.columns) * weight
        bits |= bits_of(weight)
    used = bits << 1 != 0
    result = rounded(saturated(tl.where(used, sums, 0), DTYPE), DTYPE)
    written = (used & has_row if SUBTRACTS else has_row) & has_column
    out += (matrix.state if SUBTRACTS else matrix.start) + top * matrix.columns + first_column
    at = out + row * matrix.columns + column
    if SUBTRACTS:
        result = load(at, written) - widened(result)
    tl.store(at, result, written)
    tl.store(finite + tl.program_id(0), ~any_true(written & ~is_finite(widened(result))))


def expand(
    left: torch.Tensor, right: torch.Tensor, matrices: Matrices, out: torch.Tensor, subtract: bool
) -> torch.Tensor:
    table, jobs, _ = tiling(matrices, out.device, _HEIGHT.value, _WIDTH.value)
    finite, dtype = (
        out.new_empty(jobs.shape[0], dtype=torch.bool),
        triton_type(matrices.layout.dtype),
    )
    _expand_kernel(jobs.shape[0], table, jobs, left, right, out, finite, dtype, subtract)
    return finite
