"""One machine's part in Trickle: when it exchanges, and how all come to rest.

Each exchange lands the messages of the one before, and starts the next. A machine that wants to
rest goes on exchanging without taking steps, until all have said so in the same exchange. So
machines may take different numbers of steps.
"""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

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
    check_fit,
    copies,
    swap,
)
from thinwire.collectives.trickle.pace import Pace, Pacer
from thinwire.collectives.trickle.shared_point import Landing, Rule


class Replica(Lead):
    def __init__(self, settings: Trickle, courier: Courier, weights: Sequence[Buffer]) -> None:
        super().__init__(settings, weights, courier.machines - 1)
        self._courier = courier
        # At rest the weights that are aside lie in the point's own buffers, and count only if
        # what was shown still has this digest.
        self._shown = ""
        self._restart()

    def _restart(self) -> None:
        self._pace, self._exchanges = self.pacer.pace, 0
        self._own: int | None = None  # which of the messages in flight is this machine's, if any
        self._begin_period()

    def begin(self, weights: Sequence[Buffer], landed_bits: float) -> None:
        """From weights and `landed_bits` that are the same on all machines."""
        if self._aside is None or digests_of(weights).hex() != self._shown:
            self._aside = None
            self.point.move_to(weights)
        self.is_running, self.landed_bits = True, landed_bits
        self.take_back(weights)
        self._restart()

    def exchange(self, weights: Sequence[Buffer], rests: bool = False) -> None:
        self._advance(weights, (rests, self._step_seconds()))
        if not self._settings.overlap and self.is_running:
            self._advance(weights)
        self._begin_period()

    def rest(self, weights: Sequence[Buffer]) -> None:
        """Leave all machines with the shared point for their weights. Each keeps its lead aside."""
        self.take_back(weights)
        while self.is_running:
            self.exchange(weights, rests=True)
        if self.landed_bits < ENOUGH_BITS:
            self.is_running = True
            self._advance(weights, (True, 0), CATCHING_UP)
            self._advance(weights, pace=CATCHING_UP)
        self._aside = self.point.values
        swap(weights, self._aside)
        self._shown = digests_of(weights).hex()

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
        began, courier, landing = time.perf_counter(), self._courier, None
        rule = PLAIN_MEAN if pace else Rule.of(self._pace, courier.machines, self._settings)
        if self._own is not None:
            landing = Landing(courier.collect(), self._own, self._pace.bits, self._exchanges)
            self.is_running = not self._take_in(landing, range(courier.machines))
        self.waiting_seconds += time.perf_counter() - began
        if not (news and self.is_running):
            self._own = None
            self._move(weights, landing, rule._replace(kept=1), None)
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
                "counts": [self._exchanges, self._steps],
                "own": self._own,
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
        landed_bits, shown = float(state.get("landed bits", 0)), state.get("shown", "")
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
            self._own, (self._exchanges, self._steps) = running["own"], running["counts"]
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
        return [vars(self.pacer), *flight, digests_of(self.point.values)]
