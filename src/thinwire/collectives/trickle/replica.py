"""One machine's part in Trickle: when it exchanges, and how all come to rest.

Each exchange lands the messages of the one before, and starts the next. A machine that wants to
rest goes on exchanging without taking steps, until all have said so in the same exchange. So
machines may take different numbers of steps.

A script expects weights to move only in an optimizer's step, and may clamp or mask them after it.
So messages land at the end of that step if they can, and the next leave after the script's changes.
"""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from thinwire._kernels.dtypes import BYTE, Array, Buffer
from thinwire.codecs.trickle import LONGEST_PERIOD, Trickle
from thinwire.collectives.digests import digests_of
from thinwire.collectives.trickle.courier import Courier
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


class Replica(Lead):
    def __init__(self, settings: Trickle, courier: Courier, weights: Sequence[Buffer]) -> None:
        super().__init__(settings, weights, courier.machines - 1)
        self._courier = courier
        self._trail = 0  # a digest of where the point began, and of all messages taken in since
        self._restart()

    def _restart(self) -> None:
        self._pace, self._exchanges = self.pacer.pace, 0
        self._own: int | None = None  # which of the messages in flight is this machine's, if any
        self._has_landed = False  # whether they have moved the weights already
        self._begin_period()

    def begin(self, weights: Sequence[Buffer], landed_bits: float) -> None:
        """From weights and `landed_bits` that are the same on all machines."""
        digests = digests_of(weights)
        if self._aside is None:
            self.point.move_to(weights)
        else:  # at rest that is the point's own buffers, so the swap moves the point too
            self._swap_back(weights, digests)
        self.is_running, self.landed_bits = True, landed_bits
        self._trail = xxhash.xxh3_64_intdigest(digests)
        self._restart()

    def land_early(self, weights: Sequence[Buffer]) -> None:
        """Move the weights now, so that the exchange that is about to be due only sends."""
        if self._settings.overlap and not self._has_landed:
            self._end_period()
            self._move(weights, self._arrival(), self._rule(), None)
            self._has_landed = True

    def _rule(self) -> Rule:
        return Rule.of(self._pace, self._courier.machines, self._settings)

    def _arrival(self) -> Landing | None:
        if self._own is None:
            return None
        began, messages = time.perf_counter(), self._courier.collect()
        self.waiting_seconds += time.perf_counter() - began
        return Landing(messages, self._own, self._pace.bits, self._exchanges)

    def exchange(self, weights: Sequence[Buffer], rests: bool = False) -> None:
        self._advance(weights, (rests, self._step_seconds()))
        if not self._settings.overlap and self.is_running:
            self._advance(weights)
        self._begin_period()

    def rest(self, weights: Sequence[Buffer]) -> None:
        """Leave all machines with the shared point for their weights. Each keeps its lead aside."""
        self.take_back(weights)
        bounds = bounds_of(weights)
        while self.is_running:
            self.exchange(weights, rests=True)
        if self.landed_bits < ENOUGH_BITS:
            self.is_running = True
            self._advance(weights, (True, 0), CATCHING_UP)
            self._advance(weights, pace=CATCHING_UP)
        self._set_aside(weights, self.point.values, self._courier.gather(bounds))

    def _advance(
        self,
        weights: Sequence[Buffer],
        news: tuple[bool, float] | None = None,
        pace: Pace | None = None,
    ) -> None:
        """Land what is in flight. Unless all rest, start the next message if there is `news`.

        That is whether this machine rests, and its seconds per step. With a `pace` of its own, an
        exchange takes the plain mean.
        """
        courier, rule = self._courier, PLAIN_MEAN if pace else self._rule()
        if landing := self._arrival():
            self.is_running = not self._take_in(landing, range(courier.machines))
            self._trail = xxhash.xxh3_64_intdigest(landing.messages.data, self._trail)
        if self._has_landed:
            landing, self._has_landed = None, False
        if not (news and self.is_running):
            self._own = None
            self._move(weights, landing, rule if self.is_running else rule._replace(kept=1), None)
            return
        self._pace, self._own = pace or self.pacer.pace, courier.machine
        self._exchanges += 1
        outgoing = Outgoing(self._pace.bits, self._exchanges, *news, courier.transfer_seconds)
        message = self._move(weights, landing, rule, outgoing if courier.sends else None)
        courier.start(message, self.point.format(self._pace.bits).nbytes)

    def state_dict(self) -> dict[str, Any]:
        """Plain containers and NumPy arrays. It waits for what is in flight, and sends nothing."""
        has_messages = self._own is not None and self._courier.sends
        return {
            "velocity": copies(self.point.velocity),
            "aside": self._aside and copies(self._aside),
            "shown": self._shown,
            "landed bits": self.landed_bits,
            "running": self.is_running
            and {
                "machines": self._courier.machines,
                "pace": [*self._pace],
                "counts": [self._exchanges, self._steps, self._trail],
                "own": self._own,
                "has landed": self._has_landed,
                "messages": self._courier.arrived().copy() if has_messages else None,
                "point": copies(self.point.values),
            },
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A state that does not fit raises, and changes nothing.

        One of another number of machines goes on from the weights alone.
        """
        point, running, aside = self.point, state.get("running"), state.get("aside")
        velocity = state.get("velocity") or [np.zeros(len(each)) for each in point.velocity]
        check_fit(velocity, point.velocity)
        check_fit(aside or point.values, point.values)
        landed_bits, shown = float(state.get("landed bits", 0)), str(state.get("shown", ""))
        if running and running["machines"] != self._courier.machines:
            running = aside = None
        pace, messages = self._checked(running) if running else (None, None)
        self._courier.hold(messages)
        self.pacer = Pacer(self._settings, self._courier.machines - 1)
        self.pacer.pace, self.is_running = pace or self.pacer.pace, bool(running)
        self.landed_bits, self._shown, self._aside = landed_bits, shown, aside and copies(aside)
        point.set_velocity(velocity)
        self._restart()
        if running:
            point.move_to(running["point"])
            self._own, self._has_landed = running["own"], running.get("has landed") is True
            self._exchanges, self._steps, self._trail = running["counts"]
        elif aside:
            point.move_to(aside)
            self._aside = point.values

    def _checked(self, running: Mapping[str, Any]) -> tuple[Pace, Array | None]:
        check_fit(running["point"], self.point.values)
        pace, machines = Pace(*running["pace"]), self._courier.machines
        whole = [pace.every, *running["counts"], running["own"] or 0]
        if (
            any(type(each) is not int or each < 0 for each in whole)
            or not (0 < pace.bits < np.inf and 0 < pace.every <= LONGEST_PERIOD)
            or len(whole) != 5
            or running["own"] not in (None, *range(machines))
        ):
            raise ValueError("Trickle's state is malformed")
        messages = np.empty((machines, self.point.format(pace.bits).nbytes), BYTE)
        if running["own"] is not None and self._courier.sends:
            if running["messages"] is None:
                raise ValueError("the first rank of a machine needs the state of such a rank")
            check_fit([running["messages"]], [messages])
            messages[...] = running["messages"]
        return pace, messages

    def landmarks(self) -> list[Any]:
        """What must be the same on all machines before they go on from a loaded state."""
        if not self.is_running:
            return [vars(self.pacer)]
        flight = *self._pace, self._exchanges, self._own is None, self.landed_bits
        return [vars(self.pacer), *flight, self._trail]
