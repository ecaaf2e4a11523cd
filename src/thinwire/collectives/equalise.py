"""Giving all ranks the first one's arrays, by sending only those that differ."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import xxhash

from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import Array, Buffer
from thinwire.arrays.interop import dtype_of
from thinwire.collectives.transport import Transport, as_bytes


def digests_of(buffers: Iterable[Buffer]) -> bytes:
    """Eight bytes for each."""
    return b"".join(xxhash.xxh3_64_digest(_on_host(each).data) for each in buffers)


def _on_host(buffer: Buffer) -> Array:
    return as_bytes(device_of(buffer).download(buffer))


def equalise(
    transport: Transport, homes: Sequence[Sequence[int]], buffers: Sequence[Buffer]
) -> None:
    """`homes` lists the ranks of each machine. What differs crosses to each machine once."""
    digests = digests_of(buffers)
    wholes = transport.gather(whole := xxhash.xxh3_64_digest(digests))
    if wholes == whole * transport.size:
        return
    rows = np.frombuffer(transport.gather(digests), np.uint64).reshape(transport.size, -1)
    differing = [*itertools.compress(buffers, (rows != rows[0]).any(0))]
    own = [*map(_on_host, differing)]
    message, home = np.concatenate(own), next(each for each in homes if transport.rank in each)
    for first, *others in [each[0] for each in homes], home:
        if transport.rank == first:
            transport.start(dict.fromkeys(others, message), {})()
        elif transport.rank in others:
            transport.start({}, {first: message})()
    parts = np.split(message, np.cumsum([*map(len, own)])[:-1])
    for buffer, part in zip(differing, parts, strict=True):
        buffer[...] = device_of(buffer).put(part.view(dtype_of(buffer)))
