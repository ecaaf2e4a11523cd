"""Random-k's positions, and gathering the values at them.

A segment is cut into `kept` strata of nearly equal width, each of which draws one position. The
whole pattern is then rotated by a uniform amount, so every position is equally likely.
"""

import functools
import sys
from typing import Any

import numpy as np
from numba import int64, uint64

from thinwire._kernels.cpu import crew
from thinwire._kernels.cpu.dense.norms import at_most
from thinwire._kernels.cpu.dense.tiles import random_counter
from thinwire._kernels.cpu.division import multiply_high
from thinwire._kernels.cpu.jit import Kernel, inline, kernel, reads, writes
from thinwire._kernels.cpu.mixing import GOLDEN_GAMMA, mix64
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.sparse.sparse_values import gatherer, task_offsets, task_span
from thinwire._kernels.cpu.trace import CACHE_LINE, Memory, traced
from thinwire._kernels.dtypes import FLOAT64, Array, DType, storage
from thinwire._kernels.formats import SHARE
from thinwire._kernels.layout import SEGMENT, Layout

_LANES = 8
_STATE_STEPS = tuple(lane * GOLDEN_GAMMA % 2**64 for lane in range(_LANES))

# The counter, the count of values and the count of strata.
_Strata = tuple[Vector, Vector, Vector]


def _draws(strata: _Strata, first: Vector) -> Vector:
    """What the strata from `first` on draw, before rotation, in two laps laid end to end.

    Whole numbers are held as float64, which AVX2 cannot convert to or from 64-bit integers.
    """
    counter, count, kept = strata
    place = first.astype(FLOAT64).repeat(_LANES) + tuple(range(_LANES))
    second_lap = place >= kept
    place, ratio = second_lap.select(place - kept, place), count.astype(FLOAT64) / kept
    start = (place * ratio).apply("floor")
    width = ((place + 1) * ratio).apply("floor") - start
    state = (first.view(np.uint64) * GOLDEN_GAMMA + counter).repeat(_LANES) + _STATE_STEPS
    state = second_lap.select(state - kept.view(np.uint64) * GOLDEN_GAMMA, state)
    # 32 random bits behind the point of a number from 2**20.
    fraction = (mix64(state) >> 32 | (1023 + 20) << 52).view(FLOAT64) - 2.0**20
    drawn = start + (fraction * width).apply("floor")
    return second_lap.select(drawn + count, drawn)


@traced
def _rotation(strata: _Strata) -> Vector:
    counter, count, _ = strata
    return multiply_high(mix64(~counter), count).astype(np.int64)


@traced
def _draws_below(strata: _Strata, limit: Vector) -> Vector:
    _, count, kept = strata
    first = ((limit.astype(FLOAT64) * kept / count).astype(np.int64) - 3).maximum(0)
    below = (_draws(strata, first) < limit).view(np.uint8).apply("ctpop")
    return (first + below).minimum(kept * 2)


@traced
def _list_draws(strata: _Strata, first: Vector, origin: Vector, found: Memory, at: Vector) -> None:
    found.store(at, (_draws(strata, first + at) - origin).astype(np.int32).astype(found.dtype))


@inline
def locate(
    own: Array,
    segment: Any,
    share: Any,
    seed: int,
    begin: int,
    end: int,
    cursor: Array,
    offsets: Array,
) -> tuple[int, int]:
    """List the positions from `begin` to `end`; return the first one's index and their count."""
    strata = (random_counter(seed, segment.tensor, segment.position), segment.count, share.kept)
    origin = begin + segment.count - _rotation(strata)
    first = _draws_below(strata, origin)
    count = _draws_below(strata, origin + end - begin) - first
    for i in range(0, count, _LANES):
        _list_draws(strata, first, origin, offsets, i)
    return first, count


@traced
def _prefetch(values: Memory, at: Vector) -> None:
    values.prefetch(at)


@functools.cache
def _encoder(dtype: DType, stored: DType) -> Kernel:
    gather = gatherer(dtype, stored)

    @kernel(
        *(reads(dtype), reads(SEGMENT), reads(np.int64), reads(SHARE)),
        *(writes(np.uint8), uint64, int64, int64),
    )
    def encode_tasks(
        values: Array,
        segments: Array,
        task_segments: Array,
        shares: Array,
        payload: Array,
        seed: int,
        first: int,
        last: int,
    ) -> None:
        # Sparse values are asked for a turn early, in two halves, so that memory is never idle.
        offsets, coming, run, coming_run = task_offsets(), task_offsets(), (0, 0), (0, 0)
        for task in range(first - 1, last):
            start = misses = 0
            if task + 1 < last:
                segment, share = segments[task_segments[task + 1]], shares[task_segments[task + 1]]
                begin, end = task_span(segment, task + 1)
                coming_run = locate(payload, segment, share, seed, begin, end, None, coming)
                if coming_run[1] * CACHE_LINE < (end - begin) * values.itemsize:
                    start, misses = segment.start + begin, coming_run[1]
            for i in range(misses // 2):
                _prefetch(values, start + coming[i])
            if task >= first:
                segment, share = segments[task_segments[task]], shares[task_segments[task]]
                source = values[segment.start + task_span(segment, task)[0] :]
                gather(source, offsets, run[0], run[1], payload[segment.offset :], share)
            for i in range(misses // 2, misses):
                _prefetch(values, start + coming[i])
            offsets, coming, run = coming, offsets, coming_run

    return encode_tasks


def encode(
    values: Array, layout: Layout, shares: Array, stored: DType, payload: Array, seed: int
) -> None:
    """Store the values at the positions that `seed` draws."""
    tasks = len(layout.task_segments)
    crew.run(
        _encoder(values.dtype, stored),
        tasks,
        min(layout.count * values.itemsize, layout.nbytes // stored.itemsize * CACHE_LINE),
        *(storage(values), layout.segments, layout.task_segments, shares, payload, seed),
    )


def mark_not_finite(layout: Layout, parts: Array, stored: DType, payload: Array) -> None:
    """Replace a segment's first value by NaN if one of its tasks' `parts` is not finite."""
    if not at_most(parts, sys.float_info.max):
        starts = layout.segments["offset"][layout.task_segments[~np.isfinite(parts)]]
        nan = np.full(1, np.nan, stored).view(np.uint8)
        payload[starts[:, None] + np.arange(len(nan))] = nan
