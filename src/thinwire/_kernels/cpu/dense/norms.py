"""A segment's norm: measured per tile inside the encoding loop, and finished here."""

import functools
import math

import numpy as np
from numba import float64, int64

from thinwire._kernels.cpu import crew
from thinwire._kernels.cpu.dense import row_masks
from thinwire._kernels.cpu.dense.tiles import Tile, reduced
from thinwire._kernels.cpu.jit import Kernel, inline, kernel, reads, writes
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, traced
from thinwire._kernels.dtypes import FLOAT64, Array, DType, storage, working
from thinwire._kernels.formats import Norm
from thinwire._kernels.layout import SEGMENT, TASK, Layout


@functools.cache
def rules(norm: Norm | None) -> tuple[Kernel, Kernel]:
    """A tile's float64 statistic, and how two of them combine."""

    @traced
    def measure(tile: Tile) -> Vector:
        if norm is None:
            return tile[0].shuffle([0]).full(0, FLOAT64)
        if norm in ("max", "unit"):
            return reduced("amax", tile).astype(FLOAT64)
        if norm == "mean":
            return reduced("asum", tile)
        wide = [vector.astype(FLOAT64) for vector in tile]
        return reduced("sum", [vector * vector for vector in wide])

    @traced
    def combine(left: Vector, right: Vector) -> Vector:
        return reduced("amax", [left, right]) if norm in ("max", "unit") else left + right

    return measure, combine


@inline
def _rescaled_norm(values: Array, squares: bool, shown: int) -> float:
    """The slow way, for float64 values whose sum overflows or whose squares vanish."""
    top = 0.0
    for value in values:
        top = max(top, abs(value))
    if top == 0:
        return 0.0
    sum_ = 0.0
    for value in values:
        sum_ += (value / top) ** 2 if squares else abs(value) / top
    return min(top * (math.sqrt(sum_) if squares else sum_ / shown), np.finfo(np.float64).max)


@functools.cache
def _finisher(dtype: DType, norm: Norm) -> Kernel:
    _, combine = rules(norm)
    work, largest = working(dtype), float(np.finfo(working(dtype)).max)
    is_mean, is_l2, is_unit = norm == "mean", norm == "l2", norm == "unit"
    may_leave_range = dtype == FLOAT64 and (is_mean or is_l2)

    @traced
    def store(payload: Memory, at: Vector, value: Vector) -> None:
        payload.store(at, value.astype(work))

    @kernel(reads(dtype), reads(SEGMENT), reads(np.float64), writes(np.uint8), int64, int64)
    def finish(
        values: Array, segments: Array, measured: Array, payload: Array, first: int, last: int
    ) -> None:
        for segment in segments[first:last]:
            value = 0.0
            for task in range(-(-segment.count // TASK)):
                value = combine(value, measured[segment.first_task + task])
            shown = max(row_masks.count_shown(payload, segment), 1) if is_mean else 1
            if may_leave_range and (value == math.inf or (is_l2 and value < 1e-280)):
                own = values[segment.start : segment.start + segment.count]
                value = _rescaled_norm(own, is_l2, shown)
            else:
                value = math.sqrt(value) if is_l2 else value / shown
            if math.isfinite(value):
                store(payload, segment.offset, 1.0 if is_unit else min(value, largest))
            else:
                store(payload, segment.offset, math.nan)

    return finish


def write(values: Array, layout: Layout, norm: Norm, measured: Array, payload: Array) -> None:
    """Begin each segment's bytes with its norm, or with NaN if a value is not finite."""
    finish, segments = _finisher(values.dtype, norm), layout.segments
    crew.run(finish, len(segments), measured.nbytes, storage(values), segments, measured, payload)


@functools.cache
def _excess_finder() -> Kernel:
    @kernel(reads(np.float64), float64, int64, int64)
    def find_excess(parts: Array, limit: float, first: int, last: int) -> bool:
        fits = True
        for part in parts[first:last]:
            fits &= part <= limit
        return not fits

    return find_excess


def at_most(parts: Array, limit: float) -> bool:
    """A kernel, so that a `Program` can ask it too."""
    return not crew.run(_excess_finder(), len(parts), parts.nbytes, parts, limit)
