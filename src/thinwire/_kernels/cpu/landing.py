"""Trickle's one pass over the weights; see `Device.land`."""

import functools
import math

from numba import int64

from thinwire._kernels.cpu import crew
from thinwire._kernels.cpu.dense.tiles import LANES, prefetch_ahead
from thinwire._kernels.cpu.jit import Kernel, kernel, reads, writes
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, traced
from thinwire._kernels.dtypes import FLOAT32, Array, DType, storage, working
from thinwire._kernels.layout import TASK


@functools.cache
def _lander(dtype: DType, moves: bool) -> Kernel:
    work = working(dtype)

    def land_lanes(
        arrays: tuple[Memory, ...],
        rule: tuple[Vector, ...],
        at: Vector,
        count: Vector | None = None,
    ) -> Vector:
        (weights, shared, mean, own), (gain, absorbed, kept, limit) = arrays, rule
        prefetch_ahead(weights, at, LANES)
        prefetch_ahead(shared, at, LANES)
        before = shared.load(at, LANES, count=count)
        weight = weights.load(at, LANES, dtype, count).astype(work)
        lead = weight - before.astype(dtype).astype(work)
        if moves:
            lead -= own.load(at, LANES, count=count).astype(work)
            step = (mean.load(at, LANES, count=count) * gain).astype(work)
            step = (abs(step) < math.inf).select(step, 0).minimum(limit).maximum(-limit)
            after = before + step
            after = (abs(after) < math.inf).select(after, before)
            taken = step * absorbed
            ahead = taken.maximum(0).minimum(lead.maximum(0))
            lead -= ahead + taken.minimum(0).maximum(lead.minimum(0))
        is_finite = abs(lead.astype(FLOAT32)) < math.inf
        lead = is_finite.select(lead * kept if moves else lead, 0)
        if moves:
            shared.store(at, after, count)
            weights.store(at, (after.astype(dtype).astype(work) + lead).astype(dtype), count)
        own.store(at, lead.astype(FLOAT32), count)
        return (~is_finite & (abs(before) < math.inf)).any()

    land = traced(land_lanes)

    @kernel(
        *(writes(dtype), writes(work), reads(FLOAT32), writes(FLOAT32), reads(FLOAT32, 2), int64),
        *(int64, int64),
    )
    def land_tasks(
        weights: Array,
        shared: Array,
        mean: Array,
        own: Array,
        rules: Array,
        row: int,
        first: int,
        last: int,
    ) -> bool:
        arrays, spoilt = (weights, shared, mean, own), False
        rule = rules[row, 0], rules[row, 1], rules[row, 2], rules[row, 3]
        end = min(last * TASK, len(weights))
        for at in range(first * TASK, end - end % LANES, LANES):
            spoilt |= land(arrays, rule, at)
        if end % LANES:
            spoilt |= land(arrays, rule, end - end % LANES, end % LANES)
        return spoilt

    return land_tasks


def land(
    weights: Array, shared: Array, mean: Array | None, own: Array, rules: Array, row: int
) -> bool:
    arrays = storage(weights), shared, own if mean is None else mean, own, rules
    work, tasks = _lander(weights.dtype, mean is not None), -(-len(weights) // TASK)
    return not crew.run(work, tasks, 4 * shared.nbytes, *arrays, row)
