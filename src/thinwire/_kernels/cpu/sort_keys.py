"""Kernels that turn rows of coordinates into integers that sort as the rows do, and back.

A key is an int64. From the top it holds a flag that says "the same row as the key before", as
many leading bits of the row as fit, and the row's position in the input. So keys are distinct, and
any sort of them is stable. Each axis takes only the bits that its range of coordinates needs.
"""

import functools

import numba
import numpy as np

from thinwire._kernels.cpu.jit import Kernel, inline, kernel, reads, writes
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, traced
from thinwire._kernels.dtypes import Array, DType

CHUNK = 4096  # keys per task
KEYS_AHEAD = 64  # enough prefetches in flight to hide a read from main memory

# The columns of the table that says where each axis lies in a key.
FIELD_COLUMNS = 4
_LOWEST, _DROPPED_BITS, _MASK, _PLACE = range(FIELD_COLUMNS)

_REPEATS = np.int64(-(2**63))
_LONGEST_INSERTION_SORT = 64
_CACHED_ROWS = 64

_int, _u = numba.int64, np.uint64


@traced
def prefetch(memory: Memory, at: Vector) -> None:
    memory.prefetch(at)


@traced
def _bit_length(number: Vector) -> Vector:
    for shift in (1, 2, 4, 8, 16, 32):
        number |= number >> shift
    return number.apply("ctpop").view(np.int64)


@inline
def position(keys: Array, index: int, position_bits: int) -> np.uint64:
    """The input row of a key; unsigned, so that indexing with it has no test for negatives."""
    return _u(keys[_u(index)] & ((1 << position_bits) - 1))


@inline
def prefetch_row(rows: Array, keys: Array, index: int, position_bits: int, column: int) -> None:
    """Ask for an element of the row that a coming key points to."""
    row = np.int64(position(keys, min(index, len(keys) - 1), position_bits))
    prefetch(rows, row * (rows.strides[0] // rows.itemsize) + column)


@inline
def _tied(keys: Array, index: int, position_bits: int) -> bool:
    return (keys[_u(index)] ^ keys[_u(index - 1)]) << 1 >> (position_bits + 1) == 0


@inline
def _compare(coords: Array, left: np.uint64, right: np.uint64) -> int:
    for axis in range(coords.shape[1]):
        if coords[left, axis] != coords[right, axis]:
            return -1 if coords[left, axis] < coords[right, axis] else 1
    return 0


@inline
def _prefetch_if_tied(coords: Array, keys: Array, index: int, position_bits: int) -> None:
    if index < len(keys) and _tied(keys, index, position_bits):
        prefetch_row(coords, keys, index - 1, position_bits, 0)
        prefetch_row(coords, keys, index, position_bits, 0)


@functools.cache
def range_finder(dtype: DType, keyed: bool) -> Kernel:
    """A kernel that notes each chunk's extremes, among all rows or those that have keys."""

    @kernel(reads(dtype, 2, "A"), reads(np.int64), _int, writes(dtype, 3), _int, _int)
    def find_ranges(
        coords: Array, keys: Array, position_bits: int, extremes: Array, first: int, last: int
    ) -> None:
        for start in range(first * CHUNK, min(last * CHUNK, len(keys)), _CACHED_ROWS):
            bounds = extremes[start // CHUNK]
            for axis in range(coords.shape[1]):
                low, high = bounds[axis, 0], bounds[axis, 1]
                if start % CHUNK == 0:
                    low = high = coords[
                        position(keys, start, position_bits) if keyed else _u(start), axis
                    ]
                for index in range(start, min(start + _CACHED_ROWS, len(keys))):
                    row = position(keys, index, position_bits) if keyed else _u(index)
                    low, high = min(low, coords[row, axis]), max(high, coords[row, axis])
                bounds[axis, 0], bounds[axis, 1] = low, high

    return find_ranges


@functools.cache
def field_planner(dtype: DType) -> Kernel:
    """A kernel that shares a key's bits among the axes, and tells whether whole rows fit."""

    @kernel(reads(dtype, 3), _int, writes(np.uint64, 2))
    def plan_fields(extremes: Array, position_bits: int, fields: Array) -> bool:
        place, complete = 63, True
        for axis in range(len(fields)):
            low, high = extremes[0, axis, 0], extremes[0, axis, 1]
            for chunk in range(1, len(extremes)):
                low, high = min(low, extremes[chunk, axis, 0]), max(high, extremes[chunk, axis, 1])
            needed = _bit_length(_u(high) - _u(low))
            kept = min(needed, place - position_bits)
            place -= kept
            complete &= kept == needed
            fields[axis, _LOWEST] = _u(low)
            fields[axis, _DROPPED_BITS] = min(needed - kept, 63)
            fields[axis, _MASK] = (1 << kept) - 1
            fields[axis, _PLACE] = place
        return complete

    return plan_fields


@functools.cache
def packer(dtype: DType, rank: int, keyed: bool) -> Kernel:
    """A kernel that makes the keys of all rows, or new keys for the rows that have them."""

    @kernel(reads(dtype, 2, "A"), writes(np.int64), _int, reads(np.uint64, 2), _int, _int)
    def pack(
        coords: Array, keys: Array, position_bits: int, fields: Array, first: int, last: int
    ) -> None:
        for index in range(first, last):
            key = row = position(keys, index, position_bits) if keyed else _u(index)
            for axis in range(rank):
                field = fields[axis]
                leading = (_u(coords[row, axis]) - field[_LOWEST]) >> field[_DROPPED_BITS]
                key |= (leading & field[_MASK]) << field[_PLACE]
            keys[_u(index)] = key

    return pack


@functools.cache
def order_checker() -> Kernel:
    """A kernel that tells whether keys ascend. It stops at the first that does not."""

    @kernel(reads(np.int64))
    def ascend(keys: Array) -> bool:
        index = 1
        while index < len(keys) and keys[index - 1] < keys[index]:
            index += 1
        return index >= len(keys)

    return ascend


@functools.cache
def tie_breaker(dtype: DType) -> Kernel:
    """A kernel that orders, by their whole rows, the runs of tied keys that start in a range.

    It stops at the first disordered run that is too long, and returns its start and end.
    """

    @kernel(reads(dtype, 2, "A"), writes(np.int64), _int, _int, _int)
    def break_ties(
        coords: Array, keys: Array, position_bits: int, first: int, last: int
    ) -> tuple[int, int]:
        start = first
        while 0 < start < last and _tied(keys, start, position_bits):
            start += 1
        while start < last:
            end = start + 1
            _prefetch_if_tied(coords, keys, end + KEYS_AHEAD, position_bits)
            while end < len(keys) and _tied(keys, end, position_bits):
                end += 1
            for index in range(start + 1, end):
                _prefetch_if_tied(coords, keys, index + 1 + KEYS_AHEAD, position_bits)
                row, at = position(keys, index, position_bits), index
                while (
                    at > start and _compare(coords, position(keys, at - 1, position_bits), row) > 0
                ):
                    if end - start > _LONGEST_INSERTION_SORT:
                        return start, end
                    keys[at - 1], keys[at] = keys[at], keys[at - 1]
                    at -= 1
            start = end
        return last, last

    return break_ties


@functools.cache
def repeat_flagger(dtype: DType, complete: bool) -> Kernel:
    """A kernel that flags each key whose row equals the one before, and counts them by chunk."""

    @kernel(reads(dtype, 2, "A"), writes(np.int64), _int, writes(np.int64), _int, _int)
    def flag_repeats(
        coords: Array, keys: Array, position_bits: int, counts: Array, first: int, last: int
    ) -> None:
        for chunk in range(first, last):
            count = 0
            # Backwards, so that no key is read after it was written.
            for index in range(
                min((chunk + 1) * CHUNK, len(keys)) - 1, max(chunk * CHUNK - 1, 0), -1
            ):
                repeats = _tied(keys, index, position_bits)
                if not complete:
                    _prefetch_if_tied(coords, keys, max(index - KEYS_AHEAD, 1), position_bits)
                    if repeats:
                        row = position(keys, index, position_bits)
                        repeats = (
                            _compare(coords, position(keys, index - 1, position_bits), row) == 0
                        )
                keys[_u(index)] |= _REPEATS * repeats
                count += repeats
            counts[chunk] = count

    return flag_repeats


@functools.cache
def unpacker(dtype: DType, rank: int, complete: bool) -> Kernel:
    """A kernel that writes the row of each key that is not a repeat."""
    table, vector = reads(np.uint64, 2), reads(np.int64)

    @kernel(reads(dtype, 2, "A"), vector, _int, table, vector, writes(dtype, 2), _int, _int)
    def unpack(
        coords: Array,
        keys: Array,
        position_bits: int,
        fields: Array,
        repeats_so_far: Array,
        out: Array,
        first: int,
        last: int,
    ) -> None:
        at = first * CHUNK - (repeats_so_far[first - 1] if first else 0) - 1
        for index in range(first * CHUNK, min(last * CHUNK, len(keys))):
            key = keys[_u(index)]
            at += key >= 0  # a repeat writes its row again, which is cheaper than a branch
            if complete:
                for axis in range(rank):
                    field = fields[axis]
                    offset = (_u(key) >> field[_PLACE]) & field[_MASK]
                    out[_u(at), axis] = offset + field[_LOWEST]
            else:
                prefetch_row(coords, keys, index + KEYS_AHEAD, position_bits, 0)
                for axis in range(rank):
                    out[_u(at), axis] = coords[position(keys, index, position_bits), axis]

    return unpack
