"""One machine's part in Trickle: when it exchanges, and how all come to rest.

Each exchange lands the messages of the one before, and starts the next. A machine that wants to
rest goes on exchanging without taking steps, until all have said so in the same exchange. So
machines may take different numbers of steps.
"""

import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import BYTE, Array, Buffer
from thinwire.codecs.trickle import LONGEST_PERIOD, Trickle
from thinwire.collectives.trickle.courier import Courier
from thinwire.collectives.trickle.pace import TIMINGS, Pace, Pacer
from thinwire.collectives.trickle.shared_point import Landing, Rule, SharedPoint

_HEADER = np.dtype([("rests", bool), ("is_finite", bool), ("timings", TIMINGS)])


class Replica:
    """`weights` are always as for a `SharedPoint`."""

    def __init__(self, settings: Trickle, courier: Courier, weights: Sequence[Buffer]) -> None:
        self._settings, self._courier = settings, courier
        self.point = SharedPoint(weights, _HEADER.itemsize, settings.momentum)
        self.pacer = Pacer(settings, courier.machines - 1)
        self.latency = 0.0  # seconds, of a message with nothing in it
        self.coding_seconds = self.waiting_seconds = 0.0
        self.is_running = self._has_warned = False
        self._restart(self.pacer.pace)

    def _restart(self, pace: Pace) -> None:
        self._pace = pace  # of the messages in flight
        self._own: int | None = None  # which of those is this machine's, if there are any
        self._exchanges = self._steps = 0
        self._work_seconds, self._period_began = 0.0, time.perf_counter()

    def begin(self, weights: Sequence[Buffer]) -> None:
        """From weights that are the same on all machines."""
        self.point.move_to(weights)
        self._restart(self.pacer.pace)
        self.is_running = True

    def count_step(self) -> bool:
        """Say whether an exchange is due."""
        self._steps += 1
        return self._steps >= self._pace.every

    def exchange(self, weights: Sequence[Buffer], rests: bool = False) -> None:
        step_seconds = 0 if rests else (time.perf_counter() - self._period_began) / self._steps
        self._advance(weights, rests, step_seconds)
        if not self._settings.overlap and self.is_running:
            self._advance(weights, rests, None)
        self._steps, self._period_began = 0, time.perf_counter()

    def rest(self, weights: Sequence[Buffer]) -> None:
        """Leave all machines with the shared point for their weights."""
        while self.is_running:
            self.exchange(weights, rests=True)

    def _advance(self, weights: Sequence[Buffer], rests: bool, step_seconds: float | None) -> None:
        """Land what is in flight. Without `step_seconds`, start nothing new."""
        began, courier = time.perf_counter(), self._courier
        timed_bits = self._own is not None and self.point.format(self._pace.bits).bits
        landing, rule = None, Rule.of(self._pace, courier.machines, self._settings)
        if self._own is not None:
            landing = Landing(courier.collect(), self._own, self._pace.bits, self._exchanges)
            self._read_headers(landing.messages)
        arrived, self._own = time.perf_counter(), None
        starts = self.is_running and step_seconds is not None
        if starts:
            self._pace, self._own = self.pacer.pace, courier.machine
            self._exchanges += 1
        else:
            rule = rule._replace(kept=self.is_running)
        bits = self._pace.bits if starts and courier.sends else None
        message, is_finite = self.point.advance(weights, landing, rule, bits, self._exchanges)
        if message is not None:
            timings = timed_bits, courier.transfer_seconds, step_seconds, self._work_seconds
            _headers(message[None])[0] = rests, is_finite, (*timings, self.latency)
        if starts:
            courier.start(message, self.point.format(self._pace.bits).nbytes)
        self._work_seconds = time.perf_counter() - arrived
        self.waiting_seconds += arrived - began
        self.coding_seconds += self._work_seconds

    def _read_headers(self, messages: Array) -> None:
        headers = _headers(messages)
        self.pacer.observe(headers["timings"])
        self.is_running = not headers["rests"].all()
        if not (self._has_warned or headers["is_finite"].all()):
            self._has_warned = True
            warnings.warn(
                f"weights on machine {headers['is_finite'].argmin()} became NaN or infinite, and "
                "went back to the shared point; if its optimizer's state is spoilt too, that "
                "machine adds nothing from now on",
                stacklevel=1,
            )

    def state_dict(self) -> dict[str, Any]:
        """Plain containers and NumPy arrays. It waits for what is in flight, and sends nothing."""
        state: dict[str, Any] = {"velocity": _copies(self.point.velocity), "running": None}
        if self.is_running:
            has_messages = self._own is not None and self._courier.sends
            state["running"] = {
                "machines": self._courier.machines,
                "pace": [*self._pace],
                "counts": [self._exchanges, self._steps],
                "own": self._own,
                "messages": self._courier.arrived().copy() if has_messages else None,
                "point": _copies(self.point.values),
            }
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A state that does not fit raises, and changes nothing.

        One of another number of machines is as if they had come to rest.
        """
        point, running = self.point, state.get("running")
        velocity = state.get("velocity") or [np.zeros(len(each)) for each in point.velocity]
        _check_fit(velocity, point.velocity)
        if running and running["machines"] != self._courier.machines:
            running = None
        pace, messages = self._checked(running) if running else (self.pacer.pace, None)
        self._courier.hold(messages)
        self.pacer, self.is_running = Pacer(self._settings, self._courier.machines - 1), False
        for own, saved in zip(point.velocity, velocity, strict=True):
            own[...] = device_of(own).put(saved)
        if running:
            self.pacer.pace = pace
            self.begin(running["point"])
            self._own, (self._exchanges, self._steps) = running["own"], running["counts"]

    def _checked(self, running: Mapping[str, Any]) -> tuple[Pace, Array | None]:
        _check_fit(running["point"], self.point.values)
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
            _check_fit([running["messages"]], [messages])
            messages[...] = running["messages"]
        return pace, messages

    def landmarks(self) -> list[Any]:
        """What must be the same on all machines before they go on from a loaded state."""
        return [self.is_running and [*self._pace, self._exchanges, self._own is None]]


def _headers(messages: Array) -> Array:
    return messages[:, : _HEADER.itemsize].view(_HEADER)[:, 0]


def _copies(buffers: Sequence[Buffer]) -> list[Array]:
    return [device_of(each).download(each).copy() for each in buffers]


def _check_fit(saved: Sequence[Array], own: Sequence[Buffer]) -> None:
    if [each.shape for each in saved] != [tuple(each.shape) for each in own]:
        raise ValueError("Trickle's state is of other weights; call hook.sync() before saving")
