"""The one loop that decodes sparse payloads: one, the mean of several, or a subtraction."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numba import int64

from thinwire._kernels.cpu import pool
from thinwire._kernels.cpu.jit import Kernel, kernel, reads, writes
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.sparse_values import SHARE, task_offsets, task_span, wrapped
from thinwire._kernels.cpu.tiles import LANES, rounded, saturated
from thinwire._kernels.cpu.trace import Memory, stack_array, traced
from thinwire._kernels.dtypes import FLOATS, Array, DType, storage, working
from thinwire._kernels.layout import SEGMENT, SOURCE, TASK, Layout


class SparseCode(NamedTuple):
    """How one codec, with its settings and for one dtype, is decoded."""

    locate: Kernel  # as in elias_fano.py
    stored: DType
    scales: bool  # values are multiplied by count / kept


def _scaled(values: Vector, scale: Vector, dtype: DType) -> Vector:
    """Scaling neither makes a value infinite nor hides one that was."""
    if dtype not in FLOATS:
        return values * scale
    return (abs(values) < math.inf).select(saturated([values * scale], dtype)[0], values)


def _signature(target: DType) -> tuple[object, ...]:
    tables = (reads(SOURCE), reads(SEGMENT), reads(np.int64), reads(SHARE), writes(np.int64, 3))
    return (reads(np.uint8, 2), *tables, writes(target), int64, int64)


@functools.cache
def _decoder(dtype: DType, code: SparseCode, averages: bool, subtracts: bool) -> Kernel:
    work = working(dtype)
    target = work if subtracts else dtype
    locate, stored, scales = code
    task_sums = stack_array(work, TASK if averages else 1)

    def put(out: Memory, at: Vector, values: Vector, count: Vector | None = None) -> Vector:
        if subtracts:
            values = out.load(at, values.lanes, count=count) - values.astype(work)
        out.store(at, values, count)
        return (abs(values.astype(work)) < math.inf).fold(Vector.__and__)

    @traced
    def put_value(out: Memory, at: Vector, sent: Memory, index: Vector, scale: Vector) -> Vector:
        value = sent.load(index * stored.itemsize, 1, stored).astype(dtype)
        if scales:
            scaled = rounded(_scaled(value.astype(work), scale.astype(work), dtype), dtype)
            value = (scale == 1).select(value, scaled)  # 64-bit integers are not floats
        return put(out, at, value)

    @traced
    def add(sums: Memory, at: Vector, sent: Memory, index: Vector, weight: Vector) -> Vector:
        total = sums.load(at) + sent.load(index * stored.itemsize, 1, stored).astype(work) * weight
        sums.store(at, total)
        return abs(total) < math.inf

    @traced
    def put_mean(
        out: Memory, at: Vector, count: Vector, sums: Memory, divisor: Vector, scale: Vector
    ) -> Vector:
        mean = sums.load(at, LANES) / divisor
        return put(out, at, rounded(_scaled(mean, scale, dtype) if scales else mean, dtype), count)

    @kernel(*_signature(target))
    def decode_tasks(
        payloads: Array,
        sources: Array,
        segments: Array,
        task_segments: Array,
        shares: Array,
        cursors: Array,
        out: Array,
        first: int,
        last: int,
    ) -> bool:
        offsets, sums = task_offsets(), task_sums()
        weight, safe, finite = 0.0, 1.0, True
        for source in sources:
            weight += source.weight
        while weight * safe > 1:
            safe /= 2
        for task in range(first, last):
            segment, share = segments[task_segments[task]], shares[task_segments[task]]
            begin, end = task_span(segment, task)
            output, kept = out[segment.start + begin : segment.start + end], share.kept
            scale, number, shrink, fits = segment.count / kept, 0, 1.0, True
            if not (averages or subtracts):
                output[:] = 0
            while number < len(sources):
                own, source = payloads[number][segment.offset :], sources[number]
                sent, cursor = own[share.position_bytes :], cursors[task, number]
                resumes = task > first and begin > 0
                for i in range(2):
                    cursor[i] = cursors[task - 1, number, i] if resumes else 0
                index, count = locate(own, segment, share, source.seed, begin, end, cursor, offsets)
                if averages:
                    if number == 0:
                        sums[: -(-len(output) // LANES) * LANES] = 0
                    part = source.weight * shrink
                    for i in range(count):
                        fits &= add(sums, offsets[i], sent, wrapped(index + i, kept), part)
                else:
                    for i in range(count):
                        at = wrapped(index + i, kept)
                        finite &= put_value(output, offsets[i], sent, at, scale)
                number += 1
                if not fits and shrink != safe:
                    number, shrink = 0, safe  # the sum overflowed, but the mean may fit
            if averages:
                for i in range(0, len(output), LANES):
                    finite &= put_mean(output, i, len(output) - i, sums, weight * shrink, scale)
        return finite

    return decode_tasks


def decode(
    code: SparseCode,
    payloads: Array,
    sources: Array,
    layout: Layout,
    shares: Array,
    out: Array,
    subtract: bool,
) -> bool:
    """Write or subtract the weighted mean of `payloads`; return whether the result is finite."""
    tasks = len(layout.task_segments)
    cursors = np.empty((tasks, len(sources), 2), np.int64)
    finite = pool.run(
        _decoder(layout.dtype, code, len(sources) > 1, subtract),
        tasks,
        layout.count * out.itemsize,
        *(payloads, sources, layout.segments, layout.task_segments, shares, cursors, storage(out)),
    )
    return all(finite)
