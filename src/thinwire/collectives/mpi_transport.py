"""Messages over MPI.

MPI has no time limits, moves large messages only while it is being called, and does not report a
rank that ends early. So requests are polled, a thread keeps them moving meanwhile, and a rank that
leaves says goodbye with its counts of messages, from which its peers see what will never come.
"""

import atexit
import ctypes
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from mpi4py import MPI
from mpi4py.run import set_abort_status

from thinwire._kernels.dtypes import Array
from thinwire.collectives.agreement import name_ranks
from thinwire.collectives.transport import LONGEST_PIECE, Transport, Wait, check_timeout
from thinwire.errors import PeerError

_DATA_TAG, _GOODBYE_TAG = 0, 1
_SENT, _RECEIVED, _GATHERED = range(3)  # the columns of a goodbye
_EAGER_POLLS, _EAGER_SECONDS, _NAP_SECONDS = 32, 0.02, 0.0002

# Requests that MPI may yet act on, with their buffers. It finalizes after Python has cleared its
# modules, so the list is made immortal.
_unfinished: list[list[MPI.Request]] = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_unfinished))


def _abort_after_uncaught_error() -> None:
    """MPI's exit waits for all ranks, and so for ever for the one that did not answer."""
    set_abort_status(getattr(sys, "last_value", None))


def _poll(done: Callable[[], bool], timeout: float, check: Callable[[], None]) -> None:
    """Wait until `done`, calling `check` now and then. A long wait leaves the core to others."""
    start = time.monotonic()
    while True:
        for _ in range(_EAGER_POLLS):
            if done():
                return
            os.sched_yield()
        check()
        if (waited := time.monotonic() - start) > timeout:
            atexit.register(_abort_after_uncaught_error)
            raise PeerError(f"a rank died or did not answer within {timeout:g} s")
        if waited > _EAGER_SECONDS:
            time.sleep(_NAP_SECONDS)


class _Channel:
    """A communicator of our own, and what has to outlive the transport for its goodbye."""

    def __init__(self, comm: Any) -> None:
        self.comm = comm
        self.under_way: dict[int, list[MPI.Request]] = {}
        self.failure: str | None = None
        self.gathered = 0
        self.counts = np.zeros((comm.size, 3), np.int64)
        self._their_counts = np.zeros_like(self.counts)
        self._goodbyes = {
            peer: comm.Irecv(self._their_counts[peer], peer, _GOODBYE_TAG)
            for peer in range(comm.size)
            if peer != comm.rank
        }

    def check_peers(self, needs: list[tuple[int, int, int]]) -> None:
        """Each need is (peer, column, count): the count that the peer must reach in that column."""
        gone = {
            peer
            for peer, column, count in needs
            if self._goodbyes[peer].Test() and self._their_counts[peer, column] < count
        }
        if gone:
            raise PeerError(f"{name_ranks(sorted(gone))} left the group")

    def close(self, reason: str = "it was closed") -> None:
        """Say goodbye, without waiting for anyone."""
        with _progress.lock:
            if self.failure:
                return
            self.failure = reason
            _progress.channels.discard(self)
        self.counts[:, _GATHERED] = self.gathered
        ours = [self.comm.Isend(self.counts[peer], peer, _GOODBYE_TAG) for peer in self._goodbyes]
        _unfinished.extend([ours, [*self._goodbyes.values()], *self.under_way.values()])
        self.comm.Free()


class _Progress:
    """The thread that calls into MPI while exchanges are under way and their owners compute."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # the garbage collector can close a channel at any time
        self.channels: set[_Channel] = set()
        self.wanted = threading.Event()
        if MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            threading.Thread(target=self._serve, name="thinwire MPI", daemon=True).start()
        # An explicit MPI.Finalize() deletes this attribute first; mpi4py's own comes too late.
        key = MPI.Comm.Create_keyval(delete_fn=lambda *_: self._close_all())
        MPI.COMM_SELF.Set_attr(key, True)
        atexit.register(self._close_all)
        os.register_at_fork(after_in_child=self._disown)

    def _serve(self) -> None:
        while self.wanted.wait():
            self.wanted.clear()
            while self._nudge():
                time.sleep(_NAP_SECONDS)

    def _nudge(self) -> bool:
        with self.lock:
            busy = [channel for channel in list(self.channels) if channel.under_way]
            for channel in busy:
                if not channel.failure:
                    channel.comm.Iprobe(MPI.ANY_SOURCE, _GOODBYE_TAG)
        return bool(busy)

    def _close_all(self) -> None:
        for channel in list(self.channels):
            channel.close("MPI has been finalized")

    def _disown(self) -> None:
        """A forked child, such as a data loader's, must not say goodbye for its parent."""
        self.lock = threading.RLock()
        for channel in self.channels:
            channel.failure = "it belongs to the parent process"


_progress = _Progress()


class MpiTransport(Transport):
    """One rank's end of a duplicate of `comm`, which the caller's own messages cannot reach."""

    takes_short_messages = True

    def __init__(self, comm: Any, timeout: float | None) -> None:
        comm = MPI.COMM_WORLD if comm is None else comm
        if isinstance(comm, MPI.Comm) and comm == MPI.COMM_NULL:
            raise ValueError("this rank is not a member of the communicator: it is COMM_NULL")
        if not isinstance(comm, MPI.Comm) or comm.Is_inter():
            raise TypeError(f"expected an MPI intracommunicator, not {type(comm).__name__}")
        self.rank, self.size, self._timeout = comm.rank, comm.size, check_timeout(timeout)
        with _progress.lock:
            for requests in [each for each in _unfinished if MPI.Request.Testall(each)]:
                _unfinished.remove(requests)
        duplicate, request = comm.Idup()
        _poll(request.Test, self._timeout, lambda: None)
        self._channel = channel = _Channel(duplicate)
        _progress.channels.add(channel)
        weakref.finalize(self, channel.close)

    def start(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> Wait:
        wait = self._post(sends, receives)
        _progress.wanted.set()
        return wait

    def swap(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> None:
        """The caller's polling moves the messages, so no thread is woken to compete with it."""
        self._post(sends, receives)()

    def _post(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> Wait:
        channel = self._usable_channel()
        requests: list[MPI.Request] = []
        needs = []
        for post, buffers, ours, theirs in (
            (channel.comm.Irecv, receives, _RECEIVED, _SENT),
            (channel.comm.Isend, sends, _SENT, _RECEIVED),
        ):
            for peer, buffer in buffers.items():
                for start in range(0, buffer.size, LONGEST_PIECE):
                    piece = buffer[start : start + LONGEST_PIECE]
                    requests.append(post((piece, MPI.BYTE), peer, _DATA_TAG))
                    channel.counts[peer, ours] += 1
                    needs.append((peer, theirs, channel.counts.item(peer, ours)))
        channel.under_way[id(requests)] = requests

        def wait() -> None:
            self._wait(requests, lambda: MPI.Request.Testall(requests), lambda: needs)
            channel.under_way.pop(id(requests), None)

        return wait

    def gather(self, message: bytes) -> bytearray:
        channel = self._usable_channel()
        joined = bytearray(len(message) * self.size)
        request = channel.comm.Iallgather(message, joined)
        self._wait([request], request.Test, self._gather_needs)
        channel.gathered += 1
        return joined

    def _gather_needs(self) -> list[tuple[int, int, int]]:
        return [(peer, _GATHERED, self._channel.gathered + 1) for peer in self.peers]

    def _usable_channel(self) -> _Channel:
        if self._channel.failure:
            raise PeerError(f"the group is broken: {self._channel.failure}")
        return self._channel

    def _wait(
        self,
        requests: list[MPI.Request],
        done: Callable[[], bool],
        needs: Callable[[], list[tuple[int, int, int]]],
    ) -> None:
        channel = self._usable_channel()
        try:
            _poll(done, self._timeout, lambda: channel.check_peers(needs()))
        except BaseException as error:
            _unfinished.append(requests)
            channel.close(str(error) or type(error).__name__)
            if isinstance(error, MPI.Exception):
                raise PeerError(f"MPI reports a failure: {error}") from None
            raise
