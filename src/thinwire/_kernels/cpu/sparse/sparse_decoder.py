"""The one loop that decodes sparse payloads: one, the mean of several, or a subtraction."""

import functools
import math

import numpy as np
from numba import int64

from thinwire._kernels.cpu import crew
from thinwire._kernels.cpu.dense.tile_decoder import total_weight
from thinwire._kernels.cpu.dense.tiles import LANES, kept_finite, prefetch_ahead, rounded
from thinwire._kernels.cpu.jit import Kernel, inline, kernel, reads, writes
from thinwire._kernels.cpu.shortcuts import looped
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.sparse import elias_fano, randomk
from thinwire._kernels.cpu.sparse.sparse_values import task_offsets, task_span, wrapped
from thinwire._kernels.cpu.trace import CACHE_LINE, Memory, stack_array, tail, traced
from thinwire._kernels.dtypes import FLOATS, Array, DType, storage, working
from thinwire._kernels.formats import SHARE, SparseFormat
from thinwire._kernels.layout import SEGMENT, SOURCE, TASK, Layout

_UNROLLED = 4
_BYTES_PER_SENT_BYTE = 48  # that could be cleared in the time that it takes


def _scaled(values: Vector, scale: Vector, dtype: DType) -> Vector:
    """Scaling neither makes a value infinite nor hides one that was."""
    return kept_finite(values, values * scale, dtype) if dtype in FLOATS else values * scale


def _is_finite(values: Vector) -> Vector:
    return (abs(values) < math.inf).all()


@traced
def _fill(out: Memory, length: Vector, offsets: Memory, values: Memory, count: Vector) -> None:
    """Zeros, and then the values. LLVM would call `memset` and scatter, which are both slower."""
    line, zero = CACHE_LINE // out.dtype.itemsize, length.full(0)
    zeros, head = length.full(0, out.dtype).repeat(line), out.before_a_line().minimum(length)
    whole = head + (length - head & -_UNROLLED * line)

    def clear(at: Vector, _: object) -> list[Vector]:
        prefetch_ahead(out, at, _UNROLLED * line)
        for i in range(_UNROLLED):
            out.store(at + i * line, zeros)
        return []

    def clear_one(at: Vector, _: object) -> list[Vector]:
        out.store(at, length.full(0, out.dtype))
        return []

    def put(number: int, at: Vector, _: object) -> list[Vector]:
        for i in range(number):
            out.store(offsets.load(at + i), values.load(at + i))
        return []

    looped(zero, head, 1, [], clear_one)
    looped(head, whole, _UNROLLED * line, [], clear)
    looped(whole, length, 1, [], clear_one)
    looped(zero, count & -_UNROLLED, _UNROLLED, [], functools.partial(put, _UNROLLED))
    looped(count & -_UNROLLED, count, 1, [], functools.partial(put, 1))


@inline
def _add_at(sums: Array, offsets: Array, addends: Array, count: int) -> bool:
    """Returns whether the sums that changed are finite."""
    finite = True
    for i in range(count):
        total = sums[offsets[i]] + addends[i]
        sums[offsets[i]] = total
        finite &= abs(total) < math.inf
    return finite


@functools.cache
def _decoder(dtype: DType, sent_as: SparseFormat, averages: bool, subtracts: bool) -> Kernel:
    work = working(dtype)
    target = work if subtracts else dtype
    draws, stored, scales = sent_as
    locate = randomk.locate if draws else elias_fano.locate
    adds = averages or subtracts
    task_values = stack_array(work if adds else dtype, TASK + LANES)
    task_sums = stack_array(work, TASK if averages else 1)

    @traced
    def prepare(
        sent: Memory, index: Vector, count: Vector, factor: Vector, ready: Memory
    ) -> Vector:
        """Convert values to what is stored or added at their positions."""
        at = index * stored.itemsize
        prefetch_ahead(sent, at, LANES * stored.itemsize)
        values = sent.load(at, LANES, stored, count).astype(dtype)
        wide = values.astype(work)
        if scales and not averages:
            scaled = rounded(_scaled(wide, factor, dtype), dtype)
            values = (factor == 1).select(values, scaled)  # 64-bit integers are not floats
        ready.store(0, wide * factor if averages else -values.astype(work) if subtracts else values)
        return _is_finite(wide)

    @traced
    def put_mean(
        out: Memory, at: Vector, count: Vector, sums: Memory, divisor: Vector, scale: Vector
    ) -> Vector:
        prefetch_ahead(out, at, LANES)
        total = sums.load(at, LANES)
        mean = kept_finite(total, total / divisor, work)
        values = rounded(_scaled(mean, scale, dtype) if scales else mean, dtype)
        if subtracts:
            values = out.load(at, LANES, count=count) - values.astype(work)
        out.store(at, values, count)
        return _is_finite(values.astype(work))

    @kernel(
        *(reads(np.uint8, 2), reads(SOURCE), reads(SEGMENT), reads(np.int64), reads(SHARE)),
        *(writes(np.int64, 3), writes(target), int64, int64),
    )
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
        offsets, ready, sums = task_offsets(), task_values(), task_sums()
        (weight, safe), finite = total_weight(sources), True
        for task in range(first, last):
            segment, share = segments[task_segments[task]], shares[task_segments[task]]
            begin, end = task_span(segment, task)
            output, kept = out[segment.start + begin : segment.start + end], share.kept
            scale, number, shrink = segment.count / kept, 0, 1.0
            while number < len(sources):
                own, source = payloads[number][segment.offset :], sources[number]
                sent, cursor = tail(own, share.position_bytes), cursors[task, number]
                for i in range(2):
                    cursor[i] = cursors[task - 1, number, i] if task > first and begin > 0 else 0
                index, count = locate(own, segment, share, source.seed, begin, end, cursor, offsets)
                done, fits, factor = 0, True, source.weight * shrink if averages else scale
                while done < count:
                    at = wrapped(index + done, kept)
                    step = min(LANES, count - done, kept - at)
                    fits &= prepare(sent, at, step, factor, tail(ready, done))
                    done += step
                if averages:
                    if number == 0:
                        sums[: -(-len(output) // LANES) * LANES] = 0
                    fits = _add_at(sums, offsets, ready, count)
                    if not fits and shrink != safe:
                        number, shrink = 0, safe  # the sum overflowed, but the mean may fit
                        continue
                elif subtracts:
                    fits = _add_at(output, offsets, ready, count)
                else:
                    _fill(output, len(output), offsets, ready, count)
                finite, number = finite and fits, number + 1
            if averages:
                for i in range(0, len(output), LANES):
                    finite &= put_mean(output, i, len(output) - i, sums, weight * shrink, scale)
        return not finite

    return decode_tasks


def decode(
    sent_as: SparseFormat,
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
    return not crew.run(
        _decoder(layout.dtype, sent_as, len(sources) > 1, subtract),
        tasks,
        layout.count * out.itemsize + _BYTES_PER_SENT_BYTE * layout.nbytes * len(sources),
        *(payloads, sources, layout.segments, layout.task_segments, shares, cursors, storage(out)),
    )
