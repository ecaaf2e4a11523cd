"""Threads that keep asking the coordinator who is there, and hold a meeting for each answer."""

import logging
import threading
import time
from collections.abc import Callable, Set
from typing import Any, Protocol

from thinwire.collectives.elastic.lanes import SILENCE
from thinwire.collectives.elastic.meeting import Kind, View
from thinwire.collectives.elastic.rounds import Rounds
from thinwire.errors import PeerError

_ASKING, _TICK = 0.25, 0.1  # seconds between
_LATENESS = 0.7  # seconds for which a worker may be left out, if its connections are whole
_BREATH = 0.02  # seconds, so that those who have just missed an answer are in the next
_GOODBYE = 3.0  # seconds for the others to confirm it
_FIRST_COMPLAINT = 20.0  # seconds
_log = logging.getLogger("thinwire")


class Coordinator(Protocol):
    """What cannot be reached raises RuntimeError or TimeoutError, within seconds."""

    name: str  # of this worker, and of no other now or later

    def beat(self) -> None:
        """Say that this worker lives."""

    def ask(self, attempt: int) -> tuple[int, View]:
        """Wait for the living to ask too. The view has the greatest of their attempts.

        The number changes whenever an answer has other workers than the one before.
        """

    def hasten(self, unreachable: Set[str], gone: Set[str]) -> None:
        """Spare `ask` the wait for those who are gone, or of whom that can be made sure."""

    def connect(self, view: View) -> Any:
        """A gloo process group of its workers."""

    def close(self) -> None: ...


class Membership:
    def __init__(self, coordinator: Coordinator, rounds: Rounds, timeout: float) -> None:
        self._coordinator, self.rounds, self._timeout = coordinator, rounds, timeout
        self._view: View | None = None
        self._answer: tuple[int, View] | None = None
        self._has_repeated = self._is_closed = False
        self._missed: dict[str, float] = {}  # since when the answers have left them out
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        with self.rounds.changed:
            self._spawn(self._repeat, self._coordinator.beat, lambda: False, _ASKING)
            self._spawn(self._repeat, self._ask, self._should_ask_soon, _ASKING)
            self._spawn(self._repeat, self._hasten, self._misses_workers, _ASKING)
            self._spawn(self._repeat, self._tick, lambda: False, _TICK)

    def _spawn(self, target: Callable[..., None], *arguments: Any) -> None:
        def run() -> None:
            try:
                target(*arguments)
            except Exception as error:
                self.rounds.failure = error

        thread = threading.Thread(target=run, name="thinwire-membership", daemon=True)
        thread.start()
        self._threads = [*(each for each in self._threads if each.is_alive()), thread]

    def _repeat(self, call: Callable[[], None], is_urgent: Callable[[], bool], gap: float) -> None:
        rounds = self.rounds
        while not (self._is_closed or rounds.failure):
            try:
                call()
            except (RuntimeError, TimeoutError):
                time.sleep(gap)
            with rounds.changed:
                rounds.changed.wait_for(lambda: self._is_closed or is_urgent(), gap)

    def _needs_meeting(self) -> bool:
        return not self._view or self.rounds.attempt > self._view.attempt

    def _tick(self) -> None:
        with self.rounds.changed:
            self.rounds.advance()

    def _should_ask_soon(self) -> bool:
        """All who got an answer must ask again together, or those who come last may be left out."""
        return (
            not (self._answer and self._has_repeated)
            or self.rounds.attempt > self._answer[1].attempt
        )

    def _misses_workers(self) -> bool:
        meeting = self.rounds.meeting
        return bool(meeting and (meeting.lost or meeting.gone) and self._needs_meeting())

    def _hasten(self) -> None:
        with self.rounds.changed:
            if not (self._misses_workers() and (meeting := self.rounds.meeting)):
                return
            unreachable, gone = {*meeting.lost}, {*meeting.gone}
        self._coordinator.hasten(unreachable, gone)
        time.sleep(_BREATH)

    def _ask(self) -> None:
        """A coordinator may leave out whoever asks late, so an answer counts once it repeats."""
        rounds = self.rounds
        time.sleep(_BREATH)
        numbered = _, answer = self._coordinator.ask(rounds.attempt)
        with rounds.changed:
            self._has_repeated, self._answer = numbered == self._answer, numbered
            rounds.attempt, view = max(rounds.attempt, answer.attempt), self._view
            lost = rounds.meeting.lost | rounds.meeting.gone if rounds.meeting else set()
            left_out = {*view.names} - {*answer.names} - lost if view else set()
            now = time.monotonic()
            self._missed = {name: self._missed.get(name, now) for name in left_out}
            is_too_soon = any(now - since < _LATENESS for since in self._missed.values())
            if answer == view or is_too_soon or self._is_closed:
                return
            if view and answer.attempt <= view.attempt:
                rounds.attempt = max(rounds.attempt, view.attempt + 1)
            elif self._has_repeated:
                self._view = answer
                self._end_meeting()
                rounds.holdup = f"not all of {', '.join(answer.names)} can reach each other"
                # Connecting cannot be broken off when a worker dies, so it has its own thread.
                self._spawn(self._connect, answer)

    def _connect(self, view: View) -> None:
        rounds = self.rounds
        try:
            group = self._coordinator.connect(view) if view.names[1:] else None
        except (RuntimeError, TimeoutError):
            with rounds.changed:
                if view is self._view:
                    rounds.attempt = max(rounds.attempt, view.attempt + 1)
            return
        with rounds.changed:
            if view is self._view and not self._is_closed:
                rounds.open(view, group)

    def _end_meeting(self) -> None:
        if self.rounds.meeting:
            self._threads.append(self.rounds.meeting.end())
        self.rounds.meeting = None
        self.rounds.changed.notify_all()

    def wait(self, is_over: Callable[[], object], meanwhile: Callable[[], None]) -> None:
        """For the training thread. It calls `is_over` with the lock, and `meanwhile` without.

        Among workers that answer, no wait is endless. So only time without them is limited.
        """
        rounds, since, has_complained = self.rounds, time.monotonic(), False
        while True:
            with rounds.changed:
                rounds.attend()
                if is_over():
                    return
                rounds.changed.wait(_TICK)
                if rounds.running and not (self._needs_meeting() or rounds.running.gone):
                    since = time.monotonic()
                holdup = rounds.holdup or "the coordinator has not said who is left"
            if (seconds := time.monotonic() - since) > self._timeout:
                raise PeerError(f"gave up after {self._timeout:g} s: {holdup}")
            if seconds > _FIRST_COMPLAINT and not has_complained:
                has_complained = True
                _log.warning("thinwire: waiting, as %s", holdup)
            meanwhile()

    def close(self) -> None:
        """Leave. No thread may be left to wake while Python exits, as that aborts the process."""
        try:
            self._say_goodbye()
        finally:
            with self.rounds.changed:
                self._end_meeting()
                self.rounds.failure = RuntimeError("this worker has left the job")
            deadline = time.monotonic() + SILENCE.total_seconds()
            for thread in self._threads:
                if thread is not threading.current_thread():
                    thread.join(max(deadline - time.monotonic(), 0))
            self._coordinator.close()

    def _say_goodbye(self) -> None:
        """Closing a socket can discard what it has yet to deliver, such as the last round."""
        with self.rounds.changed:
            self._is_closed = True
            if meeting := self.rounds.running:
                meeting.send(Kind.GOODBYE, meeting.peers)

                def has_heard(peer: str) -> bool:
                    has_answered = len(meeting.inbox[Kind.ECHO, peer]) > 1
                    return has_answered or peer in meeting.gone | meeting.lost

                self.rounds.changed.wait_for(lambda: all(map(has_heard, meeting.peers)), _GOODBYE)
