"""Ranks as threads of one process. A message is copied once, from its buffer to the receiver's."""

import threading
from collections import defaultdict, deque
from collections.abc import Mapping

from thinwire._kernels.dtypes import Array
from thinwire.collectives.agreement import name_ranks
from thinwire.collectives.transport import Transport, Wait
from thinwire.errors import PeerError


class _Exchange:
    """One rank's call to `start`. It changes only under the switchboard's lock."""

    def __init__(self, rank: int, peers: list[int]) -> None:
        self.rank = rank
        self.awaited = peers
        self.failure: str | None = None
        self.running = threading.Lock()  # held until it ends; an Event is several times slower
        if peers:
            self.running.acquire()

    def settle(self, peer: int, failure: str | None = None) -> None:
        self.failure = self.failure or failure
        self.awaited.remove(peer)
        if not self.awaited:
            self.running.release()


class Switchboard:
    """Pairs each send with its receive. Whichever is started second makes the copy."""

    def __init__(self, size: int, timeout: float) -> None:
        self.size = size
        self.timeout = min(timeout, threading.TIMEOUT_MAX)
        self._lock = threading.Lock()
        self.lent: list[object] = [None] * size
        self._gone: dict[int, str] = {}
        # By (source, destination). A queue holds either sends only or receives only.
        self._unpaired: dict[tuple[int, int], deque[tuple[_Exchange, Array]]] = defaultdict(deque)

    def post(
        self, rank: int, sends: Mapping[int, Array], receives: Mapping[int, Array]
    ) -> _Exchange:
        """Start an exchange."""
        mine = _Exchange(rank, [*sends, *receives])
        pairs = []
        with self._lock:
            if rank in self._gone:
                raise PeerError(f"the group is broken: {self._gone[rank]}")
            for sending, buffers in ((True, sends), (False, receives)):
                for peer, buffer in buffers.items():
                    queue = self._unpaired[(rank, peer) if sending else (peer, rank)]
                    if not buffer.size:
                        mine.settle(peer)
                    elif queue and queue[0][0].rank == peer:
                        theirs, other = queue.popleft()
                        pairs.append((theirs, *((buffer, other) if sending else (other, buffer))))
                    elif peer in self._gone:
                        mine.settle(peer, self._gone[peer])
                    else:
                        queue.append((mine, buffer))
        for theirs, source, destination in pairs:
            failure = None
            if source.size == destination.size:
                destination[:] = source
            else:
                failure = f"{source.size} bytes were sent where {destination.size} were expected"
            with self._lock:
                theirs.settle(rank, failure)
                mine.settle(theirs.rank, failure)
        return mine

    def wait(self, exchange: _Exchange) -> None:
        """Wait for an exchange. After a failure its rank is out of step, and so leaves."""
        if exchange.running.acquire(timeout=self.timeout):
            exchange.running.release()
        with self._lock:
            if exchange.awaited and not exchange.failure:
                late = name_ranks(sorted(set(exchange.awaited)))
                exchange.failure = f"{late} did not answer within {self.timeout:g} s"
        if exchange.failure:
            self.leave(exchange.rank, exchange.failure)
            raise PeerError(exchange.failure)

    def leave(self, rank: int, reason: str) -> None:
        """Fail all that waits for `rank`, now or later."""
        with self._lock:
            reason = self._gone.setdefault(rank, reason)
            for peer in range(self.size):
                for route in (rank, peer), (peer, rank):
                    queue = self._unpaired.get(route)
                    while queue and queue[0][0].rank == peer:
                        queue.popleft()[0].settle(rank, reason)


class ThreadTransport(Transport):
    """One rank's line to a `Switchboard`."""

    def __init__(self, switchboard: Switchboard, rank: int, machine: str | None) -> None:
        self.rank, self.size, self.machine = rank, switchboard.size, machine
        self._switchboard, self.lent = switchboard, switchboard.lent

    def start(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> Wait:
        exchange = self._switchboard.post(self.rank, sends, receives)
        return lambda: self._switchboard.wait(exchange)
