"""Finding where top-k cuts each segment, by bisecting on the count of keys above a threshold.

A long segment is read just once for that (Floyd and Rivest, 1975). A sample gives two bounds that
should enclose the cut. One pass counts keys at the bounds and saves the thin band between them.
Counts then come from those records, and from the values themselves wherever the records fall
short, so a sample that misleads costs time but never changes the result.
"""

import functools
import math
from typing import Any

import numpy as np
from numba import float64, int64

from thinwire._kernels.cpu import crew
from thinwire._kernels.cpu.bits import append_ones, count_ones
from thinwire._kernels.cpu.division import multiply_high
from thinwire._kernels.cpu.jit import Kernel, inline, kernel, reads, writes
from thinwire._kernels.cpu.mixing import GOLDEN_GAMMA, mix64
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.sparse.magnitudes import WORD, above, keys_of
from thinwire._kernels.cpu.sparse.sparse_values import task_offsets, task_span
from thinwire._kernels.cpu.trace import stack_array, traced
from thinwire._kernels.dtypes import Array, DType, storage
from thinwire._kernels.formats import SHARE
from thinwire._kernels.layout import SEGMENT, TASK, Layout

# What one task sends: its keys above `threshold` and the first `ties` that equal it. They are
# `count` of its segment's kept values, from index `first` on.
CUT = np.dtype([(name, np.int64) for name in ("threshold", "ties", "first", "count")])

MARGIN = 4.0  # standard deviations of the cut's rank in the sample, to either bound
_LONG = 4096  # shorter segments are bisected as they are
_MAX_SAMPLE = 16384
_VALUES_PER_SLOT = 9  # of room for the band; odd, so that tasks' bands do not share cache sets
# Each bound and the key just below it: a bound may be tied with most of the values.
_FENCES = 4
_NO_RECORDS = np.empty((0, _FENCES), np.int64)


@inline
def _middle(low: int, high: int) -> int:
    return (low & high) + ((low ^ high) >> 1)


@inline
def _narrowed(low: int, high: int, probe: int, excess: int) -> tuple[int, int]:
    """Close in on a threshold with just the wanted count above it, or else the least with fewer."""
    return (low if excess < 0 else probe + (excess > 0)), (high if excess > 0 else probe)


@inline
def _slots(segment: Any, begin: int, end: int) -> slice:
    origin = segment.state
    return slice((origin + begin) // _VALUES_PER_SLOT, (origin + end) // _VALUES_PER_SLOT)


@traced
def _jitter(index: Vector, stride: Vector) -> Vector:
    return multiply_high(mix64(index.astype(np.uint64) * GOLDEN_GAMMA), stride).astype(np.int64)


@functools.cache
def _selector(dtype: DType) -> Kernel:
    lowest, highest, _, count_above = keys_of(dtype)

    @inline
    def select(values: Array, wanted: int) -> int:
        low, high, probe = lowest, highest, lowest  # most values may be zero
        while low < high:
            low, high = _narrowed(low, high, probe, count_above(values, probe) - wanted)
            probe = _middle(low, high)
        return low

    return select


@functools.cache
def _sampler(dtype: DType) -> Kernel:
    select, new_sample = _selector(dtype), stack_array(dtype, _MAX_SAMPLE)
    lowest, highest, _, _ = keys_of(dtype)

    @kernel(reads(dtype), reads(SEGMENT), reads(SHARE), float64, writes(np.int64, 2), int64, int64)
    def place_fences(
        values: Array,
        segments: Array,
        shares: Array,
        margin: float,
        fences: Array,
        first: int,
        last: int,
    ) -> None:
        room = new_sample()
        for number in range(first, last):
            segment, fence = segments[number], fences[number]
            if segment.count < _LONG:
                continue
            sample = room[: min(int(segment.count ** (2 / 3) / 4), _MAX_SAMPLE)]
            stride = segment.count / len(sample)
            for i in range(len(sample)):
                sample[i] = values[segment.start + int(i * stride) + _jitter(i, int(stride))]
            fraction = shares[number].kept / segment.count
            rank = fraction * len(sample)
            spread = margin * (math.sqrt(rank * (1 - fraction)) + 1)
            for side in range(2):
                wanted = rank - spread if side else rank + spread
                bound = select(sample, int(wanted)) if wanted >= 0 else highest
                floor = fence[1] if side else lowest
                fence[2 * side], fence[2 * side + 1] = bound - (bound > floor), bound

    return place_fences


@functools.cache
def _surveyor(dtype: DType) -> Kernel:
    load = keys_of(dtype).load

    @kernel(
        *(reads(dtype), reads(SEGMENT), reads(np.int64), reads(np.int64, 2)),
        *(writes(np.int64, 2), writes(dtype), int64, int64),
    )
    def survey(
        values: Array,
        segments: Array,
        task_segments: Array,
        fences: Array,
        tallies: Array,
        band: Array,
        first: int,
        last: int,
    ) -> None:
        offsets = task_offsets()
        for task in range(first, last):
            segment, fence = segments[task_segments[task]], fences[task_segments[task]]
            if segment.count < _LONG:
                continue
            begin, end = task_span(segment, task)
            own = values[segment.start + begin : segment.start + end]
            under_low, low, under_high, high = fence[0], fence[1], fence[2], fence[3]
            from_low = inside = from_high = past_high = 0
            for at in range(0, len(own), WORD):
                keys = load(own, at)
                beyond = above(keys, under_high)
                inside = append_ones(above(keys, low) & ~beyond, at, offsets, inside)
                from_low += count_ones(above(keys, under_low))
                from_high += count_ones(beyond)
                past_high += count_ones(above(keys, high))
            tally = tallies[task]
            tally[0], tally[1] = from_low, from_high + inside
            tally[2], tally[3] = from_high, past_high
            room = band[_slots(segment, begin, end)]
            if inside <= len(room):
                for i in range(inside):
                    room[i] = own[offsets[i]]

    return survey


@functools.cache
def _cutter(dtype: DType) -> Kernel:
    select = _selector(dtype)
    lowest, highest, _, count_above = keys_of(dtype)

    @inline
    def task_above(records: Any, segment: Any, task: int, threshold: int) -> int:
        values, fence, tallies, band = records
        tally = tallies[task]
        for i in range(_FENCES):
            if threshold == fence[i]:
                return tally[i]
        begin, end = task_span(segment, task)
        rest, known = values[segment.start + begin : segment.start + end], 0
        room, inside = band[_slots(segment, begin, end)], tally[1] - tally[2]
        if fence[1] < threshold < fence[2] and inside <= len(room):
            rest, known = room[:inside], tally[2]
        return known + count_above(rest, threshold)

    @inline
    def cut_long(records: Any, segment: Any, kept: int, cuts: Array) -> None:
        fence = records[1]
        tasks = range(segment.first_task, segment.first_task + -(-segment.count // TASK))
        low, high, step, excess = lowest, highest, 0, 0
        while True:
            # Fences come first, as their counts are free. The last round leaves the cut's counts.
            probe = min(max(fence[step], low), high) if step < _FENCES else _middle(low, high)
            excess = -kept
            for task in tasks:
                cuts[task].count = task_above(records, segment, task, probe)
                excess += cuts[task].count
            if low == high or excess == 0:
                break
            (low, high), step = _narrowed(low, high, probe, excess), step + 1
        index, ties = 0, -excess
        for task in tasks:
            cut = cuts[task]
            begin, end = task_span(segment, task)
            reaching = end - begin
            if ties > 0 and probe > lowest:
                reaching = task_above(records, segment, task, probe - 1)
            cut.threshold, cut.ties, cut.first = probe, min(ties, reaching - cut.count), index
            cut.count += cut.ties
            index, ties = index + cut.count, ties - cut.ties

    @kernel(
        *(reads(dtype), reads(SEGMENT), reads(SHARE), reads(np.int64, 2), reads(np.int64, 2)),
        *(reads(dtype), writes(CUT), writes(np.uint8), int64, int64),
    )
    def cut_segments(
        values: Array,
        segments: Array,
        shares: Array,
        fences: Array,
        tallies: Array,
        band: Array,
        cuts: Array,
        payload: Array,
        first: int,
        last: int,
    ) -> None:
        for number in range(first, last):
            segment, kept = segments[number], shares[number].kept
            payload[segment.offset : segment.offset + shares[number].position_bytes] = 0
            if segment.count >= _LONG:
                cut_long((values, fences[number], tallies, band), segment, kept, cuts)
                continue
            own, cut = (
                values[segment.start : segment.start + segment.count],
                cuts[segment.first_task],
            )
            cut.threshold, cut.first, cut.count = select(own, kept), 0, kept
            cut.ties = kept - count_above(own, cut.threshold)

    return cut_segments


def find_cuts(values: Array, layout: Layout, shares: Array, payload: Array) -> Array:
    """Each task's `CUT`. Also clears the positions in `payload`, for tasks to add theirs to."""
    dtype, values, segments = values.dtype, storage(values), layout.segments
    tasks, nbytes = len(layout.task_segments), layout.count * values.itemsize
    fences, tallies, band = _NO_RECORDS, _NO_RECORDS, values
    if layout.count >= _LONG:
        fences = np.empty((len(segments), _FENCES), np.int64)
        tallies = np.empty((tasks, _FENCES), np.int64)
        band = np.empty(layout.count // _VALUES_PER_SLOT, values.dtype)
        crew.run(_sampler(dtype), len(segments), nbytes, values, segments, shares, MARGIN, fences)
        tables = (segments, layout.task_segments)
        crew.run(_surveyor(dtype), tasks, nbytes, values, *tables, fences, tallies, band)
    cuts = np.empty(tasks, CUT)
    records = (fences, tallies, band)
    crew.run(
        _cutter(dtype), len(segments), nbytes, values, segments, shares, *records, cuts, payload
    )
    return cuts
