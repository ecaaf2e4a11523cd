"""Carrying Trickle's messages between machines while they compute.

One rank of each machine sends its message to one of every other, and passes on what arrives. So
no machine has to answer another: a message that has been started arrives, whatever its sender does.
"""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from thinwire._kernels.dtypes import BYTE, Array
from thinwire.collectives.transport import Transport, Wait


class Courier:
    """`homes` lists the ranks of each machine."""

    def __init__(self, transport: Transport, homes: Sequence[Sequence[int]]) -> None:
        self._transport, self.machines = transport, len(homes)
        self.machine = next(i for i, home in enumerate(homes) if transport.rank in home)
        self._first, *self._neighbours = homes[self.machine]
        self.sends = transport.rank == self._first
        others = [*range(self.machine + 1, len(homes)), *range(self.machine)]
        self._peers = {homes[machine][0]: machine for machine in others}
        # Only a thread can tell when messages arrive. It also sees the last ones off at exit.
        self._waiter = ThreadPoolExecutor(1, "thinwire-courier")
        self._arrival: Future[float] | None = None
        self._messages = np.empty((len(homes), 0), BYTE)
        self._is_collected = False
        self.bytes_sent, self.transfer_seconds = 0, 0.0

    def start(self, message: Array | None, nbytes: int) -> None:
        """Only the rank that `sends` has a message."""
        self._messages = messages = np.empty((self.machines, nbytes), BYTE)
        self._is_collected = False
        if message is not None:
            messages[self.machine] = message
            sends = dict.fromkeys(self._peers, messages[self.machine])
            receives = {peer: messages[machine] for peer, machine in self._peers.items()}
            began, wait = time.perf_counter(), self._transport.start_aside(sends, receives)
            self._arrival = self._waiter.submit(_seconds_until, wait, began)
            self.bytes_sent += nbytes * len(sends)

    def hold(self, messages: Array | None) -> None:
        """Take these for what has arrived, in place of what is in flight."""
        self.arrived()
        self._arrival, self.transfer_seconds, self._is_collected = None, 0.0, False
        if messages is not None:
            self._messages = messages

    def arrived(self) -> Array:
        """Wait for all machines' messages. Only the rank that `sends` has them before `collect`."""
        if self._arrival:
            self.transfer_seconds = self._arrival.result()
        return self._messages

    def collect(self) -> Array:
        """All machines' messages, a row each. All ranks of a machine must call this."""
        messages = self.arrived()
        if self._is_collected:
            return messages
        self._is_collected = True
        if not self.sends:
            self._transport.swap({}, {self._first: messages.ravel()})
        elif self._neighbours:
            self._transport.swap(dict.fromkeys(self._neighbours, messages.ravel()), {})
        return messages

    def gather(self, own: Array) -> Array:
        """Each rank's, at once."""
        joined = self._transport.gather(own.tobytes())
        return np.frombuffer(joined, own.dtype).reshape(self._transport.size, *own.shape)


def _seconds_until(wait: Wait, began: float) -> float:
    wait()
    return time.perf_counter() - began
