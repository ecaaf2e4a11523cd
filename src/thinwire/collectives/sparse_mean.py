"""The mean of sparse arrays, with traffic that follows the rows touched.

1. Each rank merges its repeated rows, so a popular id counts once per rank.
2. It sends each row to the owner that the row's hash names, who sums what arrives.
3. Each owner sends its sums to all, except back to a rank that alone touched the row.

Two ranks just swap their rows, which takes the same bytes and half the steps. Rows are preceded by
their count and their coordinates, which get sorted while the rows travel.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from thinwire._kernels.dtypes import FLOAT64, FLOATS, INTEGERS, Array, DType, working
from thinwire.arrays.hashing import mix_hash
from thinwire.arrays.integers import INT64_MAX
from thinwire.arrays.interop import as_numpy, check_dtype, like
from thinwire.arrays.sparse.coordinates import as_coords, check_one_value_per_row
from thinwire.arrays.sparse.order import Order
from thinwire.codecs import wrappers
from thinwire.codecs.api import seed_for
from thinwire.codecs.base import Codec
from thinwire.codecs.wrappers import CodecLike
from thinwire.collectives.agreement import FailTogether, agree_and_share
from thinwire.collectives.route import Route
from thinwire.collectives.transport import Transport

# Not `mix_hash`'s default, with which the ids may have been chosen in the first place.
_OWNER_SEED = 0x6F776E6572


def row_codec(spec: CodecLike | None) -> Codec | None:
    """The codec for sparse rows, if there is one."""
    codec = None if spec is None else wrappers.codec(spec)
    if codec is not None and not isinstance(codec, Codec):
        raise ValueError(
            f"sparse rows change from step to step, so they cannot use {codec}: it has state"
        )
    return codec


def checked_sparse_mean(
    transport: Transport, coords: Any, values: Any, spec: CodecLike | None, seed: int | None
) -> tuple[Any, Any]:
    """`sparse_mean` of any kind of arrays, on which the ranks have yet to agree."""
    with FailTogether(transport):
        rows, data = as_numpy(as_coords(coords)), as_numpy(values)
        check_dtype(data.dtype, (*FLOATS, *INTEGERS), "the dtype of values")
        check_one_value_per_row(rows, data)
        codec = row_codec(spec)
        proposed = 0 if codec is None else seed_for(codec, seed)
    settings = {
        "call": "sparse_mean",
        "codec": codec,
        "seed": seed,
        "the dtype of coords": rows.dtype,
        "the columns of coords": rows.shape[1],
        "the dtype of values": data.dtype,
        "the shape of a value": data.shape[1:],
    }
    seeds = agree_and_share(transport, settings, proposed.to_bytes(8))
    rows, data = sparse_mean(transport, rows, data, codec, int.from_bytes(seeds[0, :8]))
    return like(rows, coords), like(data, values)


@np.errstate(all="ignore")  # a warning that is set to raise would strand the peers
def sparse_mean(
    transport: Transport, coords: Array, values: Array, codec: Codec | None = None, seed: int = 0
) -> tuple[Array, Array]:
    """The mean over ranks, ordered and coalesced, with the same bits on every rank.

    `coords` is `(nnz, rank)` and `values` is `(nnz, ...)`; they may be in any order and repeat.
    The ranks must have agreed on both dtypes and on both shapes apart from `nnz`.
    """
    dtype = values.dtype if values.dtype in FLOATS else FLOAT64
    average = _through_owners if transport.size > 2 else _by_swapping
    values = values.astype(working(dtype), copy=False)
    # Each sender in each of two rounds adds its own number to the seed.
    seed *= 2 * transport.size
    return average(transport, coords, values, dtype, codec if transport.size > 1 else None, seed)


def _by_swapping(
    transport: Transport, coords: Array, values: Array, dtype: DType, codec: Codec | None, seed: int
) -> tuple[Array, Array]:
    order = Order(coords, merged=True)
    route = Route(transport, order.coords())
    arriving = _send_addends(route, order.sum(values), transport.size, codec, seed)
    order = Order(route.coords(), merged=True)
    return order.coords(), _finish(order.sum(arriving()), transport.size, dtype)


def _through_owners(
    transport: Transport, coords: Array, values: Array, dtype: DType, codec: Codec | None, seed: int
) -> tuple[Array, Array]:
    size = transport.size
    keys = coords.astype(np.int64, copy=False)
    order = Order(np.column_stack([_owners(keys, size), keys]), merged=True)
    keys = order.coords()
    own_coords = keys[:, 1:].astype(coords.dtype)
    inward = Route(transport, own_coords, np.bincount(keys[:, 0], minlength=size))
    own_rows = order.sum(values)
    arriving = _send_addends(inward, own_rows, size, codec, seed)

    order = Order(inward.coords(), merged=True)
    if codec:  # a sole holder needs its row back too, as it was decoded
        outward = Route(transport, order.coords())
        arriving = outward.send_encoded(
            _finish(order.sum(arriving()), size, dtype), codec, seed + size
        )
        order = Order(outward.coords(), merged=False)
        return order.coords(), order.gather(arriving())
    firsts, repeats = _first_of_each(order)
    only_from = np.where(repeats == 1, np.repeat(range(size), inward.counts)[firsts], -1)
    receivers, picks = np.nonzero(only_from != np.arange(size)[:, None])
    outward = Route(transport, order.coords()[picks], np.bincount(receivers, minlength=size))
    sums = _finish(order.sum(arriving()), size, dtype)
    # A rank's own rows go last, and so count only where no sum comes back.
    arriving = outward.send(sums.take(picks, axis=0), then=_finish(own_rows, size, dtype))

    order = Order(np.concatenate([outward.coords(), own_coords]), merged=True)
    firsts, _ = _first_of_each(order)
    return order.coords(), arriving().take(firsts, axis=0)


def _send_addends(
    route: Route, rows: Array, size: int, codec: Codec | None, seed: int
) -> Callable[[], Array]:
    """Send rows that arrive shrunk. Without a codec, `rows` itself is shrunk."""
    if codec is None:
        return route.send(_shrink(rows, size))
    # Shrunk values could vanish in a cast, and bare signs would come back at full size.
    arriving = route.send_encoded(rows, codec, seed)
    return lambda: _shrink(arriving(), size)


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
