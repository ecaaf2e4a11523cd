"""`Matrices` on a GPU: their table, and which part of which matrix each program handles."""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from thinwire._kernels.gpu.tables import jobs, tables_of, upload
from thinwire._kernels.layout import starts_of
from thinwire._kernels.matrices import MATRIX, Matrices

_FIELDS = tl.constexpr(MATRIX.itemsize // 8)


class Matrix(NamedTuple):
    """A row of `MATRIX`, and its number."""

    start: tensor
    state: tensor
    rows: tensor
    columns: tensor
    rank: tensor
    left: tensor
    right: tensor
    number: tensor


def padded_rank(matrices: Matrices) -> int:
    """A size that `tl.dot` takes. Ranks that share it share their compiled kernels."""
    return max(1 << (matrices.rank - 1).bit_length(), 16)


class Tiling(NamedTuple):
    table: torch.Tensor
    jobs: torch.Tensor
    first_jobs: torch.Tensor  # each matrix's


def tiling(
    matrices: Matrices, place: torch.device, height: int | None, width: int | None
) -> Tiling:
    """A job for each tile of this size, uploaded once. None stands for the whole side."""
    known, key = tables_of(matrices.layout, place).extras, (MATRIX, matrices.rank, height, width)
    if key not in known:
        rows, columns = matrices.table["rows"], matrices.table["columns"]
        tiles = -(-rows // (height or rows)) * -(-columns // (width or columns))
        table = upload(matrices.table.view(np.int64), place)
        known[key] = Tiling(table, jobs(tiles, 1, place), upload(starts_of(tiles), place))
    return known[key]


@triton.jit
def my_matrix(table: tensor, jobs: tensor) -> tuple[Matrix, tensor]:
    """This program's matrix, and the number of its tile there."""
    job = jobs + 2 * tl.program_id(0)
    number = tl.load(job).to(tl.int64)
    at = table + number * _FIELDS
    matrix = Matrix(
        tl.load(at),
        tl.load(at + 1),
        tl.load(at + 2),
        tl.load(at + 3),
        tl.load(at + 4).to(tl.int32),
        tl.load(at + 5),
        tl.load(at + 6),
        number,
    )
    return matrix, tl.load(job + 1).to(tl.int64)


@triton.jit
def corner(
    matrix: Matrix, tile: tensor, HEIGHT: constexpr, WIDTH: constexpr
) -> tuple[tensor, tensor]:
    """A tile's first row and column."""
    across = tl.cdiv(matrix.columns, WIDTH)
    return tile // across * HEIGHT, tile % across * WIDTH
