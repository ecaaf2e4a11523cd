"""Rounds of messages that count on all workers or on none.

1. Each player sends its message to all others.
2. One that has them all has *prepared* the round, and tells all others.
3. One that has heard that from all *commits* it.

A meeting ends when the workers change, and the next begins by settling the unfinished round.
Whichever thread brings news takes all this further, so it goes on while the worker computes.
"""

import logging
import struct
import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from thinwire._kernels.dtypes import BYTE, Array
from thinwire.collectives.elastic.history import History, Mark, Round
from thinwire.collectives.elastic.meeting import Kind, Meeting, View
from thinwire.collectives.elastic.standings import Standing, Verdict, decide
from thinwire.errors import PeerError

_STEPS = struct.Struct("<Q")  # that a message stands for
_log = logging.getLogger("thinwire")


class Terms(NamedTuple):
    job: dict[str, str]
    min_workers: int
    patience: float  # seconds
    passes: bool  # whether rounds go on while a worker catches up


class Rounds:
    """Callers hold `changed`, which is notified of all news."""

    def __init__(self, name: str, terms: Terms, history: History) -> None:
        self.name, self.terms, self.history = name, terms, history
        self.changed = threading.Condition()
        self.meeting: Meeting | None = None
        self.attempt = 0  # that the next view should at least have
        self.is_active = self._is_away = False
        self._is_attended = False
        self.workers: list[str] = []  # of the latest meeting
        self.holdup = "the coordinator has not answered"  # while none runs
        self.failure: Exception | None = None
        self.sent: Counter[Kind] = Counter()
        self.seconds = 0.0  # of the latest round, or 0 if they say nothing of the link
        self.gift: Array | None = None
        self._company: set[str] = set()  # of the latest that ran
        self._gone: set[str] = set()
        self._doubted_since: float | None = None
        self._awaited_since: float | None = None

    @property
    def running(self) -> Meeting | None:
        return self.meeting if self.meeting and self.meeting.players else None

    @property
    def may_speak(self) -> bool:
        return bool(self.running and self.is_active and not self.running.has_spoken)

    def open(self, view: View, group: Any) -> None:
        history, company = self.history, len(self._company - self._gone)
        self.meeting = meeting = Meeting(view, self.name, group, self._deliver, self.sent)
        marks = history.head, history.prepared and history.prepared.after
        held = history.head if history.is_whole else history.landed
        own = Standing(self.terms.job, *marks, held, self.is_active, self._is_away, company)
        meeting.standings[self.name] = own
        meeting.send(Kind.STANDING, meeting.peers, bytes(own))
        self.advance()

    def ask_for_meeting(self) -> None:
        if self.meeting:
            self.attempt = max(self.attempt, self.meeting.view.attempt + 1)
            self.changed.notify_all()

    def attend(self) -> None:
        """The training thread is there until it looks away. Raise what it cannot get past."""
        self._is_attended, self._is_away = True, False
        if self.meeting and self.meeting.standings[self.name].is_away:
            self.ask_for_meeting()
        if self.failure:
            raise self.failure

    def look_away(self) -> None:
        self._is_attended, self._awaited_since = False, None

    def speak(self, steps: int, parts: Sequence[Any], holds: bool = False) -> None:
        """If it `holds`, the round is not prepared until the meeting's `is_held` is cleared."""
        assert self.meeting
        self.meeting.is_held = holds
        self._say(self.meeting, b"".join([_STEPS.pack(steps), *parts]))
        self.advance()

    def _say(self, meeting: Meeting, message: bytes) -> None:
        meeting.send(Kind.MESSAGE, meeting.players, message)
        meeting.inbox[Kind.MESSAGE, self.name].append(np.frombuffer(message, BYTE))
        meeting.has_spoken, meeting.spoke_at = True, time.monotonic()

    def _deliver(self, meeting: Meeting, peer: str, frame: Array | None) -> None:
        with self.changed:
            if meeting is not self.meeting:
                return
            if frame is None:
                meeting.lost.add(peer)
                if peer not in meeting.gone:
                    self.holdup = f"the connection to {peer} has broken"
                    self.ask_for_meeting()
            elif (kind := Kind(frame[0])) is Kind.STANDING:
                meeting.standings[peer] = Standing.read(frame[1:].tobytes())
                meeting.send(Kind.ECHO, [peer])
            elif kind is Kind.GOODBYE:
                meeting.gone.add(peer)
                self._gone.add(peer)
                meeting.send(Kind.ECHO, [peer])
            elif kind is Kind.STATE:
                self.gift = frame[1:]
            else:
                meeting.inbox[kind, peer].append(frame[1:])
                if kind is Kind.ECHO:
                    meeting.round_trip = time.monotonic() - meeting.began
            self.advance()

    def advance(self) -> None:
        """Call it several times a second too, as some things follow from time alone."""
        if (meeting := self.meeting) and (meeting.players or self._begin(meeting)):
            while self._finish_round(meeting):
                pass
        self.changed.notify_all()

    def _begin(self, meeting: Meeting) -> bool:
        if len(meeting.standings) < len(meeting.view.names):
            return False
        if not meeting.verdict:
            meeting.verdict = decide({name: meeting.standings[name] for name in meeting.view.names})
            if self.name in meeting.verdict.players:
                self._note_workers(meeting.verdict.players)
        self.holdup = self._reason_to_wait(verdict := meeting.verdict)
        if self.holdup:
            return False
        self.history.follow(verdict.head)
        self.is_active, self.seconds = self.name in verdict.donors, 0.0
        meeting.players, self._doubted_since = verdict.players, None
        self._company, self._gone = {*verdict.players}, set()
        return True

    def _reason_to_wait(self, verdict: Verdict) -> str:
        job, min_workers, patience, _ = self.terms
        if verdict.job != job:
            what = next(key for key in job if job[key] != verdict.job.get(key))
            self.failure = PeerError(
                f"this worker differs from the running job in its {what}: "
                f"{job[what]} here, and {verdict.job.get(what)} there"
            )
        if verdict.doubt:
            self._doubted_since = self._doubted_since or time.monotonic()
            if time.monotonic() - self._doubted_since < patience:
                return verdict.doubt
            if verdict.is_lost and self.history.head.work:
                self.failure = PeerError(f"{verdict.doubt}; start again from a checkpoint")
            if verdict.is_lost:
                return verdict.doubt
        if self.name not in verdict.players:
            return "this worker has been away"
        if len(verdict.players) < min_workers:
            return f"{len(verdict.players)} of at least {min_workers} workers are there"
        return "" if verdict.donors else "the workers that hold the state are busy"

    def _note_workers(self, workers: list[str]) -> None:
        before, self.workers = self.workers, workers
        for name in [*before, *workers]:
            if (name in before) != (name in workers):
                is_lost = name in before and name not in self._gone
                change = "is lost" if is_lost else "has left" if name in before else "takes part"
                level = logging.WARNING if is_lost else logging.INFO
                _log.log(level, "thinwire: worker %s %s; %d in all", name, change, len(workers))

    def _finish_round(self, meeting: Meeting) -> bool:
        history, players, inbox = self.history, meeting.players, meeting.inbox
        if not meeting.has_spoken:
            self._answer_for_absent_thread(meeting)
        elif not (history.prepared or meeting.have_all_sent(Kind.MESSAGE, meeting.gone)):
            self.ask_for_meeting()
        if not (history.prepared or meeting.is_held) and meeting.have_all_sent(
            Kind.MESSAGE, players
        ):
            said = {name: inbox[Kind.MESSAGE, name].popleft() for name in players}
            history.prepared = _round(history.head, meeting.view, said)
            meeting.send(Kind.PREPARED, players)
        others = [name for name in players if name != self.name]
        if not ((done := history.prepared) and meeting.have_all_sent(Kind.PREPARED, others)):
            return False
        for name in others:
            inbox[Kind.PREPARED, name].popleft()
        history.commit()
        self.seconds = (time.monotonic() - meeting.spoke_at) * (len(done.messages) == done.workers)
        meeting.passed_bytes = (meeting.passed_bytes + done.nbytes) * bool(meeting.arriving_state)
        meeting.has_spoken = False
        return True

    def _answer_for_absent_thread(self, meeting: Meeting) -> None:
        """Once others wait, pass while catching up, and stand down if training has stalled."""
        waiting = (meeting.inbox[Kind.MESSAGE, name] for name in meeting.players)
        if not any(each and len(each[0]) for each in waiting):
            return
        self._awaited_since = self._awaited_since or time.monotonic()
        # A state gets at least half of the link, or the rounds would pile up behind it.
        is_state_behind = 0 < meeting.arriving_state < meeting.passed_bytes
        if not self._is_attended and time.monotonic() - self._awaited_since > self.terms.patience:
            self._is_away = True
            self.ask_for_meeting()
        elif self.terms.passes and not (self.is_active or is_state_behind):
            self._say(meeting, b"")


def _round(before: Mark, view: View, said: dict[str, Array]) -> Round:
    messages = {name: each for name, each in said.items() if len(each)}
    work = before.work + sum(_STEPS.unpack_from(each.data)[0] for each in messages.values())
    # Each meeting has one round after a mark, so its contents need not be read.
    digest = xxhash.xxh3_64_hexdigest(repr([before.digest, *view]).encode())
    contents = {name: each[_STEPS.size :] for name, each in messages.items()}
    return Round(before, Mark(work, before.rounds + 1, digest), len(said), contents)
