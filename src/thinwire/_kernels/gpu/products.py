"""The three products of a power iteration. Rows of zeros are skipped, and stay zero.

`expand` has the CPU's bits. The projections stay with one rank, so they may use `tl.dot`, which
fuses its products with its sums. Their order depends on nothing but the shapes.
"""

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from thinwire._kernels.gpu.kernel import BLOCK, Kernel, triton_type
from thinwire._kernels.gpu.matrix_tables import corner, my_matrix, padded_rank, tiling
from thinwire._kernels.gpu.numbers import (
    any_true,
    is_finite,
    is_nonzero,
    load,
    rounded,
    saturated,
    widened,
)
from thinwire._kernels.layout import Blend
from thinwire._kernels.matrices import Matrices

_SIDE = tl.constexpr(32)  # of the squares of a matrix that the projections read
_HEIGHT = tl.constexpr(8)  # of a tile of `expand`
_WIDTH = tl.constexpr(BLOCK.value // _HEIGHT.value)
# Columns are summed in bands of this many rows, or a tall matrix would leave most of a GPU idle.
_BAND = tl.constexpr(1024)


def _threads(matrices: Matrices, factor: torch.Tensor) -> int:
    """Enough to keep a projection's sums in registers."""
    return 256 if padded_rank(matrices) * factor.itemsize > 512 else 128


@triton.jit
def _plus_product(sums: tensor, a: tensor, b: tensor) -> tensor:
    return tl.dot(a, b, sums, input_precision="ieee", out_dtype=sums.dtype)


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
) -> None:
    WORK: constexpr = left.dtype.element_ty
    matrix, tile = my_matrix(table, jobs)
    row, k = tile * _SIDE + tl.arange(0, _SIDE)[:, None], tl.arange(0, RANK)[None, :]
    weight = tl.load(weights + matrix.number).to(WORK)
    sums, used = tl.zeros([_SIDE, RANK], WORK), tl.zeros([_SIDE, _SIDE], tl.int32)
    for first in range(0, matrix.columns, _SIDE):
        column = first + tl.arange(0, _SIDE)
        inside = column < matrix.columns
        at, exists = row * matrix.columns + column[None, :], (row < matrix.rows) & inside[None, :]
        fresh = widened(load(values + matrix.start + at, exists))
        x = fresh + load(carried + matrix.state + at, exists) * weight
        tl.store(result + matrix.state + at, x, exists)
        used |= is_nonzero(x).to(tl.int32)
        basis = right + matrix.right + k * matrix.columns + column[:, None]
        sums = _plus_product(sums, x, load(basis, (k < matrix.rank) & inside[:, None]))
    sums = tl.where(tl.max(used, 1, keep_dims=True) != 0, sums, 0)
    at = left + matrix.left + row * matrix.rank + k
    tl.store(at, sums, (row < matrix.rows) & (k < matrix.rank))


def project_rows(
    values: torch.Tensor, blend: Blend, matrices: Matrices, right: torch.Tensor, left: torch.Tensor
) -> None:
    table, jobs, _ = tiling(matrices, values.device, _SIDE.value, None)
    arguments = (table, jobs, values, *blend, right, left, padded_rank(matrices))
    _project_rows_kernel(len(jobs), *arguments, threads=_threads(matrices, left))


@Kernel
def _project_columns_kernel(
    table: tensor, jobs: tensor, state: tensor, left: tensor, parts: tensor, RANK: constexpr
) -> None:
    matrix, tile = my_matrix(table, jobs)
    top, first_column = corner(matrix, tile, _BAND, _SIDE)
    k, column = tl.arange(0, RANK)[:, None], first_column + tl.arange(0, _SIDE)[None, :]
    sums = tl.zeros([RANK, _SIDE], left.dtype.element_ty)
    for first in range(top, tl.minimum(top + _BAND, matrix.rows), _SIDE):
        row = first + tl.arange(0, _SIDE)
        at = left + matrix.left + row[None, :] * matrix.rank + k
        weights = load(at, (row[None, :] < matrix.rows) & (k < matrix.rank))
        used = tl.max(is_nonzero(weights).to(tl.int32), 0)[:, None] != 0
        at = state + matrix.state + row[:, None] * matrix.columns + column
        sums = _plus_product(sums, weights, load(at, used & (column < matrix.columns)))
    part = parts + tl.program_id(0).to(tl.int64) * matrix.rank * _SIDE
    tl.store(part + k * _SIDE + tl.arange(0, _SIDE)[None, :], sums, k < matrix.rank)


@Kernel
def _add_bands_kernel(
    table: tensor, jobs: tensor, first_parts: tensor, parts: tensor, right: tensor, RANK: constexpr
) -> None:
    matrix, strip = my_matrix(table, jobs)
    k, within = tl.arange(0, RANK)[:, None], tl.arange(0, _SIDE)[None, :]
    first, across = tl.load(first_parts + matrix.number) + strip, tl.cdiv(matrix.columns, _SIDE)
    sums = tl.zeros([RANK, _SIDE], right.dtype.element_ty)
    for band in range(tl.cdiv(matrix.rows, _BAND)):
        part = parts + (first + band * across) * matrix.rank * _SIDE
        sums += load(part + k * _SIDE + within, k < matrix.rank)
    column = strip * _SIDE + within
    at = right + matrix.right + k * matrix.columns + column
    tl.store(at, sums, (k < matrix.rank) & (column < matrix.columns))


def project_columns(
    state: torch.Tensor, matrices: Matrices, left: torch.Tensor, right: torch.Tensor
) -> None:
    size, threads = padded_rank(matrices), _threads(matrices, left)
    table, jobs, firsts = tiling(matrices, state.device, _BAND.value, _SIDE.value)
    parts = right.new_empty(len(jobs) * matrices.rank * _SIDE.value)
    _project_columns_kernel(len(jobs), table, jobs, state, left, parts, size, threads=threads)
    table, strips, _ = tiling(matrices, state.device, None, _SIDE.value)
    _add_bands_kernel(len(strips), table, strips, firsts, parts, right, size)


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
    row, column = top + tl.arange(0, _HEIGHT)[:, None], first_column + tl.arange(0, _WIDTH)[None, :]
    weights, basis = left + matrix.left + row * matrix.rank, right + matrix.right + column
    sums, used = tl.zeros([_HEIGHT, _WIDTH], left.dtype.element_ty), tl.zeros([_HEIGHT, 1], tl.int1)
    for k in range(matrix.rank):
        weight = load(weights + k, row < matrix.rows)
        sums += load(basis + k * matrix.columns, column < matrix.columns) * weight
        used |= is_nonzero(weight)
    result = rounded(saturated(tl.where(used, sums, 0), DTYPE), DTYPE)
    written = (used if SUBTRACTS else row < matrix.rows) & (column < matrix.columns)
    at = out + (matrix.state if SUBTRACTS else matrix.start) + row * matrix.columns + column
    if SUBTRACTS:
        result = load(at, written) - widened(result)
    tl.store(at, result, written)
    tl.store(finite + tl.program_id(0), ~any_true(written & ~is_finite(widened(result))))


def expand(
    left: torch.Tensor, right: torch.Tensor, matrices: Matrices, out: torch.Tensor, subtract: bool
) -> torch.Tensor:
    table, jobs, _ = tiling(matrices, out.device, _HEIGHT.value, _WIDTH.value)
    finite, dtype = out.new_empty(len(jobs), dtype=torch.bool), triton_type(matrices.layout.dtype)
    _expand_kernel(len(jobs), table, jobs, left, right, out, finite, dtype, subtract)
    return finite
