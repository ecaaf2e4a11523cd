"""One worker's part in Trickle, where exchanges are rounds.

The shared point and the pace follow from the committed rounds alone. A message is taken from the
lead only when it lands, so one that is lost with its round is still owed.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from thinwire._kernels.dtypes import Array, Buffer
from thinwire.codecs.trickle import Trickle
from thinwire.collectives.elastic.history import Round
from thinwire.collectives.elastic.rounds import Rounds
from thinwire.collectives.trickle.lead import (
    CATCHING_UP,
    ENOUGH_BITS,
    PLAIN_MEAN,
    Lead,
    Outgoing,
    bounds_of,
    check_fit,
    copies,
)
from thinwire.collectives.trickle.pace import Pace, Pacer
from thinwire.collectives.trickle.shared_point import Landing, Rule

_ENVELOPE = struct.Struct("<dI?")  # a message's pace, and whether it is for the plain mean
# A worker on its own lets the shared point follow its weights exactly. But until as many bits have
# landed, it goes on with thin messages, as one that returns needs only those.
_ALONE = Pace(32, 16)
_MEASURED = struct.Struct("<Q")  # the round after which a resting worker measured its bounds
# The last worker to stop takes no more. If all took longer, the point has outgrown their bounds.
_ROUNDS_TO_REST = 3


class ElasticReplica(Lead):
    def __init__(self, settings: Trickle, rounds: Rounds, weights: Sequence[Buffer]) -> None:
        super().__init__(settings, weights, peers=1)
        self._rounds, self.is_running = rounds, True
        self._catches_up, self._thin_until = False, 0.0
        self.syncs = 0  # how often all have come to rest
        self.attached: Array | None = None  # by the first sender, the last time
        self.bounds: Array | None = None  # of each sender's weights, the last time
        self._own_bounds = b""

    def exchange(self, weights: Sequence[Buffer], sends: bool, attached: bytes | None) -> None:
        """Land what has been committed, and start the next message if that is possible.

        A worker that rests has something `attached`, and sends no more once all do.
        """
        rounds, syncs = self._rounds, self.syncs
        with rounds.changed:
            committed, seed = rounds.history.take(), rounds.history.head.rounds + 1
            meeting, seconds = rounds.running if rounds.may_speak else None, rounds.seconds
        landing, rule = self._all_but_last(weights, committed)
        if not (sends and meeting) or (attached is not None and self.syncs > syncs):
            if landing:
                self._move(weights, landing, rule._replace(kept=1), None)
            return
        self._pace, self.latency = self._next_pace(len(meeting.players)), meeting.round_trip
        news = attached is not None, self._step_seconds(), seconds
        message = self._move(weights, landing, rule, Outgoing(self._pace.bits, seed, *news))
        rest = b"" if attached is None else self._own_bounds + attached
        parts = _ENVELOPE.pack(*self._pace, self._catches_up), message, rest
        with rounds.changed:
            if rounds.meeting is meeting:
                rounds.speak(self._steps, parts)
        self._begin_period()

    def land_early(self, weights: Sequence[Buffer]) -> None:
        """Move the weights now, so that the exchange that is due only sends."""
        with self._rounds.changed:
            committed = self._rounds.history.take()
        self._end_period()
        self._move(weights, *self._all_but_last(weights, committed), None)

    def _all_but_last(
        self, weights: Sequence[Buffer], committed: Sequence[Round]
    ) -> tuple[Landing | None, Rule]:
        """Land these, and say how the last one is to."""
        landing, rule = None, PLAIN_MEAN
        for each in committed:
            if landing:
                self._move(weights, landing, rule._replace(kept=1), None)
            landing, rule = self._read(each)
        return landing, rule

    def prepare_rest(self, weights: Sequence[Buffer]) -> None:
        measured = _MEASURED.pack(self._rounds.history.landed.rounds)
        self._own_bounds, self.attached = measured + bounds_of(weights).tobytes(), None

    def _next_pace(self, workers: int) -> Pace:
        if self._catches_up:
            return CATCHING_UP
        if workers == 1 and self.landed_bits >= self._thin_until:
            return _ALONE._replace(every=self._settings.every or _ALONE.every)
        return self.pacer.pace

    def _read(self, committed: Round) -> tuple[Landing, Rule]:
        senders, messages = [*committed.messages], [*committed.messages.values()]
        bits, every, is_plain = _ENVELOPE.unpack_from(messages[0].data)
        end = _ENVELOPE.size + self.point.format(bits).nbytes
        rows = np.stack([each[_ENVELOPE.size : end] for each in messages])
        own = senders.index(self._rounds.name) if self._rounds.name in senders else None
        landing = Landing(rows, own, bits, committed.after.rounds)
        all_rest = self._take_in(landing, senders, is_timed=committed.workers > 1)
        if committed.workers > 1:
            self._thin_until = self.landed_bits + _ALONE.bits
            if self.pacer.peers != committed.workers - 1:
                self.pacer.regroup(committed.workers - 1)
        self._catches_up = all_rest and not is_plain and self.landed_bits < ENOUGH_BITS
        if all_rest and not self._catches_up:
            start = end + _MEASURED.size
            stop = start + 16 * len(self.point.values)
            self.syncs, self.attached, self.bounds = self.syncs + 1, messages[0][stop:], None
            measured = (_MEASURED.unpack_from(each.data, end)[0] for each in messages)
            if any(0 <= committed.after.rounds - each <= _ROUNDS_TO_REST for each in measured):
                bounds = np.stack([each[start:stop] for each in messages]).view("<f8")
                self.bounds = bounds.reshape(len(messages), -1, 2)
        rule = Rule.of(Pace(bits, every), len(senders), self._settings)
        return landing, PLAIN_MEAN if is_plain else rule

    def shared_state(self) -> dict[str, Any]:
        """What is the same on all workers at a mark, beside the point's values."""
        return {
            "velocity": copies(self.point.velocity),
            "pacer": self.pacer.state(),
            "landed bits": self.landed_bits,
            "catches up": self._catches_up,
            "syncs": self.syncs,
            "bounds": self.bounds,
        }

    def load_shared_state(self, state: Mapping[str, Any]) -> None:
        check_fit(state["velocity"], self.point.velocity)
        pacer = Pacer.from_state(self._settings, state["pacer"])
        self.landed_bits, self._catches_up = float(state["landed bits"]), bool(state["catches up"])
        self.pacer, self._pace, self.syncs = pacer, pacer.pace, int(state["syncs"])
        self.bounds = state["bounds"]
        self.point.set_velocity(state["velocity"])

    def drop_lead(self, weights: Sequence[Buffer]) -> None:
        self._aside = None
        self.show_point(weights)
        self._aside = None
        self._begin_period()

    def state_dict(self) -> dict[str, Any]:
        own = {"point": copies(self.point.values), "aside": self._aside and copies(self._aside)}
        return self.shared_state() | own | {"shown": self._shown}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A state that does not fit raises, and changes nothing."""
        check_fit(state["point"], self.point.values)
        check_fit(state["aside"] or state["point"], self.point.values)
        self.load_shared_state(state)
        self.point.move_to(state["point"])
        self._aside, self._shown = state["aside"] and copies(state["aside"]), str(state["shown"])
