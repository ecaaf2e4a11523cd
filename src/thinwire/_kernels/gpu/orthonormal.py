"""Making the vectors of each factor orthonormal, with the CPU's bits.

Each stage needs all of the one before, and a long factor needs many programs, so each stage is a
launch. Programs combine their results as integers, for which the order does not matter.
"""

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from thinwire._kernels.gpu.kernel import BLOCK, MOST_REGISTERS, THREADS, Kernel
from thinwire._kernels.gpu.matrix_tables import Matrix, my_matrix, padded_rank, tiling
from thinwire._kernels.gpu.numbers import bits_of, flipped, is_finite, load, nan
from thinwire._kernels.matrices import DEPENDENT, GRID, Matrices, Side

_GRID, _DEPENDENT = tl.constexpr(GRID), tl.constexpr(DEPENDENT)
_RUN = tl.constexpr(64)  # positions whose products one program adds up
_SIDE = tl.constexpr(16)  # how many of those at a time, and how many vectors in a group


@triton.jit
def _places(
    matrix: Matrix, positions: tensor, vectors: tensor, IS_LEFT: constexpr
) -> tuple[tensor, tensor]:
    """Where some of a factor's values lie, by (position, vector), and which of them exist."""
    i, k = positions[:, None], vectors[None, :]
    at = matrix.left + i * matrix.rank + k if IS_LEFT else matrix.right + k * matrix.columns + i
    return at, (i < (matrix.rows if IS_LEFT else matrix.columns)) & (k < matrix.rank)


@triton.jit
def _block(tile: tensor, RANK: constexpr) -> tuple[tensor, tensor]:
    """The positions and the vectors of a block of values."""
    return tile * (BLOCK // RANK) + tl.arange(0, BLOCK // RANK), tl.arange(0, RANK)


@triton.jit
def _top(tops: tensor, matrix: Matrix, k: tensor, RANK: constexpr) -> tensor:
    return tl.load(tops + matrix.number * RANK + k).to(tl.float64, bitcast=True)


@triton.jit
def _on_grid(x: tensor, top: tensor) -> tensor:
    x = x.to(tl.float64) / tl.where(top == 0, 1, top)[None, :] * _GRID
    whole = tl.full([], 2.0**52, tl.float64)  # no fractions from here up
    return flipped(tl.abs(x) + whole - whole, bits_of(x) >> 63)


@triton.jit
def _picked(x: tensor, chosen: tensor, AXIS: constexpr) -> tensor:
    """The one chosen value along an axis. A sum of floats would lose the sign of a zero."""
    bits = tl.where(chosen, x.to(tl.int64, bitcast=True), 0)
    return tl.sum(bits, AXIS).to(tl.float64, bitcast=True)


@Kernel
def _top_kernel(
    table: tensor, jobs: tensor, factors: tensor, tops: tensor, RANK: constexpr, IS_LEFT: constexpr
) -> None:
    """Each vector's largest magnitude. Compared as integers, which puts NaN above infinity."""
    matrix, tile = my_matrix(table, jobs)
    i, k = _block(tile, RANK)
    at, exists = _places(matrix, i, k, IS_LEFT)
    bits = (bits_of(load(factors + at, exists).to(tl.float64)) << 1 >> 1).to(tl.int64)
    tl.atomic_max(tops + matrix.number * RANK + k, tl.max(bits, 0), k < matrix.rank, sem="relaxed")


@triton.jit
def _whole_numbers(
    factors: tensor,
    tops: tensor,
    matrix: Matrix,
    first: tensor,
    k: tensor,
    RANK: constexpr,
    IS_LEFT: constexpr,
) -> tensor:
    """Zeros for a vector that is not finite: the decomposition brings its NaN back."""
    at, exists = _places(matrix, first + tl.arange(0, _SIDE), k, IS_LEFT)
    top = _top(tops, matrix, k, RANK)
    return tl.where(is_finite(top)[None, :], _on_grid(load(factors + at, exists), top), 0)


@Kernel
def _gram_kernel(
    table: tensor,
    jobs: tensor,
    factors: tensor,
    tops: tensor,
    grams: tensor,
    RANK: constexpr,
    IS_LEFT: constexpr,
) -> None:
    """The products of two groups of vectors. These are whole numbers, so nothing is rounded."""
    matrix, tile = my_matrix(table, jobs)
    groups = tl.cdiv(matrix.rank, _SIDE)
    first_j, first_k = tl.program_id(1) // groups * _SIDE, tl.program_id(1) % groups * _SIDE
    if first_j <= first_k:
        j, k = first_j + tl.arange(0, _SIDE), first_k + tl.arange(0, _SIDE)
        sums = tl.zeros([_SIDE, _SIDE], tl.float64)
        end = tl.minimum((tile + 1) * _RUN, matrix.rows if IS_LEFT else matrix.columns)
        for first in range(tile * _RUN, end, _SIDE):
            a = _whole_numbers(factors, tops, matrix, first, j, RANK, IS_LEFT)
            b = _whole_numbers(factors, tops, matrix, first, k, RANK, IS_LEFT)
            sums = tl.dot(a.T, b, sums, input_precision="ieee", out_dtype=tl.float64)
        at = grams + (matrix.number * RANK + j[:, None]) * RANK + k[None, :]
        tl.atomic_add(at, sums.to(tl.int64), sem="relaxed")


@Kernel
def _decompose_kernel(
    table: tensor, jobs: tensor, tops: tensor, grams: tensor, triangles: tensor, RANK: constexpr
) -> None:
    """The transpose of the CPU's triangle, a row at a time. Each entry has the CPU's steps."""
    matrix, _ = my_matrix(table, jobs)
    first, k = matrix.number * RANK * RANK, tl.arange(0, RANK)
    rest = tl.load(grams + first + k[:, None] * RANK + k[None, :]).to(tl.float64)
    for j in range(matrix.rank):
        row = _picked(rest, k[:, None] == j, 0)
        own, whole = _picked(row, k == j, 0), tl.load(grams + first + j * RANK + j).to(tl.float64)
        least = tl.full([], _DEPENDENT, tl.float64) * whole
        reciprocal = tl.where(own <= least, 0, 1 / tl.sqrt(own))
        reciprocal = tl.where(is_finite(_top(tops, matrix, j, RANK)), reciprocal, nan(tl.float64))
        row *= reciprocal
        tl.store(triangles + first + j * RANK + k, tl.where(k == j, reciprocal, row))
        rest -= row[:, None] * row[None, :]


@Kernel
def _substitute_kernel(
    table: tensor,
    jobs: tensor,
    factors: tensor,
    tops: tensor,
    triangles: tensor,
    out: tensor,
    RANK: constexpr,
    IS_LEFT: constexpr,
) -> None:
    """Finish the vectors in turn, and take each one's share out of those that follow."""
    matrix, tile = my_matrix(table, jobs)
    i, k = _block(tile, RANK)
    at, exists = _places(matrix, i, k, IS_LEFT)
    x, k = _on_grid(load(factors + at, exists), _top(tops, matrix, k, RANK)), k[None, :]
    for j in range(matrix.rank):
        row = triangles + (matrix.number * RANK + j) * RANK
        finished = _picked(x, k == j, 1)[:, None] * tl.load(row + j)
        x = tl.where(k > j, x - finished * tl.load(row + k), tl.where(k == j, finished, x))
    tl.store(out + at, x.to(out.dtype.element_ty), exists)


def orthonormalise(factors: torch.Tensor, matrices: Matrices, side: Side) -> torch.Tensor:
    is_left, size, count = side == "left", padded_rank(matrices), len(matrices.table)
    threads = max(THREADS.value, size * size // 32)  # so that a whole square stays in registers

    def runs_of(length: int | None) -> tuple[int, torch.Tensor, torch.Tensor]:
        shape = (length, None) if is_left else (None, length)
        table, jobs, _ = tiling(matrices, factors.device, *shape)
        return jobs.shape[0], table, jobs

    sizes = count * size, count * size**2, count * size**2
    tops, grams, triangles = factors.new_zeros(sum(sizes), dtype=torch.int64).split_with_sizes(
        sizes
    )
    triangles = triangles.view(torch.float64)
    out = factors.new_empty(matrices.left_count if is_left else matrices.right_count)
    blocks = runs_of(BLOCK.value // size)
    _top_kernel(*blocks, factors, tops, size, is_left)
    (runs, *tables), groups = runs_of(_RUN.value), -(-matrices.rank // _SIDE.value)
    _gram_kernel(runs, *tables, factors, tops, grams, size, is_left, layers=groups**2)
    _decompose_kernel(*runs_of(None), tops, grams, triangles, size, threads=threads)
    arguments = factors, tops, triangles, out, size, is_left
    _substitute_kernel(*blocks, *arguments, registers=MOST_REGISTERS)
    return out
