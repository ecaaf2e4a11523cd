"""Making the vectors of each factor orthonormal, by a Cholesky decomposition of their products."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from numba import boolean, int64

from thinwire._kernels.cpu import crew
from thinwire._kernels.cpu.dense.tiles import LANES
from thinwire._kernels.cpu.jit import Kernel, inline, kernel, reads, writes
from thinwire._kernels.cpu.lowrank.rows import HEIGHT, dots, row_numbers
from thinwire._kernels.cpu.shortcuts import looped
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, traced
from thinwire._kernels.dtypes import Array, DType
from thinwire._kernels.matrices import DEPENDENT, GRID, MATRIX, Matrices, Side


@traced
def _largest(vector: Memory, length: Vector) -> Vector:
    """Magnitude, NaN aside."""

    def include(at: Vector, tops: Sequence[Vector]) -> list[Vector]:
        return [abs(vector.load(at, LANES, count=length - at)).maximum(*tops)]

    zeros = length.full(0, vector.dtype).repeat(LANES)
    return looped(length.full(0), length, LANES, [zeros], include)[0].fold(Vector.maximum)


@inline
def _decompose(vectors: Array, rank: int, length: int, lower: Array) -> None:
    """The diagonal holds its reciprocals, and zero for a vector that depends on earlier ones."""
    picked = row_numbers()
    for first in range(0, rank, HEIGHT):
        for i in range(HEIGHT):
            picked[i] = first + i
        count = min(HEIGHT, rank - first)
        dots(lower, (vectors, vectors), picked, (count, rank, length), first + count)
    for k in range(rank):
        for j in range(k + 1):
            rest = product = lower[k * rank + j]
            for t in range(j):
                rest -= lower[k * rank + t] * lower[j * rank + t]
            if j < k:
                lower[k * rank + j] = rest * lower[j * rank + j]
            else:
                lower[k * rank + k] = 0.0 if rest <= DEPENDENT * product else 1 / math.sqrt(rest)


@functools.cache
def _orthonormaliser(work: DType) -> Kernel:
    @kernel(
        *(reads(work), writes(work), reads(MATRIX), boolean),
        *(writes(np.float64), writes(np.float64, 2), int64, int64),
    )
    def orthonormalise(
        factors: Array,
        out: Array,
        matrices: Array,
        is_left: bool,
        scratch: Array,
        triangles: Array,
        first: int,
        last: int,
    ) -> None:
        for index in range(first, last):
            matrix, lower = matrices[index], triangles[index]
            rank, start = matrix.rank, matrix.left if is_left else matrix.right
            length = matrix.rows if is_left else matrix.columns
            apart, step = (1, rank) if is_left else (length, 1)
            vectors = scratch[start:]
            for k in range(rank):
                source, vector = factors[start + k * apart :], vectors[k * length :]
                for i in range(length):
                    vector[i] = source[np.uint64(i * step)]
                top = _largest(vector, length)
                for i in range(length if top > 0 else 0):
                    vector[i] = np.rint(vector[i] / top * GRID)
            _decompose(vectors, rank, length, lower)
            for k in range(rank):
                target, vector = out[start + k * apart :], vectors[k * length :]
                for j in range(k):
                    earlier, share = vectors[j * length :], lower[k * rank + j]
                    for i in range(length):
                        vector[i] -= earlier[i] * share
                reciprocal = lower[k * rank + k]
                for i in range(length):
                    vector[i] *= reciprocal
                    target[np.uint64(i * step)] = vector[i]

    return orthonormalise


def orthonormalise(factors: Array, matrices: Matrices, side: Side) -> Array:
    """Orthonormal vectors that span what each factor's do; NaN if those are not finite."""
    count, table = matrices.left_count if side == "left" else matrices.right_count, matrices.table
    out, triangles = np.empty(count, factors.dtype), np.empty((len(table), matrices.rank**2))
    crew.run(
        _orthonormaliser(factors.dtype),
        len(table),
        count * matrices.rank * 8,
        *(factors, out, table, side == "left", np.empty(count), triangles),
    )
    return out
