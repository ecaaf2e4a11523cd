"""Telling whether buffers are the same, without sending them."""

from collections.abc import Iterable

import xxhash

from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import Buffer
from thinwire.collectives.transport import as_bytes


def digests_of(buffers: Iterable[Buffer]) -> bytes:
    """Eight bytes for each."""
    on_host = (as_bytes(device_of(each).download(each)) for each in buffers)
    return b"".join(xxhash.xxh3_64_digest(each.data) for each in on_host)
