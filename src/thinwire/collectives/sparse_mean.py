"""The mean of sparse arrays, with traffic that follows the rows touched.

1. Each rank merges its repeated rows, so a popular id counts once per rank.
2. It sends each row to the owner that the row's hash names, who sums what arrives.
3. Each owner sends its sums to all. Two ranks just swap their rows, for half the steps.

Rows are preceded by their count and their coordinates, which get sorted while the rows travel.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from thinwire._kernels.dtypes import FLOAT64, FLOATS, INTEGERS, Array, DType, working
from thinwire.arrays.hashing import mix_hash
from thinwire.arrays.interop import as_numpy, check_dtype, like
from thinwire.arrays.sparse.coordinates import as_coords, check_one_value_per_row
from thinwire.arrays.sparse.order import Order
from thinwire.collectives.agreement import FailTogether, agree
from thinwire.collectives.transport import Transport, as_bytes

# Not `mix_hash`'s default, with which the ids may have been chosen in the first place.
_OWNER_SEED = 0x6F776E6572


def checked_sparse_mean(transport: Transport, coords: Any, values: Any) -> tuple[Any, Any]:
    """`sparse_mean` of any kind of arrays, on which the ranks have yet to agree."""
    with FailTogether(transport):
        rows, data = as_coords(coords), as_numpy(values)
        check_dtype(data.dtype, (*FLOATS, *INTEGERS), "the dtype of values")
        check_one_value_per_row(rows, data)
    settings = {
        "call": "sparse_mean",
        "the dtype of coords": rows.dtype,
        "the columns of coords": rows.shape[1],
        "the dtype of values": data.dtype,
        "the shape of a value": data.shape[1:],
    }
    agree(transport, settings)
    rows, data = sparse_mean(transport, rows, data)
    return like(rows, coords), like(data, values)


@np.errstate(all="ignore")  # a warning that is set to raise would strand the peers
def sparse_mean(transport: Transport, coords: Array, values: Array) -> tuple[Array, Array]:
    """The mean over ranks, ordered and coalesced, with the same bits on every rank.

    `coords` is `(nnz, rank)` and `values` is `(nnz, ...)`; they may be in any order and repeat.
    The ranks must have agreed on both dtypes and on both shapes apart from `nnz`.
    """
    size = transport.size
    dtype = values.dtype if values.dtype in FLOATS else FLOAT64
    # Dividing first keeps sums in range, and a power of two does it without rounding.
    shrink = 1 << (size - 1).bit_length()
    if size > 2:
        owners = _owners(coords, size)
        order = Order(np.column_stack([owners, coords.astype(np.int64, copy=False)]), merged=True)
        keyed = order.coords()
        bounds = np.searchsorted(keyed[:, 0], range(size + 1))
        route = _Route(transport, keyed[:, 1:].astype(coords.dtype), _slices(bounds))
    else:
        order = Order(coords, merged=True)
        route = _Route(transport, order.coords())
    rows = order.sum(values.astype(working(dtype), copy=False))
    rows *= 1 / shrink
    arriving = route.send(rows)
    order = Order(route.coords(), merged=True)
    coords = order.coords()
    onward = _Route(transport, coords) if size > 2 else None
    rows = order.sum(arriving())
    if shrink != size:
        rows /= size / shrink
    rows = rows.astype(dtype, copy=False)
    if onward is None:
        return coords, rows
    arriving = onward.send(rows)
    order = Order(onward.coords(), merged=False)
    return order.coords(), order.gather(arriving())


def _owners(coords: Array, size: int) -> Array:
    keys = np.zeros(len(coords), np.int64)
    for axis, column in enumerate(coords.T):
        keys = (mix_hash(keys, 2**63 - 1) if axis else keys) ^ column.astype(np.int64, copy=False)
    return mix_hash(keys, size, _OWNER_SEED)


def _slices(bounds: Any) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


class _Route:
    """Sends each rank its slice of some entries, by default all. They arrive in rank order."""

    def __init__(self, transport: Transport, coords: Array, to: list[slice] | None = None) -> None:
        self._transport, self._dtype = transport, coords.dtype
        self._to = to or [slice(0, len(coords))] * transport.size
        width = _bytes_needed(coords)
        told = np.array([(part.stop - part.start, width) for part in self._to], np.int64)
        each = _slices(range(transport.size + 1))
        counts, widths = self._start(told, each, each)().T
        self._from = _slices([0, *np.cumsum(counts)])
        self._coords = self.send(coords.astype(f"u{widths.max()}"))

    def send(self, rows: Array) -> Callable[[], Array]:
        """Start sending a row per entry; return a function that waits for the rows sent here."""
        return self._start(rows, self._to, self._from)

    def coords(self) -> Array:
        """Wait for the coordinates of the entries sent here."""
        return self._coords().astype(self._dtype)

    def _start(self, rows: Array, to: list[slice], from_: list[slice]) -> Callable[[], Array]:
        rank, peers = self._transport.rank, self._transport.peers
        arrived = np.empty((from_[-1].stop, *rows.shape[1:]), rows.dtype)
        wait = self._transport.start(
            {peer: as_bytes(rows[to[peer]]) for peer in peers},
            {peer: as_bytes(arrived[from_[peer]]) for peer in peers},
        )
        arrived[from_[rank]] = rows[to[rank]]

        def finish() -> Array:
            wait()
            return arrived

        return finish


def _bytes_needed(coords: Array) -> int:
    """The width of an unsigned type from which the coordinates can be cast back."""
    narrowest: DType = np.min_scalar_type(coords.max(initial=0))
    return coords.itemsize if coords.min(initial=0) < 0 else narrowest.itemsize
