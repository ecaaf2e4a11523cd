"""Kernels that gather rows, and that merge the entries of each run of equal sorted keys."""

import functools
import operator

import numba
import numpy as np

from thinwire._kernels.cpu.jit import Kernel, inline, kernel, reads, writes
from thinwire._kernels.cpu.scalars import choose, prefetch
from thinwire._kernels.cpu.trace import CACHE_LINE, stack_array, traced
from thinwire._kernels.dtypes import FLOAT64, FLOATS, Array, DType

CHUNK = 4096  # keys per task
ROWS_AHEAD = 24  # enough prefetches in flight to hide a read from main memory

_PREFETCHED_LINES = 8  # the processor follows a longer row by itself
_COLUMNS_AT_ONCE = 1024

_int, _u = numba.int64, np.uint64


@inline
def prefetch_row(rows: Array, row: int, column: int) -> None:
    """Ask for the cache line that holds an element."""
    prefetch(rows, np.int64(row) * rows.strides[0] + column * rows.strides[1])


@inline
def _prefetch_coming_row(rows: Array, positions: Array, index: int, line_width: int) -> None:
    row = positions[_u(min(index + ROWS_AHEAD, len(positions) - 1))]
    width = min(rows.shape[1], _PREFETCHED_LINES * line_width)
    column = 0
    while column < width - 1:
        prefetch_row(rows, row, column)
        column += line_width
    prefetch_row(rows, row, width - 1)


def _line_width(dtype: DType, layout: str) -> int:
    """How many columns are sure to share a cache line."""
    return CACHE_LINE // dtype.itemsize if layout == "C" else 1


@functools.cache
def gatherer(dtype: DType, layout: str, position: DType) -> Kernel:
    """A kernel that copies the rows at given positions."""
    line_width = _line_width(dtype, layout)

    @kernel(reads(dtype, 2, layout), reads(position), writes(dtype, 2), _int, _int)
    def gather(rows: Array, positions: Array, out: Array, first: int, last: int) -> None:
        for index in range(first, last):
            _prefetch_coming_row(rows, positions, index, line_width)
            row = positions[_u(index)]
            for column in range(rows.shape[1]):
                out[_u(index), column] = rows[row, column]

    return gather


@inline
def _next_run(keys: Array, chunk: int) -> int:
    """Where the first run starts that does not start before this chunk."""
    index = min(chunk * CHUNK, len(keys))
    while 0 < index < len(keys) and keys[index] == keys[index - 1]:
        index += 1
    return index


@functools.cache
def run_counter(key: DType) -> Kernel:
    """A kernel that counts the runs that start in each chunk, into the slot after the chunk's."""

    @kernel(reads(key), writes(np.int64), _int, _int)
    def count_runs(keys: Array, counts: Array, first: int, last: int) -> None:
        for chunk in range(first, last):
            part = keys[max(chunk * CHUNK - 1, 0) : (chunk + 1) * CHUNK]
            count = int(chunk == 0)
            for index in range(len(part) - 1):
                count += part[index] != part[index + 1]
            counts[chunk + 1] = count

    return count_runs


@functools.cache
def run_picker(key: DType, item: DType) -> Kernel:
    """A kernel that keeps one item from each run."""

    @kernel(reads(key), reads(item), reads(np.int64), writes(item), _int, _int)
    def pick(
        keys: Array, items: Array, runs_before: Array, out: Array, first: int, last: int
    ) -> None:
        start, stop = _next_run(keys, first), _next_run(keys, last)
        at, previous = runs_before[first], keys[min(start, len(keys) - 1)]
        for index in range(_u(start), _u(stop)):
            at += keys[index] != previous
            out[_u(at)], previous = items[index], keys[index]

    return pick


def _arithmetic(dtype: DType) -> tuple[DType, Kernel, Kernel, Kernel]:
    """The type that sums are kept in, and functions that widen to it, add, and narrow again."""
    wide = FLOAT64 if dtype in FLOATS else dtype
    combine = operator.or_ if dtype.kind == "b" else operator.add
    widen = traced(lambda value: value.view(dtype).astype(wide))
    add = traced(lambda total, addend: combine(total, addend))
    return wide, widen, add, traced(lambda total: total.astype(dtype))


@functools.cache
def scalar_summer(key: DType, dtype: DType) -> Kernel:
    """A kernel that sums each run's values, which are in the order of the keys."""
    _, widen, add, narrow = _arithmetic(dtype)

    @kernel(reads(key), reads(dtype), reads(np.int64), writes(dtype), _int, _int)
    def sum_scalars(
        keys: Array, values: Array, runs_before: Array, out: Array, first: int, last: int
    ) -> None:
        start, stop = _next_run(keys, first), _next_run(keys, last)
        if start == stop:
            return
        at, total = runs_before[first], widen(values[start])
        out[at] = narrow(total)
        # Storing every partial sum is cheaper than a branch that depends on the data.
        for index in range(start + 1, stop):
            is_new, value = keys[_u(index)] != keys[_u(index - 1)], widen(values[_u(index)])
            at += is_new
            total = choose(is_new, value, add(total, value))
            out[_u(at)] = narrow(total)

    return sum_scalars


@functools.cache
def row_summer(key: DType, dtype: DType, layout: str, position: DType) -> Kernel:
    """A kernel that sums the rows at each run's positions."""
    wide, widen, add, narrow = _arithmetic(dtype)
    scratch, line_width = stack_array(wide, _COLUMNS_AT_ONCE), _line_width(dtype, layout)
    inputs = (reads(key), reads(dtype, 2, layout), reads(position), reads(np.int64))

    @kernel(*inputs, writes(dtype, 2), _int, _int)
    def sum_rows(
        keys: Array,
        rows: Array,
        positions: Array,
        runs_before: Array,
        out: Array,
        first: int,
        last: int,
    ) -> None:
        start, stop = _next_run(keys, first), _next_run(keys, last)
        totals = scratch()
        for left in range(0, rows.shape[1], _COLUMNS_AT_ONCE):
            width = min(rows.shape[1] - left, _COLUMNS_AT_ONCE)
            at, is_new = runs_before[first], True
            for index in range(start, stop):
                _prefetch_coming_row(rows[:, left:], positions, index, line_width)
                row = positions[_u(index)]
                if is_new:
                    for column in range(width):
                        totals[column] = widen(rows[row, _u(left + column)])
                else:
                    for column in range(width):
                        totals[column] = add(totals[column], widen(rows[row, _u(left + column)]))
                is_new = index + 1 == stop or keys[_u(index + 1)] != keys[_u(index)]
                if is_new:
                    for column in range(width):
                        out[at, _u(left + column)] = narrow(totals[column])
                    at += 1

    return sum_rows
