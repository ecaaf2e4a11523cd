"""Moving a flat array in equal shares, so that no rank sends more than twice a large one's size."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from thinwire._kernels.dtypes import Array
from thinwire.collectives.transport import Transport, as_bytes

# Up to this many bytes in all, saving a round is worth sending the whole array to every rank.
DIRECT_BYTES = 1 << 15
# Up to this many bytes, two ranks save more by a single round than by folding half each.
_MOST_SWAPPED = 1 << 23

type _Fold = Callable[[Sequence[Array], Array], None]


def _share(flat: Array, rank: int, ranks: int) -> Array:
    return flat[len(flat) * rank // ranks : len(flat) * (rank + 1) // ranks]


def split(flat: Array, ranks: int) -> list[Array]:
    """One view of `flat` per rank."""
    return [_share(flat, rank, ranks) for rank in range(ranks)]


class Lending:
    """Around agreeing on a `combine` of these and making it, so that threads can reach them."""

    def __init__(self, transport: Transport, flat: Array, out: Array) -> None:
        self._lent, self._rank, self._arrays = transport.lent, transport.rank, (flat, out)

    def __enter__(self) -> None:
        if self._lent:
            self._lent[self._rank] = self._arrays

    def __exit__(self, *_: object) -> None:
        if self._lent:
            self._lent[self._rank] = None


def _combine_in_place(transport: Transport, lent: list[Any], fold: _Fold) -> None:
    if all(lent):  # or else a peer has failed, as the gather will say
        rank, size = transport.rank, transport.size
        parts, results = ([_share(x, rank, size) for x in each] for each in zip(*lent, strict=True))
        fold(parts, results[rank])
        for peer in transport.peers:
            results[peer][:] = results[rank]
    transport.gather(b"\0")


def combine(transport: Transport, flat: Array, out: Array, fold: _Fold) -> None:
    """Fill `out` with all ranks' `flat`, folded in rank order. A part may be `fold`'s output.

    The rank must be `Lending` both arrays, which may be the same one.
    """
    rank, size, peers = transport.rank, transport.size, transport.peers
    if transport.lent is not None:
        _combine_in_place(transport, [*transport.lent], fold)
        return
    swaps = flat.nbytes <= (_MOST_SWAPPED if size == 2 else DIRECT_BYTES // size)
    shares, results = ([each] * size if swaps else split(each, size) for each in (flat, out))
    own, mine = shares[rank], results[rank]
    parts = [own if i == rank else np.empty_like(own) for i in range(size)]
    if peers and own.dtype == mine.dtype and flat is not out:  # which spares fresh pages
        parts[peers[0]] = mine
    sends = {peer: as_bytes(shares[peer]) for peer in peers}
    transport.swap(sends, {peer: as_bytes(parts[peer]) for peer in peers})
    fold(parts, mine)
    if not swaps:
        receives = {peer: as_bytes(results[peer]) for peer in peers}
        transport.swap(dict.fromkeys(peers, as_bytes(mine)), receives)


def broadcast(transport: Transport, flat: Array, root: int) -> None:
    """Copy the root's bytes to all: each peer is sent a share, and passes it to the others."""
    others = [rank for rank in range(transport.size) if rank != root]
    direct = flat.size * len(others) <= DIRECT_BYTES
    parts = [flat] * len(others) if direct else split(flat, len(others))
    shares = dict(zip(others, parts, strict=True))
    if transport.rank == root:
        transport.swap(shares, {})
        return
    mine = shares.pop(transport.rank)
    transport.swap({}, {root: mine})
    if not direct:
        transport.swap(dict.fromkeys(shares, mine), shares)
