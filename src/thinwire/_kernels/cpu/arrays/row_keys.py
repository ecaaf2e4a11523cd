"""Kernels that turn rows of coordinates into unsigned keys that sort as the rows do, and back.

Each axis takes only the bits that its range needs. A key is "complete" if the whole row fits;
otherwise it holds the row's leading 64 bits.
"""

import functools

import numba
import numpy as np

from thinwire._kernels.cpu.arrays.columns import ROWS_AT_ONCE, store_columns
from thinwire._kernels.cpu.jit import Kernel, inline, kernel, reads, writes
from thinwire._kernels.cpu.scalars import bit_length
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, traced
from thinwire._kernels.dtypes import Array, DType

# The columns of the table that says where each axis lies in a key.
FIELD_COLUMNS = 5
_LOWEST, _SPAN, _DROPPED_BITS, _MASK, _PLACE = range(FIELD_COLUMNS)

_int, _u = numba.int64, np.uint64
_fields = reads(np.uint64, 2)


@functools.cache
def field_planner(dtype: DType) -> Kernel:
    """A kernel that shares out a key's bits, and returns how many a whole row needs.

    It rounds each range outward, so a plan made from a sample usually fits all rows.
    """
    scalar, greatest = dtype.type, np.uint64(np.iinfo(dtype).max)

    @kernel(reads(dtype, 2, "A"), writes(np.uint64, 2))
    def plan_fields(coords: Array, fields: Array) -> int:
        total = 0
        for axis in range(len(fields)):
            field, column = fields[axis], coords[:, axis]
            least = most = column[0] if len(column) else scalar(0)
            for coordinate in column:
                least, most = min(least, coordinate), max(most, coordinate)
            low, high = _u(least), _u(most)
            low &= ~(_ones(bit_length(high - low)) >> _u(3))
            needed = bit_length(high - low)
            kept = min(needed, max(64 - total, 0))
            field[_LOWEST], field[_SPAN] = low, min(_ones(needed), greatest - low)
            field[_DROPPED_BITS], field[_MASK] = min(needed - kept, 63), _ones(kept)
            total += needed
        place = 0
        for axis in range(len(fields) - 1, -1, -1):
            fields[axis, _PLACE] = min(place, 63)
            place += bit_length(fields[axis, _MASK])
        return total

    return plan_fields


@inline
def _ones(count: int) -> np.uint64:
    return ~_u(0) >> _u(64 - count) if count else _u(0)


@functools.cache
def packer(dtype: DType, rank: int, key: DType, complete: bool) -> Kernel:
    """A kernel that makes keys. It gives up, and returns False, at a row that does not fit."""

    @kernel(reads(dtype, 2, "A"), _fields, writes(key), _int, _int)
    def pack(coords: Array, fields: Array, keys: Array, first: int, last: int) -> bool:
        for row in range(_u(first), _u(last)):
            key = _u(0)
            for axis in range(rank):
                field = fields[axis]
                offset = _u(coords[row, axis]) - field[_LOWEST]
                if offset > field[_SPAN]:
                    return False
                if not complete:
                    offset = (offset >> field[_DROPPED_BITS]) & field[_MASK]
                key |= offset << field[_PLACE]
            keys[row] = key
        return True

    return pack


@functools.cache
def unpacker(dtype: DType, rank: int, key: DType) -> Kernel:
    """A kernel that makes rows from complete keys."""

    @traced
    def unpack_rows(
        keys: Memory, fields: Memory, out: Memory, row: Vector, count: Vector | None = None
    ) -> None:
        packed = keys.load(row, ROWS_AT_ONCE, count=count).astype(np.uint64)
        columns = []
        for field in range(0, rank * FIELD_COLUMNS, FIELD_COLUMNS):
            place, mask, lowest = (fields.load(field + each) for each in (_PLACE, _MASK, _LOWEST))
            columns.append(((packed >> place) & mask) + lowest)
        store_columns(out, row, columns, count)

    @kernel(reads(key), _fields, writes(dtype, 2), _int, _int)
    def unpack(keys: Array, fields: Array, out: Array, first: int, last: int) -> None:
        rest = (last - first) % ROWS_AT_ONCE
        for row in range(first, last - rest, ROWS_AT_ONCE):
            unpack_rows(keys, fields, out, row)
        unpack_rows(keys, fields, out, last - rest, rest)

    return unpack


@functools.cache
def ordered_copier(dtype: DType, rank: int) -> Kernel:
    """A kernel that copies rows. It gives up, and returns False, at one that is out of order."""

    @kernel(reads(dtype, 2, "A"), writes(dtype, 2), _int, _int)
    def copy_ordered(coords: Array, out: Array, first: int, last: int) -> bool:
        for row in range(_u(first), _u(last)):
            before, descends = row - _u(row > 0), False
            for axis in range(rank - 1, -1, -1):
                own, other = coords[row, axis], coords[before, axis]
                descends = (own < other) | (own == other) & descends
                out[row, axis] = own
            if descends:
                return False
        return True

    return copy_ordered
