"""Measuring how fast a group's links are."""

import contextlib
import time
from collections.abc import Iterator

import numpy as np

from thinwire._kernels.device import Device
from thinwire._kernels.dtypes import BYTE, Array
from thinwire.collectives.transport import Transport

FAR = 0.005  # seconds; a shorter round trip is not worth allowing for
_TRIES = 3


def least(transport: Transport, values: Array) -> Array:
    """The least of all ranks' `values`, one by one."""
    everyones = np.frombuffer(transport.gather(values.astype(float).tobytes()))
    return everyones.reshape(transport.size, *values.shape).min(0)


@contextlib.contextmanager
def _with_handshakes(transport: Transport) -> Iterator[None]:
    """They bring the ranks together. Without them, one that comes late would time nothing."""
    receives_ahead, transport.receives_ahead = transport.receives_ahead, False
    try:
        yield
    finally:
        transport.receives_ahead = receives_ahead


def round_trip(transport: Transport, tries: int = _TRIES) -> float:
    """Seconds for all ranks to tell each other a byte, which over gloo is one round trip."""
    seconds = []
    with _with_handshakes(transport):
        for _ in range(1 + tries):  # the first brings them together
            began = time.perf_counter()
            transport.gather(b"\0")
            seconds.append(time.perf_counter() - began)
    return min(seconds[1:])


def link_speed(transport: Transport, device: Device, nbytes: int) -> float:
    """Bytes per second round a ring of all ranks, as in an all-reduce; the same on every rank."""
    after, before = transport.peers[0], transport.peers[-1]
    outgoing, incoming = device.zeros(nbytes, BYTE), device.empty(nbytes, BYTE)

    def seconds(size: int) -> float:
        transport.gather(b"\0")  # so that all start together
        began = time.perf_counter()
        transport.start_on(device, {after: outgoing[:size]}, {before: incoming[:size]})()
        device.download(incoming[:1])  # a GPU has only queued it
        return time.perf_counter() - began

    with _with_handshakes(transport):
        tries = np.array([[seconds(1), seconds(nbytes)] for _ in range(_TRIES)])
    # In a try the slowest rank counts. Other work only ever slows one down, so the best counts.
    latency, total = (-least(transport, -tries)).min(0)
    return float(nbytes / max(total - latency, total / 10))


def probe_bytes(nbytes: int) -> int:
    """What a rank sends in `link_speed`."""
    return _TRIES * nbytes
