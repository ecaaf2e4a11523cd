"""Kernels for rows too long for their keys: where sorted keys tie, the rows themselves decide."""

import functools

import numba
import numpy as np

from thinwire._kernels.cpu.arrays.row_values import ROWS_AHEAD, prefetch_row
from thinwire._kernels.cpu.jit import Kernel, inline, kernel, reads, writes
from thinwire._kernels.dtypes import Array, DType

# Past this, new keys and a call from Python are cheaper.
_LONGEST_INSERTION_SORT = 96

_int = numba.int64


@inline
def _compare(coords: Array, left: int, right: int) -> int:
    for axis in range(coords.shape[1]):
        if coords[left, axis] != coords[right, axis]:
            return -1 if coords[left, axis] < coords[right, axis] else 1
    return 0


@inline
def _prefetch_if_tied(coords: Array, keys: Array, positions: Array, index: int) -> None:
    if index + 1 < len(keys) and (keys[index] == keys[index + 1] or keys[index] == keys[index - 1]):
        prefetch_row(coords, positions[index], 0)
        prefetch_row(coords, positions[index], coords.shape[1] - 1)


@functools.cache
def tie_breaker(dtype: DType, position: DType) -> Kernel:
    """A kernel that orders the positions in each run of equal keys that starts in a range.

    It stops at the first disordered run that is too long, and returns that run's bounds.
    """

    @kernel(reads(dtype, 2, "A"), reads(np.uint64), writes(position), _int, _int)
    def break_ties(
        coords: Array, keys: Array, positions: Array, first: int, last: int
    ) -> tuple[int, int]:
        start = first
        while 0 < start < last and keys[start] == keys[start - 1]:
            start += 1
        while start < last:
            stop = start + 1
            while stop < len(keys) and keys[stop] == keys[start]:
                stop += 1
            for index in range(start, stop):
                _prefetch_if_tied(coords, keys, positions, index + ROWS_AHEAD)
                row, at = positions[index], index
                while at > start and _compare(coords, positions[at - 1], row) > 0:
                    if stop - start > _LONGEST_INSERTION_SORT:
                        return start, stop
                    positions[at], positions[at - 1] = positions[at - 1], row
                    at -= 1
            start = stop
        return last, last

    return break_ties


@functools.cache
def change_finder(dtype: DType, position: DType) -> Kernel:
    """A kernel that flags each sorted row that differs from the one before."""

    @kernel(reads(dtype, 2, "A"), reads(np.uint64), reads(position), writes(bool), _int, _int)
    def find_changes(
        coords: Array, keys: Array, positions: Array, changes: Array, first: int, last: int
    ) -> None:
        for index in range(first, last):
            _prefetch_if_tied(coords, keys, positions, index + ROWS_AHEAD)
            changes[index] = (
                index == 0
                or keys[index] != keys[index - 1]
                or _compare(coords, positions[index], positions[index - 1]) != 0
            )

    return find_changes
