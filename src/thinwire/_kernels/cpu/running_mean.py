"""The running mean of how flat arrays differ from a base, and the base that it leads to.

A quarter of the mean is kept, as two floats may differ by twice the largest.
"""

import functools
import math
from typing import Any

from numba import boolean, float64, int64

from thinwire._kernels.cpu import crew
from thinwire._kernels.cpu.dense.tiles import LANES, kept_finite, prefetch_ahead, rounded
from thinwire._kernels.cpu.jit import Kernel, kernel, reads, writes
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, traced
from thinwire._kernels.dtypes import FLOATS, Array, DType, storage
from thinwire._kernels.layout import TASK


@functools.cache
def _stepper(dtype: DType, work: DType, is_result: bool) -> Kernel:
    limited_to = dtype if dtype in FLOATS else work

    @traced
    def step(arrays: tuple[Memory, ...], rule: Any, at: Vector, count: Vector) -> None:
        share, is_change = rule
        for each in arrays:
            prefetch_ahead(each, at, LANES)
        means, bases, values = arrays
        mean, base = means.load(at, LANES, count=count), bases.load(at, LANES, dtype, count)
        quarter = base.astype(work) * 0.25
        if is_result:
            result = kept_finite(mean, (quarter + mean) * 4, limited_to)
            values.store(at, (mean == 0).select(base, rounded(result, dtype)), count)
            return
        change = values.load(at, LANES, dtype, count).astype(work) * 0.25
        change -= is_change.select(0, quarter)
        change = (abs(quarter) < math.inf).select(change, 0)
        means.store(at, mean + (change - mean) * share, count)

    @kernel(
        *(writes(work), reads(dtype), (writes if is_result else reads)(dtype)),
        *(float64, boolean, int64, int64),
    )
    def step_tasks(
        mean: Array,
        base: Array,
        values: Array,
        share: float,
        is_change: bool,
        first: int,
        last: int,
    ) -> None:
        arrays, end = (mean, base, values), min(last * TASK, len(mean))
        for at in range(first * TASK, end - end % LANES, LANES):
            step(arrays, (share, is_change), at, LANES)
        step(arrays, (share, is_change), end - end % LANES, end % LANES)

    return step_tasks


def _run(is_result: bool, mean: Array, base: Array, values: Array, *rule: float) -> None:
    work, tasks = _stepper(base.dtype, mean.dtype, is_result), -(-len(mean) // TASK)
    nbytes = 2 * (mean.nbytes + base.nbytes)
    crew.run(work, tasks, nbytes, mean, storage(base), storage(values), *rule)


def add(mean: Array, base: Array, values: Array, share: float, is_change: bool) -> None:
    """Move `mean` that share of the way to `values - base`, or to 0 where `base` is not finite.

    With `is_change`, the `values` are that difference already.
    """
    _run(False, mean, base, values, share, is_change)


def write(mean: Array, base: Array, out: Array) -> None:
    """The nearest to `base + mean`. Where `mean` is 0, that is `base` bit for bit."""
    _run(True, mean, base, out, 0.0, False)
