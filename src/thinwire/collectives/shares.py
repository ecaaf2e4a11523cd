"""Moving a flat array in equal shares, so that no rank sends more than twice its size."""

from collections.abc import Sequence

from thinwire._kernels.dtypes import Array
from thinwire.collectives.transport import Transport, Wait, as_bytes

# Up to this many bytes in all, saving a round is worth sending the whole array to every rank.
DIRECT_BYTES = 1 << 15


def split(flat: Array, ranks: int) -> list[Array]:
    """One view of `flat` per rank."""
    return [flat[len(flat) * i // ranks : len(flat) * (i + 1) // ranks] for i in range(ranks)]


def start_scattering(transport: Transport, flat: Array, parts: Sequence[Array]) -> Wait:
    """Send each peer its share of `flat`, and fill its entry of `parts` with what it sends."""
    shares, peers = split(flat, transport.size), transport.peers
    sends = {peer: as_bytes(shares[peer]) for peer in peers}
    return transport.start(sends, {peer: as_bytes(parts[peer]) for peer in peers})


def start_gathering(transport: Transport, flat: Array) -> Wait:
    """Complete `flat`, in which each rank has filled its own share."""
    shares, peers = list(map(as_bytes, split(flat, transport.size))), transport.peers
    own = shares[transport.rank]
    return transport.start(dict.fromkeys(peers, own), {peer: shares[peer] for peer in peers})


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
