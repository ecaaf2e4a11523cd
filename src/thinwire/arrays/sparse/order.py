"""The stable lexicographic order of rows of coordinates.

Rows are packed into integer keys for NumPy's SIMD sort. Where whole rows do not fit, the keys order
their leading bits, and only the rows that tie on those are looked at again.
"""

import itertools
import math

import numpy as np

from thinwire._kernels.cpu import pool, sort_keys, sorted_values
from thinwire._kernels.dtypes import Array, storage, unsigned

# Sorting a key, or reading a scattered row, takes about as long as streaming this many bytes.
_BYTES_PER_KEY = 64


class Order:
    """The rows of `coords` in order; with `merged`, equal rows count as one."""

    def __init__(self, coords: Array, merged: bool) -> None:
        self._coords = coords
        self._position_bits = (len(coords) - 1).bit_length()
        self._keys = keys = np.empty(len(coords), np.int64)
        self._chunks = _count_chunks(keys)
        self._repeats_so_far = repeats = np.zeros(self._chunks, np.int64)
        self._work = len(keys) * _BYTES_PER_KEY
        self._fields, self._complete = self._sort_by_leading_bits(keys, keyed=False)
        if not self._complete:
            self._break_ties()
        self._size = len(keys)
        if merged and self._chunks:
            flag = sort_keys.repeat_flagger(coords.dtype, self._complete)
            pool.run(flag, self._chunks, keys.nbytes, coords, keys, self._position_bits, repeats)
            self._size -= np.add.accumulate(repeats, out=repeats).item(-1)

    def coords(self) -> Array:
        """The ordered rows."""
        coords, rank = self._coords, self._coords.shape[1]
        out = np.empty((self._size, rank), coords.dtype)
        unpack = sort_keys.unpacker(coords.dtype, rank, self._complete)
        arguments = (coords, self._keys, self._position_bits, self._fields, self._repeats_so_far)
        pool.run(unpack, self._chunks, self._work, *arguments, out)
        return out

    def positions(self) -> Array:
        """The input row of each entry, in order."""
        return self._keys & ((1 << self._position_bits) - 1)

    def groups(self) -> Array:
        """The output row of each entry, in order."""
        return np.cumsum(self._keys >= 0) - 1

    def gather(self, values: Array) -> Array:
        """`values`, moved with their rows."""
        out = np.empty(values.shape, values.dtype)
        if out.size:
            rows, out_rows = _as_rows(values), _as_rows(out)
            bits = unsigned(rows.dtype)
            gather = sorted_values.gatherer(bits, *_variant(rows))
            arguments = (rows.view(bits), self._keys, self._position_bits, out_rows.view(bits))
            pool.run(gather, len(rows), self._work + rows.nbytes, *arguments)
        return out

    def sum(self, values: Array) -> Array:
        """The sum of `values` over each group of equal rows."""
        out = np.empty((self._size, *values.shape[1:]), values.dtype)
        if out.size:
            rows = _as_rows(values)
            sum_groups = sorted_values.summer(rows.dtype, *_variant(rows))
            arguments = (self._keys, self._position_bits, self._repeats_so_far)
            work = self._work + rows.nbytes
            out_rows = storage(_as_rows(out))
            pool.run(sum_groups, self._chunks, work, storage(rows), *arguments, out_rows)
        return out

    def _sort_by_leading_bits(self, keys: Array, keyed: bool) -> tuple[Array, bool]:
        """Fill and sort `keys`; return where the axes lie in them, and whether whole rows fit."""
        coords, bits = self._coords, self._position_bits
        dtype, rank, chunks = coords.dtype, coords.shape[1], _count_chunks(keys)
        fields = np.empty((rank, sort_keys.FIELD_COLUMNS), np.uint64)
        if not chunks:
            return fields, True
        extremes, work = np.empty((chunks, rank, 2), dtype), keys.nbytes * (rank + 1)
        pool.run(sort_keys.range_finder(dtype, keyed), chunks, work, coords, keys, bits, extremes)
        complete = sort_keys.field_planner(dtype)(extremes, bits, fields)
        pool.run(sort_keys.packer(dtype, rank, keyed), len(keys), work, coords, keys, bits, fields)
        _sort(keys)
        return fields, complete

    def _break_ties(self) -> None:
        """Give each long run of ties new keys. It spans a narrower range, so more of a row fits."""
        pending = [self._keys]
        while pending:
            keys = pending.pop()
            found = pool.run(self._break_short_ties, len(keys), len(keys) * _BYTES_PER_KEY, keys)
            for run in itertools.chain(*found):
                _, complete = self._sort_by_leading_bits(run, keyed=True)
                if not complete:
                    pending.append(run)

    def _break_short_ties(self, keys: Array, first: int, last: int) -> list[Array]:
        """Return the runs that are left in disorder."""
        break_ties = sort_keys.tie_breaker(self._coords.dtype)
        long_runs = []
        while first < last:
            start, first = break_ties(self._coords, keys, self._position_bits, first, last)
            if start < first:
                long_runs.append(keys[start:first])
        return long_runs


def _count_chunks(keys: Array) -> int:
    return -(-len(keys) // sort_keys.CHUNK)


def _as_rows(values: Array) -> Array:
    """`values` as a matrix of real numbers."""
    if values.dtype.kind == "c":
        values = values[..., None].view(values.real.dtype)
    return values.reshape(len(values), math.prod(values.shape[1:]))


def _variant(rows: Array) -> tuple[str, bool]:
    """The layout to compile for, which matters only to wide rows, and whether these are wide."""
    wide = rows.shape[1] > 1
    return "C" if wide and rows.flags.c_contiguous else "A", wide


def _sort(keys: Array) -> None:
    """Sort in place: partition until each thread has a piece, then sort the pieces."""
    work = len(keys) * _BYTES_PER_KEY
    threads = work // pool.MIN_BYTES_PER_THREAD
    if threads < 2:
        keys.sort()
    elif not sort_keys.order_checker()(keys):
        pieces = [(keys, min(threads, pool.thread_count()))]
        while pieces:
            pieces = [*itertools.chain(*pool.run(_split_or_sort, len(pieces), work, pieces))]


def _split_or_sort(
    pieces: list[tuple[Array, int]], first: int, last: int
) -> list[tuple[Array, int]]:
    halves = []
    for keys, threads in pieces[first:last]:
        if threads == 1:
            keys.sort()
        else:
            cut = len(keys) * (threads // 2) // threads
            keys.partition(cut)
            halves += [(keys[:cut], threads // 2), (keys[cut:], threads - threads // 2)]
    return halves
