"""Two reduction loops, which between them serve every operation and layout.

A task reduces up to `chunk` terms for each of up to `tile` neighbouring results. `down_columns` has
a result in each lane; `along_rows` spreads one result's terms over the lanes. Both add short groups
of terms first and then the groups, which keeps a float64 sum accurate.

Both take the same arguments, with positions in the input counted in bytes:

- `corner` starts at the input's lowest address, from which it spans `span` bytes.
- `tasks` is as for `locate`; its two counts run across the `width` results and through the `depth`
  terms.
- `rows` lists where a task's rows start. A row holds `run` terms of each result.
- `sizes` holds the numbers named here. `stride` leads to the next lane, `result_stride` to the next
  result, and `ahead`, which must be positive, to what will be read soon.

They return the bitwise OR of the magnitudes that the reader watched, or all bits set if a result
was out of range.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np

from thinwire._kernels.cpu import jit
from thinwire._kernels.cpu.arrays.reduce_access import DOUBT_LANES, Reader
from thinwire._kernels.cpu.arrays.reduce_rules import flushed
from thinwire._kernels.cpu.arrays.strided import bytes_from, locate
from thinwire._kernels.cpu.jit import Kernel
from thinwire._kernels.cpu.shortcuts import looped
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, stack_array, traced
from thinwire._kernels.dtypes import FLOAT32, HALVES, Array, DType

BAND = 8  # rows that `down_columns` reads side by side
TILE_BYTES = 1 << 14  # of accumulators in `down_columns`; they stay in the first-level cache
BLOCK = 16  # vectors that `along_rows` adds one after another
BATCH = 16  # results that `along_rows` folds together
_BATCH_LANES = 8

_new_doubts = stack_array(np.uint64, DOUBT_LANES)


@traced
def _clear(doubts: Memory) -> None:
    doubts.store(0, doubts.load(0, DOUBT_LANES).full(0))


@traced
def _gathered(doubts: Memory) -> Vector:
    return doubts.load(0, DOUBT_LANES).fold(operator.or_)


def _compiled(reader: Reader, result: DType) -> Callable[[Kernel], Kernel]:
    arrays = (jit.reads(reader.rule.source), jit.writes(result))
    tables = (jit.reads(np.int64, 2), jit.reads(np.int64), jit.reads(np.int64))
    return jit.kernel(*arrays, *tables, numba.int64, numba.int64)


def _has_short_factors(reader: Reader) -> bool:
    """A product of under `BAND` such floats loses no digits, even where it is subnormal."""
    rule = reader.rule
    return rule.op == "prod" and rule.source in (*HALVES, FLOAT32) and reader.group == 1


def _total_of(
    reader: Reader,
    turns: tuple[Vector, Vector, int],
    place: Callable[[Vector], Vector],
    data: Memory,
    steps: Any,
    *rest: Any,
) -> Vector:
    """Of what `reader` finds at the `place` of each number in the range of `turns`."""
    rule, has_short_factors, one = reader.rule, _has_short_factors(reader), steps[1].minimum(1)

    def advance(turn: Vector, totals: Sequence[Vector]) -> list[Vector]:
        [total], terms = totals, reader.read(data, place(turn), steps, *rest)
        if has_short_factors:
            return [total * terms]
        if not rule.sums_converted_floats:
            return [rule.combine(total, terms)]
        # AMD's adders also do the converting, while its multipliers would idle. Times 1 the sum has
        # the same bits, fused or not; LLVM must not see that it is 1.
        return [terms.apply("fmuladd", one, total)]

    [total] = looped(*turns, [rule.identity(one.repeat(reader.lanes))], advance)
    return flushed(total) if has_short_factors else total


@functools.cache
def down_columns(reader: Reader, result: DType) -> Kernel:
    """The kernel for lanes that lie along a kept axis."""
    rule, lanes, overhang = reader.rule, reader.lanes, reader.overhang
    new_totals = stack_array(rule.accumulator, TILE_BYTES // rule.accumulator.itemsize)
    is_forwards = reader.step > 0

    @traced
    def band_total(
        data: Memory, at: Vector, rows: Memory, band: Any, steps: Any, *rest: Any
    ) -> Vector:
        turns = band[0], band[1], 1
        return _total_of(reader, turns, lambda row: at + rows.load(row), data, steps, *rest)

    @traced
    def single(*where: Any) -> Vector:
        terms = reader.read(*where)
        return rule.combine(rule.identity(terms), terms)

    @traced
    def resume(total: Vector, totals: Memory, at: Vector) -> Vector:
        return rule.combine(totals.load(at, lanes), total)

    @traced
    def suspend(total: Vector, totals: Memory, at: Vector) -> None:
        totals.store(at, total)

    @traced
    def emit(total: Vector, out: Memory, at: Vector, doubts: Memory, count: Any = None) -> None:
        reader.write(total, result, out, at, doubts, count)

    @_compiled(reader, result)
    def columns(
        corner: Array, out: Array, tasks: Array, rows: Array, sizes: Array, first: int, last: int
    ) -> Any:
        span, stride, ahead, _, _, width, tile, depth, chunk = sizes
        steps = stride, ahead
        data, totals, doubts = bytes_from(corner, span), new_totals(), _new_doubts()
        _clear(doubts)
        for task in range(first, last):
            source, target, across, through = locate(tasks, task)
            count, terms = min(tile, width - across), min(chunk, depth - through)
            plain = (count - overhang) & -lanes if terms == 1 else 0
            for column in range(0, plain, lanes):  # the loops below would take longer than the work
                total = single(data, source + rows[0] + column * stride, steps, doubts)
                emit(total, out, target + column, doubts)
            for band in range(0, terms, BAND):
                band_end = min(band + BAND, terms)
                for column in range(plain, count, lanes):
                    at, left = source + column * stride, count - column
                    # Spare lanes are never stored, so they may hold any of the input's bytes.
                    is_inside = is_forwards and at + rows[-1] + lanes * stride <= span
                    if left >= lanes + overhang or is_inside:
                        total = band_total(data, at, rows, (band, band_end), steps, doubts)
                    else:
                        total = band_total(data, at, rows, (band, band_end), steps, doubts, left)
                    if band:
                        total = resume(total, totals, column)
                    if band_end < terms:
                        suspend(total, totals, column)
                    elif left >= lanes:
                        emit(total, out, target + column, doubts)
                    else:
                        emit(total, out, target + column, doubts, left)
        return _gathered(doubts)

    return columns


@functools.cache
def along_rows(reader: Reader, result: DType) -> Kernel:
    """The kernel for lanes that lie along a reduced axis."""
    rule, lanes, overhang = reader.rule, reader.lanes, reader.overhang
    new_totals = stack_array(rule.accumulator, BATCH * _BATCH_LANES)
    most = lanes * (BAND if _has_short_factors(reader) else BLOCK)

    @traced
    def read(*where: Any) -> Vector:
        return reader.read(*where)

    @traced
    def block(data: Memory, at: Vector, count: Vector, steps: Any, doubts: Memory) -> Vector:
        turns = at.full(0), count, lanes
        return _total_of(reader, turns, lambda i: at + i * steps[0], data, steps, doubts)

    @traced
    def take(total: Vector, *where: Any) -> Vector:
        return rule.combine(total, reader.read(*where))

    @traced
    def reset(totals: Memory) -> None:
        totals.store(0, rule.identity(totals.load(0, BATCH * _BATCH_LANES)))

    @traced
    def deposit(total: Vector, totals: Memory, index: Vector) -> None:
        at, total = index * _BATCH_LANES, total.fold(rule.combine, _BATCH_LANES)
        totals.store(at, rule.combine(totals.load(at, _BATCH_LANES), total))

    @traced
    def emit(totals: Memory, out: Memory, at: Vector, doubts: Memory, count: Vector) -> None:
        # Folding neighbours in a whole batch takes far fewer shuffles than one result at a time.
        batch = totals.load(0, BATCH * _BATCH_LANES)
        while batch.lanes > BATCH:
            even, odd = (batch.shuffle(range(start, batch.lanes, 2)) for start in (0, 1))
            batch = rule.combine(even, odd)
        reader.write(batch, result, out, at, doubts, count)

    @_compiled(reader, result)
    def row_by_row(
        corner: Array, out: Array, tasks: Array, rows: Array, sizes: Array, first: int, last: int
    ) -> Any:
        span, stride, ahead, result_stride, run, width, tile, depth, chunk = sizes
        steps = stride, ahead
        data, totals, doubts = bytes_from(corner, span), new_totals(), _new_doubts()
        _clear(doubts)
        for task in range(first, last):
            source, target, across, through = locate(tasks, task)
            count, terms = min(tile, width - across), min(chunk, depth - through)
            reset(totals)
            row = 0
            while terms > 0:
                length = min(run, terms)
                whole = (length - overhang) & -lanes  # the rest is read through a mask
                for index in range(count if whole else 0):
                    at, left = source + rows[row] + index * result_stride, whole
                    while left > most:
                        deposit(block(data, at, most, steps, doubts), totals, index)
                        at, left = at + most * stride, left - most
                    total, at = block(data, at, left, steps, doubts), at + left * stride
                    if whole < length:
                        total = take(total, data, at, steps, doubts, length - whole)
                    deposit(total, totals, index)
                for index in range(0 if whole else count):
                    at = source + rows[row] + index * result_stride
                    deposit(read(data, at, steps, doubts, length), totals, index)
                row, terms = row + 1, terms - length
            emit(totals, out, target, doubts, count)
        return _gathered(doubts)

    return row_by_row
