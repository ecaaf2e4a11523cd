"""Measuring how fast a group's links are."""

import time

import numpy as np

from thinwire._kernels.device import Device
from thinwire._kernels.dtypes import BYTE, Array
from thinwire.collectives.transport import Transport

_TRIES = 3


def least(transport: Transport, values: Array) -> Array:
    """The least of all ranks' `values`, one by one."""
    everyones = np.frombuffer(transport.gather(values.astype(float).tobytes()))
    return everyones.reshape(transport.size, *values.shape).min(0)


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

    tries = np.array([[seconds(1), seconds(nbytes)] for _ in range(_TRIES)])
    # In a try the slowest rank counts. Other work only ever slows one down, so the best counts.
    latency, total = (-least(transport, -tries)).min(0)
    return float(nbytes / max(total - latency, total / 10))
