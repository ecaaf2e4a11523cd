"""Kernels that move or sum rows of values in the order of sorted keys (see `sort_keys.py`).

The reads are scattered, so each kernel asks for its rows well before it needs them.
"""

import functools
import operator

import numba
import numpy as np

from thinwire._kernels.cpu.jit import Kernel, inline, kernel, reads, writes
from thinwire._kernels.cpu.sort_keys import CHUNK, KEYS_AHEAD, position, prefetch_row
from thinwire._kernels.cpu.trace import stack_array, traced
from thinwire._kernels.dtypes import FLOAT64, FLOATS, Array, DType

_CACHE_LINE = 64
_ROWS_AHEAD = 16
_PREFETCHED_BYTES = 512  # the processor follows a longer row by itself
_COLUMNS_AT_ONCE = 1024

_int, _u = numba.int64, np.uint64


@inline
def _prefetch_wide_row(values: Array, keys: Array, index: int, position_bits: int) -> None:
    width = min(values.shape[1], _PREFETCHED_BYTES // values.itemsize)
    for column in range(0, width, _CACHE_LINE // values.itemsize):
        prefetch_row(values, keys, index + _ROWS_AHEAD, position_bits, column)
    prefetch_row(values, keys, index + _ROWS_AHEAD, position_bits, width - 1)


@functools.cache
def gatherer(dtype: DType, layout: str, wide: bool) -> Kernel:
    """A kernel that copies each key's row of values."""

    @kernel(reads(dtype, 2, layout), reads(np.int64), _int, writes(dtype, 2), _int, _int)
    def gather(
        values: Array, keys: Array, position_bits: int, out: Array, first: int, last: int
    ) -> None:
        for index in range(first, last):
            if wide:
                _prefetch_wide_row(values, keys, index, position_bits)
            else:
                prefetch_row(values, keys, index + KEYS_AHEAD, position_bits, 0)
            row = position(keys, index, position_bits)
            for column in range(values.shape[1] if wide else 1):
                out[_u(index), column] = values[row, column]

    return gather


@functools.cache
def summer(dtype: DType, layout: str, wide: bool) -> Kernel:
    """A kernel that sums, in input order, each group of repeats that starts in some chunks."""
    total_dtype = FLOAT64 if dtype in FLOATS else dtype
    combine = operator.or_ if dtype.kind == "b" else operator.add
    widen = traced(lambda value: value.view(dtype).astype(total_dtype))
    narrow = traced(lambda total: total.astype(dtype))
    add = traced(lambda total, addend: combine(total, addend))
    scratch = stack_array(total_dtype, _COLUMNS_AT_ONCE)

    @inline
    def sum_scalars(
        values: Array, keys: Array, position_bits: int, out: Array, start: int, stop: int
    ) -> None:
        at, total = -1, widen(values[0, 0])
        for index in range(start, stop):
            prefetch_row(values, keys, index + KEYS_AHEAD, position_bits, 0)
            value = widen(values[position(keys, index, position_bits), 0])
            is_first = keys[_u(index)] >= 0
            at += is_first
            total = _choose(is_first, value, add(total, value))
            out[_u(at), 0] = narrow(total)

    @inline
    def sum_rows(
        values: Array, keys: Array, position_bits: int, out: Array, start: int, stop: int
    ) -> None:
        totals = scratch()
        for left in range(0, values.shape[1], _COLUMNS_AT_ONCE):
            part, at = values[:, left:], 0
            width = min(part.shape[1], _COLUMNS_AT_ONCE)
            for index in range(start, stop):
                _prefetch_wide_row(part, keys, index, position_bits)
                row = position(keys, index, position_bits)
                if keys[_u(index)] >= 0:
                    for column in range(width):
                        totals[column] = widen(values[row, _u(left + column)])
                else:
                    for column in range(width):
                        totals[column] = add(totals[column], widen(values[row, _u(left + column)]))
                if index + 1 == stop or keys[_u(index + 1)] >= 0:
                    for column in range(width):
                        out[at, _u(left + column)] = narrow(totals[column])
                    at += 1

    sum_range = sum_rows if wide else sum_scalars
    vector = reads(np.int64)

    @kernel(reads(dtype, 2, layout), vector, _int, vector, writes(dtype, 2), _int, _int)
    def sum_groups(
        values: Array,
        keys: Array,
        position_bits: int,
        repeats_so_far: Array,
        out: Array,
        first: int,
        last: int,
    ) -> None:
        groups_before = first * CHUNK - (repeats_so_far[first - 1] if first else 0)
        start, stop = _next_group(keys, first * CHUNK), _next_group(keys, last * CHUNK)
        sum_range(values, keys, position_bits, out[groups_before:], start, stop)

    return sum_groups


_choose = traced(lambda condition, if_true, if_false: condition.select(if_true, if_false))


@inline
def _next_group(keys: Array, index: int) -> int:
    while index < len(keys) and keys[index] < 0:
        index += 1
    return min(index, len(keys))
