"""Moving a flat array in equal shares, so that no rank sends more than twice its size."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from thinwire._kernels.dtypes import Array
from thinwire.collectives.transport import Transport, as_bytes

# Up to this many bytes in all, saving a round is worth sending the whole array to every rank.
DIRECT_BYTES = 1 << 15
# Up to this many bytes, two ranks save more by a single round than by folding half each.
_MOST_SWAPPED = 1 << 23

_Fold: TypeAlias = Callable[[Sequence[Array], Array], None]


def split(flat: Array, ranks: int) -> list[Array]:
    """One view of `flat` per rank."""
    return [flat[len(flat) * i // ranks : len(flat) * (i + 1) // ranks] for i in range(ranks)]


def lend(transport: Transport, flat: Array, out: Array) -> None:
    """Before all ranks agree on a `combine` of these, so that threads can reach each other's."""
    if transport.lent is not None:
        transport.lent[transport.rank] = flat, out


def _combine_in_place(transport: Transport, lent: list[Any], fold: _Fold) -> None:
    rank, count = transport.rank, len(lent[0][0])
    own = slice(count * rank // len(lent), count * (rank + 1) // len(lent))
    parts, results = ([each[own] for each in arrays] for arrays in zip(*lent, strict=True))
    fold(parts, results[rank])
    for peer in transport.peers:
        results[peer][:] = results[rank]
    transport.gather(b"\0")
    lent[rank] = None


def combine(transport: Transport, flat: Array, out: Array, fold: _Fold) -> None:
    """Fill `out` with all ranks' `flat`, folded in rank order. A part may be `fold`'s output.

    Both arrays must have been given to `lend`.
    """
    rank, peers = transport.rank, transport.peers
    if transport.lent is not None:
        _combine_in_place(transport, transport.lent, fold)
        return
    swaps = len(peers) == 1 and flat.nbytes <= _MOST_SWAPPED
    shares, results = ([each] * 2 if swaps else split(each, transport.size) for each in (flat, out))
    own, mine = shares[rank], results[rank]
    parts = [own if i == rank else np.empty_like(own) for i in range(transport.size)]
    if peers and own.dtype == mine.dtype:  # which spares fresh pages
        parts[peers[0]] = mine
    sends = {peer: as_bytes(shares[peer]) for peer in peers}
    transport.start(sends, {peer: as_bytes(parts[peer]) for peer in peers})()
    fold(parts, mine)
    if not swaps:
        receives = {peer: as_bytes(results[peer]) for peer in peers}
        transport.start(dict.fromkeys(peers, as_bytes(mine)), receives)()


def broadcast(transport: Transport, flat: Array, root: int) -> None:
    """Copy the root's bytes to all: each peer is sent a share, and passes it to the others."""
    others = [rank for rank in range(transport.size) if rank != root]
    direct = flat.size * len(others) <= DIRECT_BYTES
    parts = [flat] * len(others) if direct else split(flat, len(others))
    shares = dict(zip(others, parts, strict=True))
    if transport.rank == root:
        transport.start(shares, {})()
        return
    mine = shares.pop(transport.rank)
    transport.start({}, {root: mine})()
    if not direct:
        transport.start(dict.fromkeys(shares, mine), shares)()
