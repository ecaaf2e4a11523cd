"""The mean of sparse arrays, with traffic that follows the rows touched.

1. Each rank merges its repeated rows, so a popular id counts once per rank.
2. It sends each row to the owner that the row's hash names, who sums what arrives.
3. Each owner sends its sums to all, except back to a rank that alone touched the row.

Two ranks just swap their rows, which takes the same bytes and half the steps. Rows are preceded by
their count and their coordinates, which get sorted while the rows travel.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from thinwire._kernels.dtypes import FLOAT64, FLOATS, INTEGERS, Array, DType, working
from thinwire.arrays.hashing import mix_hash
from thinwire.arrays.integers import INT64_MAX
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
    dtype = values.dtype if values.dtype in FLOATS else FLOAT64
    average = _through_owners if transport.size > 2 else _by_swapping
    return average(transport, coords, values.astype(working(dtype), copy=False), dtype)


def _by_swapping(
    transport: Transport, coords: Array, values: Array, dtype: DType
) -> tuple[Array, Array]:
    order = Order(coords, merged=True)
    route = _Route(transport, order.coords())
    arriving = route.send(_shrink(order.sum(values), transport.size))
    order = Order(route.coords(), merged=True)
    return order.coords(), _finish(order.sum(arriving()), transport.size, dtype)


def _through_owners(
    transport: Transport, coords: Array, values: Array, dtype: DType
) -> tuple[Array, Array]:
    size = transport.size
    keys = coords.astype(np.int64, copy=False)
    order = Order(np.column_stack([_owners(keys, size), keys]), merged=True)
    keys = order.coords()
    own_coords = keys[:, 1:].astype(coords.dtype)
    inward = _Route(transport, own_coords, np.bincount(keys[:, 0], minlength=size))
    own_rows = _shrink(order.sum(values), size)
    arriving = inward.send(own_rows)

    order = Order(inward.coords(), merged=True)
    firsts, repeats = _first_of_each(order)
    only_from = np.where(repeats == 1, np.repeat(range(size), inward.counts)[firsts], -1)
    receivers, picks = np.nonzero(only_from != np.arange(size)[:, None])
    outward = _Route(transport, order.coords()[picks], np.bincount(receivers, minlength=size))
    sums = _finish(order.sum(arriving()), size, dtype)
    # A rank's own rows go last, and so count only where no sum comes back.
    arriving = outward.send(sums.take(picks, axis=0), then=_finish(own_rows, size, dtype))

    order = Order(np.concatenate([outward.coords(), own_coords]), merged=True)
    firsts, _ = _first_of_each(order)
    return order.coords(), arriving().take(firsts, axis=0)


def _divisor(size: int) -> int:
    """Dividing before adding keeps sums in range, and a power of two does so without rounding."""
    return 1 << (size - 1).bit_length()


def _shrink(rows: Array, size: int) -> Array:
    rows *= 1 / _divisor(size)
    return rows


def _finish(sums: Array, size: int, dtype: DType) -> Array:
    if size != _divisor(size):
        sums /= size / _divisor(size)
    return sums.astype(dtype, copy=False)


def _first_of_each(order: Order) -> tuple[Array, Array]:
    """For each distinct row, where it first stands in the input, and how often."""
    repeats = np.bincount(order.run_numbers())
    return order.positions()[np.cumsum(repeats) - repeats], repeats


def _owners(coords: Array, size: int) -> Array:
    keys = np.zeros(len(coords), np.int64)
    for axis, column in enumerate(coords.T):
        keys = (mix_hash(keys, INT64_MAX) if axis else keys) ^ column
    return mix_hash(keys, size, _OWNER_SEED)


def _slices(counts: Iterable[int]) -> list[slice]:
    bounds = itertools.accumulate(counts, initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


class _Route:
    """Sends rank i the next `counts[i]` entries, or all to all. They arrive in rank order."""

    def __init__(self, transport: Transport, coords: Array, counts: Array | None = None) -> None:
        self._transport, self._dtype = transport, coords.dtype
        self._to = [slice(0, len(coords))] * transport.size if counts is None else _slices(counts)
        width = _bytes_needed(coords)
        told = np.array([(part.stop - part.start, width) for part in self._to], np.int64)
        each = _slices([1] * transport.size)
        self.counts, widths = self._start(told, each, each)().T
        self._from = _slices(self.counts)
        self._coords = self.send(coords.astype(f"u{widths.max()}"))

    def send(self, rows: Array, then: Array | None = None) -> Callable[[], Array]:
        """Start sending a row per entry. Waiting gives those sent here, followed by `then`."""
        return self._start(rows, self._to, self._from, then)

    def coords(self) -> Array:
        """Wait for the coordinates of the entries sent here."""
        return self._coords().astype(self._dtype)

    def _start(
        self, rows: Array, to: list[slice], from_: list[slice], then: Array | None = None
    ) -> Callable[[], Array]:
        rank, peers = self._transport.rank, self._transport.peers
        then, end = rows[:0] if then is None else then, from_[-1].stop
        arrived = np.empty((end + len(then), *rows.shape[1:]), rows.dtype)
        wait = self._transport.start(
            {peer: as_bytes(rows[to[peer]]) for peer in peers},
            {peer: as_bytes(arrived[from_[peer]]) for peer in peers},
        )
        arrived[from_[rank]], arrived[end:] = rows[to[rank]], then

        def finish() -> Array:
            wait()
            return arrived

        return finish


def _bytes_needed(coords: Array) -> int:
    """The width of an unsigned type from which the coordinates can be cast back."""
    narrowest: DType = np.min_scalar_type(coords.max(initial=0))
    return coords.itemsize if coords.min(initial=0) < 0 else narrowest.itemsize
