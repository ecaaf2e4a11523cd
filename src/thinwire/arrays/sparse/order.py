"""The stable lexicographic order of rows of coordinates.

Rows are packed into integer keys for a radix sort. Reading scattered memory costs more than the
sort, so coordinates are unpacked from the sorted keys, and a scalar value travels with its key.
Wide values, and rows that need more than 64 bits, are fetched afterwards by their positions.
"""

import itertools
import math

import numpy as np

from thinwire._kernels.cpu import pool
from thinwire._kernels.cpu.arrays import row_keys, row_ties, row_values
from thinwire._kernels.dtypes import Array, storage
from thinwire.arrays.sparse.radix import BYTES_PER_KEY, sort_pairs

_SAMPLE_SIZE, _MANY = 512, 1 << 15
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


class Order:
    """The rows of `coords` in order. With `merged`, each run of equal rows counts as one.

    Given `values`, the order may be faster, but serves only one `gather` or `sum` of those values.
    """

    def __init__(self, coords: Array, merged: bool, values: Array | None = None) -> None:
        self._coords, self._size = coords, len(coords)
        keys, self._fields, bits = _pack(coords)
        self._complete = bits <= 64
        self._scalars: Array | None = None
        if self._complete and values is not None and _holds_scalars(values):
            self._keys, scalars = sort_pairs(keys, bits, _as_bits(values.reshape(-1)))
            self._scalars = scalars.view(values.dtype)
        else:
            position = _UNSIGNED[4 if len(keys) <= 2**32 else 8]
            keys, self._positions = sort_pairs(keys, bits, np.arange(len(keys), dtype=position))
            self._keys = keys
        if not self._complete:
            _break_ties(coords, keys, self._positions)
        if merged:
            self._count_runs()

    def coords(self) -> Array:
        """The ordered rows."""
        if not self._complete:
            return _gather(self._coords, self._one_per_run(self._positions))
        keys, dtype, rank = self._one_per_run(self._keys), self._coords.dtype, len(self._fields)
        out = np.empty((self._size, rank), dtype)
        unpack = row_keys.unpacker(dtype, rank, keys.dtype)
        pool.run(unpack, len(keys), keys.nbytes + 8 * out.size, keys, self._fields, out)
        return out

    def positions(self) -> Array:
        """The input row of each entry, in order."""
        return self._positions.astype(np.int64)

    def run_numbers(self) -> Array:
        """The merged row of each entry, in order."""
        return np.cumsum(np.diff(self._keys, prepend=self._keys[:1]) != 0)

    def gather(self, values: Array) -> Array:
        """`values`, moved with their rows."""
        if self._scalars is None:
            return _gather(values, self._positions)
        return self._scalars.reshape(values.shape)

    def sum(self, values: Array) -> Array:
        """The sum of `values` over each run."""
        keys, runs_before = self._keys, self._runs_before
        if self._size == len(keys):
            return self.gather(values)
        out = np.empty((self._size, *values.shape[1:]), values.dtype)
        if self._scalars is None:
            rows = _as_matrix(values)
            add = row_values.row_summer(
                keys.dtype, rows.dtype, _layout(rows), self._positions.dtype
            )
            arguments = (storage(rows), self._positions, runs_before, storage(_as_matrix(out)))
            pool.run(add, self._chunks, _scattered_work(rows), keys, *arguments)
        else:
            add = row_values.scalar_summer(keys.dtype, values.dtype)
            scalars, sums = storage(self._scalars), storage(out.ravel())
            pool.run(add, self._chunks, 4 * keys.nbytes, keys, scalars, runs_before, sums)
        return out

    def _count_runs(self) -> None:
        keys = self._keys
        if not self._complete:
            _number_distinct_rows(self._coords, keys, self._positions)
        self._chunks = -(-len(keys) // row_values.CHUNK)
        self._runs_before = counts = np.zeros(self._chunks + 1, np.int64)
        pool.run(row_values.run_counter(keys.dtype), self._chunks, keys.nbytes, keys, counts)
        self._size = np.add.accumulate(counts, out=counts).item(-1)

    def _one_per_run(self, items: Array) -> Array:
        if self._size == len(items):
            return items
        keys, out = self._keys, np.empty(self._size, items.dtype)
        pick = row_values.run_picker(keys.dtype, items.dtype)
        pool.run(pick, self._chunks, 4 * keys.nbytes, keys, items, self._runs_before, out)
        return out


def copy_if_ordered(coords: Array) -> Array | None:
    """Many rows that are in order already need no keys."""
    if len(coords) < _MANY:
        return None
    copy = row_keys.ordered_copier(coords.dtype, coords.shape[1])
    for rows in coords[:: len(coords) // _SAMPLE_SIZE], coords:
        out = np.empty(rows.shape, rows.dtype)
        if not all(pool.run(copy, len(rows), 2 * out.nbytes, rows, out)):
            return None
    return out


def _holds_scalars(values: Array) -> bool:
    return values.size == len(values) and values.dtype.kind != "c"


def _pack(coords: Array) -> tuple[Array, Array, int]:
    """The keys, where each axis lies in them, and the bits that a whole row needs."""
    size, rank = coords.shape
    fields = np.zeros((rank, row_keys.FIELD_COLUMNS), np.uint64)
    # A sample usually gives the ranges, which saves a pass. An odd step follows fewer patterns.
    for sample in (coords[:: size // _SAMPLE_SIZE | 1], coords):
        bits = row_keys.field_planner(coords.dtype)(sample, fields)
        keys = np.empty(size, _UNSIGNED[4 if bits <= 32 else 8])
        pack = row_keys.packer(coords.dtype, rank, keys.dtype, bits <= 64)
        if all(pool.run(pack, size, 8 * size * (rank + 1), coords, fields, keys)):
            return keys, fields, bits
    raise RuntimeError("coords changed while they were being sorted")


def _gather(array: Array, positions: Array) -> Array:
    out = np.empty((len(positions), *array.shape[1:]), array.dtype)
    rows, out_rows = (_as_bits(_as_matrix(each)) for each in (array, out))
    gather = row_values.gatherer(rows.dtype, _layout(rows), positions.dtype)
    pool.run(gather, len(out), _scattered_work(out), rows, positions, out_rows)
    return out


def _as_bits(array: Array) -> Array:
    return array.view(_UNSIGNED[array.itemsize])


def _as_matrix(values: Array) -> Array:
    """`values` as real numbers, with a row per entry."""
    if values.dtype.kind == "c":
        values = values[..., None].view(values.real.dtype)
    return values.reshape(len(values), math.prod(values.shape[1:]))


def _layout(rows: Array) -> str:
    return "C" if rows.flags.c_contiguous else "A"


def _scattered_work(rows: Array) -> int:
    return len(rows) * BYTES_PER_KEY + rows.nbytes


def _break_ties(coords: Array, keys: Array, positions: Array) -> None:
    """Finish the order. A long run of ties gets new keys: its rows vary less, so more bits fit."""
    break_ties = row_ties.tie_breaker(coords.dtype, positions.dtype)

    def break_short_ties(keys: Array, positions: Array, first: int, last: int) -> list[slice]:
        long_runs = []
        while first < last:
            start, first = break_ties(coords, keys, positions, first, last)
            if start < first:
                long_runs.append(slice(start, first))
        return long_runs

    pending = [(keys, positions)]
    while pending:
        keys, positions = pending.pop()
        found = pool.run(break_short_ties, len(keys), len(keys) * BYTES_PER_KEY, keys, positions)
        for run in itertools.chain(*found):
            new_keys, _, bits = _pack(_gather(coords, positions[run]))
            keys[run], positions[run] = sort_pairs(new_keys, bits, positions[run])
            if bits > 64:
                pending.append((keys[run], positions[run]))


def _number_distinct_rows(coords: Array, keys: Array, positions: Array) -> None:
    """Rewrite the keys so that neighbours are equal only if their rows are."""
    changes = np.empty(len(keys), bool)
    find_changes = row_ties.change_finder(coords.dtype, positions.dtype)
    pool.run(find_changes, len(keys), len(keys) * BYTES_PER_KEY, coords, keys, positions, changes)
    keys[:] = changes
    np.cumsum(keys, out=keys)
