"""Turning strides into kernel launches.

A reduction is a few passes. Each cuts the terms of every result into chunks and leaves one partial
result per chunk for the next. The cuts depend on the layout alone, so the order of additions is the
same at any thread count and on any processor.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from thinwire._kernels.cpu.arrays import reduce as kernels
from thinwire._kernels.cpu.arrays.reduce_access import ALL_BITS, Reader
from thinwire._kernels.cpu.arrays.reduce_rules import COMBINED_BY, Rule, rule_for
from thinwire._kernels.cpu.crew import MIN_BYTES_PER_THREAD
from thinwire._kernels.cpu.jit import Kernel
from thinwire._kernels.dtypes import INTEGERS, Array, DType

_MAX_STEP = 16  # elements between lanes, up to which shuffles beat scalar loads
_CHUNK_ROWS = 256  # in `down_columns`
_CHUNK_BLOCKS = 64  # of 8-byte elements in `along_rows`; more of shorter ones
_CHUNK_BYTES = 1 << 17  # there at most, so that the shortest job worth sharing has two
_PREFETCH_BYTES = 8192  # a 64 MiB sum took 1.10 ms with this, and 1.28 ms with 1024
_WIDENED_ROW = 256  # narrower rows are laid end to end until they have this many elements


class Axis(NamedTuple):
    """A loop over the input; `stride` is in bytes."""

    length: int
    stride: int


class Launch(NamedTuple):
    """One call of `crew.run`. A return value above `safe` makes the result doubtful."""

    kernel: Kernel
    tasks: int
    nbytes: int
    arguments: tuple[Any, ...]
    safe: int


class Pass(NamedTuple):
    """Launches that between them fill `size` elements of `dtype`."""

    launches: tuple[Launch, ...]
    size: int
    dtype: DType


class _Region(NamedTuple):
    """Part of the input, from byte `start`. A chunk of it leaves `copies` partial results."""

    start: int
    reduced: list[Axis]
    copies: int = 1


class _Chunks(NamedTuple):
    """Reduced axes, as the loops over chunks and the loops inside one.

    The last of `outer` and the first of `inner` are one axis, cut in two. With the axes inside it
    that has `depth` terms, so the last chunk along it may be short.
    """

    outer: list[Axis]
    inner: list[Axis]
    depth: int


def plan_passes(
    op: str, source: DType, result: DType, kept: list[Axis], reduced: list[Axis], start: int
) -> list[Pass]:
    """Plan a reduction whose first element is `start` bytes above its lowest address.

    Axes go from outermost to innermost, and the results come in the order of `kept`.
    """
    rule = rule_for(op, source, result)
    safe = _safe_magnitude(rule, _size(reduced))
    passes = []
    while True:
        step, kept, reduced = _plan_pass(rule, result, safe, _merged(kept), _merged(reduced), start)
        passes.append(step)
        if _size(reduced) == 1:
            return passes
        rule, safe, start = rule_for(COMBINED_BY[op], step.dtype, result), None, 0


def _safe_magnitude(rule: Rule, terms: int) -> int | None:
    """Up to what magnitude `terms` integers surely stay in int64; None if all of them do."""
    if rule.finished not in INTEGERS or COMBINED_BY[rule.op] not in ("sum", "prod"):
        return None
    safe = int(2 ** (62 / terms)) if rule.op == "prod" else (2**63 - 1) // terms
    return safe if safe < 256**rule.source.itemsize else None


def _plan_pass(
    rule: Rule, result: DType, safe: int | None, kept: list[Axis], reduced: list[Axis], start: int
) -> tuple[Pass, list[Axis], list[Axis]]:
    """One pass, and the kept and reduced axes of what it writes."""
    itemsize = rule.source.itemsize
    span = start + itemsize + sum((n - 1) * max(stride, 0) for n, stride in kept + reduced)
    group, reduced = _take_group(kept, reduced, itemsize)
    by_rows = bool(reduced) and (not kept or inwardness(reduced[-1]) > inwardness(kept[-1]))
    *outer_kept, across = kept or [Axis(1, itemsize)]
    regions = [_Region(start, reduced)] if by_rows else _widened(start, reduced, across)
    lane = reduced[-1] if by_rows else Axis(across.length * regions[0].copies, across.stride)
    reader = _reader(rule, lane, group, watch=safe is not None)
    if by_rows:
        block = min(lane.length, kernels.BLOCK * reader.lanes)
        budget = min(_CHUNK_BLOCKS * 8 * block, _CHUNK_BYTES) // itemsize
        budget = min(budget, rule.max_terms // group)
        tile = kernels.BATCH
    else:
        budget, tile = _CHUNK_ROWS, kernels.TILE_BYTES // rule.accumulator.itemsize
        is_one_task = not outer_kept and _size(reduced) <= budget
        if lane.length > tile or (is_one_task and span >= 2 * MIN_BYTES_PER_THREAD):
            tile = _balanced(lane.length, tile)

    chunked = [(region, _cut(region.reduced, budget)) for region in regions]
    partials = sum(_size(chunks.outer) * region.copies for region, chunks in chunked)
    dtype = result if partials == 1 else rule.finished
    kernel = (kernels.along_rows if by_rows else kernels.down_columns)(reader, dtype)

    # The pass writes an array of shape (outer_kept, partials, across).
    launches, target = [], 0
    for region, chunks in chunked:
        width, chunk = across.length * region.copies, _size(chunks.inner)
        loops = _loops(outer_kept, partials * across.length) + _loops(chunks.outer, width, chunk)
        loops.append([-(-width // tile), tile * across.stride, tile, tile, 0])
        # Tasks follow each other through memory.
        loops = sorted((loop for loop in loops if loop[0] > 1), key=lambda loop: abs(loop[1]))
        tasks = np.array([*loops, [1, region.start, target, 0, 0]], np.int64)
        rows = _offsets(chunks.inner[:-1] if by_rows else chunks.inner)
        run = chunk // len(rows)
        ahead = _prefetch_distance(rows, by_rows, Axis(width, across.stride))
        sizes = np.array(
            [span, lane.stride, ahead, across.stride, run, width, tile, chunks.depth, chunk]
        )
        terms = _size(outer_kept + region.reduced) * width
        nbytes = _effort(reader, terms, lane.length)
        count = math.prod(loop[0] for loop in loops)
        launches.append(Launch(kernel, count, nbytes, (tasks, rows, sizes), safe or ALL_BITS - 1))
        target += _size(chunks.outer) * width

    row_bytes = across.length * dtype.itemsize
    next_kept = [Axis(_size(outer_kept), partials * row_bytes), Axis(across.length, dtype.itemsize)]
    step = Pass(tuple(launches), _size(kept) * partials, dtype)
    return step, next_kept, [Axis(partials, row_bytes)]


def _take_group(kept: list[Axis], reduced: list[Axis], itemsize: int) -> tuple[int, list[Axis]]:
    """Take off an innermost reduced axis so short that each lane can hold all of it."""
    next_axis = max(kept[-1:] + reduced[-2:-1], key=inwardness, default=Axis(1, 0))
    room = _step(next_axis, itemsize)
    if reduced and reduced[-1].stride == itemsize and reduced[-1].length <= room:
        return reduced[-1].length, reduced[:-1]
    return 1, reduced


def _widened(start: int, reduced: list[Axis], across: Axis) -> list[_Region]:
    """See many narrow rows, end to end, as fewer that fill the lanes, and those left over."""
    copies = 1 << ((_WIDENED_ROW - 1) // across.length).bit_length()
    *outer, (rows, stride) = reduced or [Axis(1, 0)]
    if stride != across.length * across.stride or rows <= max(_CHUNK_ROWS, 4 * copies):
        return [_Region(start, reduced)]
    wide, rest = divmod(rows, copies)
    regions = [_Region(start, [*outer, Axis(wide, stride * copies)], copies)]
    if rest:
        regions.append(_Region(start + wide * copies * stride, [*outer, Axis(rest, stride)]))
    return regions


def _reader(rule: Rule, lane: Axis, group: int, watch: bool) -> Reader:
    step = _step(lane, rule.source.itemsize)
    lanes = max(16, 64 // rule.accumulator.itemsize) if step else 16
    if step == 1 and lane.length > lanes:
        lanes *= 2  # hides the latency of each addition
    return Reader(rule, lanes, step, group, watch)


def _prefetch_distance(rows: Array, by_rows: bool, across: Axis) -> int:
    """Bytes from what is being read to what is read a little later."""
    turn = 1 if by_rows else kernels.BAND
    if not by_rows and len(rows) > turn and across.length * across.stride > 2048:
        return 256  # two bands of such rows would not fit in the first-level cache
    jumps = len(rows) > turn and (across.length > 1 or not by_rows)
    return max(int(rows[turn]) if jumps else 0, _PREFETCH_BYTES)


def _effort(reader: Reader, terms: int, row: int) -> int:
    """The size of a job as `crew.run` counts it, in bytes read."""
    padded = terms * -(-row // reader.lanes) * reader.lanes // row
    read = reader.rule.source.itemsize * (reader.step or _MAX_STEP)
    return padded * max(read, reader.rule.accumulator.itemsize // 2)


def _cut(axes: list[Axis], budget: int) -> _Chunks:
    """Make chunks of at most `budget` terms: the innermost axes, and a piece of the next."""
    if _size(axes) <= budget:
        return _Chunks([], axes, _size(axes))
    cut = max(i for i in range(len(axes)) if _size(axes[i:]) > budget)
    (length, stride), whole = axes[cut], axes[cut + 1 :]
    piece = _balanced(length, budget // _size(whole))
    outer = [*axes[:cut], Axis(-(-length // piece), stride * piece)]
    return _Chunks(outer, [Axis(piece, stride), *whole], _size(axes[cut:]))


def _balanced(length: int, most: int) -> int:
    """The size of an even number of nearly equal pieces, so that threads end together."""
    pieces, grain = 2 * -(-length // (2 * most)), max(most // 32, 1)
    return min(grain * -(-length // (pieces * grain)), most)


def _loops(axes: list[Axis], target_step: int, chunk: int = 0) -> list[list[int]]:
    """Lines of a task table, for axes that are in C order in the output."""
    loops = []
    for length, stride in reversed(axes):
        loops.append([length, stride, target_step, 0, chunk])
        target_step, chunk = target_step * length, 0
    return loops


def _offsets(axes: list[Axis]) -> Array:
    offsets = np.zeros(1, np.int64)
    for length, stride in axes:
        offsets = np.add.outer(offsets, np.arange(length) * stride).ravel()
    return offsets


def _merged(axes: list[Axis]) -> list[Axis]:
    """The same walk through memory in as few loops as possible."""
    merged: list[Axis] = []
    for axis in axes:
        if merged and merged[-1].stride == axis.length * axis.stride:
            merged[-1] = Axis(merged[-1].length * axis.length, axis.stride)
        elif axis.length > 1:
            merged.append(axis)
    return merged


def inwardness(axis: Axis) -> tuple[float, int]:
    """Sorts axes from outermost to innermost. Repeating the same bytes is best done outermost."""
    return -abs(axis.stride) or -math.inf, axis.length


def _step(axis: Axis, itemsize: int) -> int:
    """The axis's stride in elements if that is small, otherwise 0."""
    step, unaligned = divmod(axis.stride, itemsize)
    return step if not unaligned and 0 < step <= _MAX_STEP else 0


def _size(axes: list[Axis]) -> int:
    return math.prod(axis.length for axis in axes)
