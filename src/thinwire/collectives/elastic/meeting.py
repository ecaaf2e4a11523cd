"""The connections among one set of workers, and what has arrived on them."""

import enum
import functools
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from thinwire._kernels.dtypes import Array
from thinwire.collectives.elastic.lanes import Lane, cut, framed
from thinwire.collectives.elastic.standings import Standing, Verdict


class View(NamedTuple):
    """Who is there, according to the coordinator. Each view has a meeting of its own."""

    attempt: int  # workers raise it for each new meeting
    names: tuple[str, ...]
    store: str


class Kind(enum.IntEnum):
    STANDING = enum.auto()
    ECHO = enum.auto()  # the answer to a standing, or to a goodbye
    MESSAGE = enum.auto()  # of a round; empty from a worker that is catching up
    PREPARED = enum.auto()
    PAYLOAD = enum.auto()  # of an engine
    REQUEST = enum.auto()
    STATE = enum.auto()
    GOODBYE = enum.auto()


class Meeting:
    """It changes only under its owner's lock. `deliver` gets None where a connection has broken."""

    def __init__(
        self,
        view: View,
        name: str,
        group: Any,
        deliver: Callable[["Meeting", str, Array | None], None],
        sent: Counter[Kind],
    ) -> None:
        self.view, self._group, self._sent = view, group, sent
        self._ranks = {each: rank for rank, each in enumerate(view.names) if each != name}
        self.peers = [*self._ranks]
        # A state has a lane of its own, so that rounds need not wait for it.
        self._lanes = {
            (peer, is_bulk): Lane(group, rank, is_bulk, functools.partial(deliver, self, peer))
            for peer, rank in self._ranks.items()
            for is_bulk in (False, True)
        }
        self.threads = [thread for lane in self._lanes.values() for thread in lane.threads]
        self.inbox: defaultdict[tuple[Kind, str], deque[Array]] = defaultdict(deque)
        self.standings: dict[str, Standing] = {}
        self.verdict: Verdict | None = None
        self.players: list[str] = []  # once it runs
        self.gone: set[str] = set()  # who have said goodbye
        self.lost: set[str] = set()  # whose connections have broken
        self.began, self.round_trip = time.monotonic(), 0.0
        self.has_spoken = self.is_held = False  # in the present round
        self.spoke_at = 0.0
        self.passed_bytes = 0  # of rounds that have arrived beside a state
        for thread in self.threads:
            thread.start()

    def send(self, kind: Kind, peers: Iterable[str], *parts: Any) -> None:
        if others := [each for each in peers if each in self._ranks]:
            frame = framed(bytes([kind]), *parts)
            for peer in others:
                self._lanes[peer, kind is Kind.STATE].send(frame)
            self._sent[kind] += len(frame) * len(others)

    @property
    def arriving_state(self) -> int:
        """Bytes so far."""
        return sum(self._lanes[peer, True].arrived for peer in self.peers)

    def have_all_sent(self, kind: Kind, senders: Iterable[str]) -> bool:
        return all(self.inbox[kind, each] for each in senders)

    def end(self) -> threading.Thread:
        """The thread that is returned outlives all of the meeting's."""

        def close() -> None:
            for lane in self._lanes.values():
                lane.send(None)
            cut(self._group, self._ranks.values())
            for thread in self.threads:
                thread.join()
            # The lanes refer to this meeting, and a cycle would keep the sockets open.
            self._lanes.clear()
            self._group = None

        (closer := threading.Thread(target=close, name="thinwire-closer", daemon=True)).start()
        return closer
