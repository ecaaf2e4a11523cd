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
from thinwire.arrays.interop import dtype_of
from thinwire.codecs.trickle import LONGEST_PERIOD, Trickle
from thinwire.collectives.digests import digests_of
from thinwire.collectives.trickle.courier import Courier
from thinwire.collectives.trickle.pace import TIMINGS, Pace, Pacer
from thinwire.collectives.trickle.shared_point import Landing, Rule, SharedPoint

_HEADER = np.dtype([("rests", bool), ("is_finite", bool), ("timings", TIMINGS)])
# Until it has had this many bits per value from each machine, the shared point lacks much of what
# they have learned. Coming to rest then takes one more, dense message, for their plain mean.
_ENOUGH_BITS, _CATCHING_UP = 3, Pace(2.2, 1)


class Replica:
    """`weights` are always as for a `SharedPoint`."""

    def __init__(self, settings: Trickle, courier: Courier, weights: Sequence[Buffer]) -> None:
        self._settings, self._courier = settings, courier
        self.point = SharedPoint(weights, _HEADER.itemsize, settings.momentum)
        self.pacer = Pacer(settings, courier.machines - 1)
        self.latency = 0.0  # seconds, of a message with nothing in it
        self.coding_seconds = self.waiting_seconds = self._work_seconds = 0.0
        self.is_running = self._has_warned = False
        # This machine's weights, while the shared point stands in their place. At rest they lie
        # in the point's own buffers, and count only if what was shown still has this digest.
        self._aside: list[Buffer] | None = None
        self._shown = ""
        self.landed_bits = self._timed_bits = 0.0  # in all, and in the last message
        self._restart()

    def _restart(self) -> None:
        self._pace = self.pacer.pace  # of the messages in flight
        self._own: int | None = None  # which of those is this machine's, if there are any
        self._exchanges, self._steps, self._period_began = 0, 0, time.perf_counter()

    def begin(self, weights: Sequence[Buffer], landed_bits: float) -> None:
        """From weights and `landed_bits` that are the same on all machines."""
        if self._aside is None or digests_of(weights).hex() != self._shown:
            self._aside = None
            self.point.move_to(weights)
        self.is_running, self.landed_bits = True, landed_bits
        self.take_back(weights)
        self._restart()

    def show_point(self, weights: Sequence[Buffer]) -> None:
        """Put the shared point in place of the weights, until `take_back`. It sends nothing."""
        if self.is_running and self._aside is None:
            self._aside = _copies(self.point.values)
            _swap(weights, self._aside)

    @property
    def shows_point(self) -> bool:
        return self.is_running and self._aside is not None

    def take_back(self, weights: Sequence[Buffer]) -> None:
        if self.is_running and self._aside is not None:
            _swap(weights, self._aside)
            self._aside = None

    def count_step(self) -> bool:
        """Say whether an exchange is due."""
        self._steps += 1
        return self._steps >= self._pace.every

    def exchange(self, weights: Sequence[Buffer], rests: bool = False) -> None:
        step_seconds = self._steps and (time.perf_counter() - self._period_began) / self._steps
        self._advance(weights, (rests, step_seconds))
        if not self._settings.overlap and self.is_running:
            self._advance(weights)
        self._steps, self._period_began = 0, time.perf_counter()

    def rest(self, weights: Sequence[Buffer]) -> None:
        """Leave all machines with the shared point for their weights. Each keeps its lead aside."""
        self.take_back(weights)
        while self.is_running:
            self.exchange(weights, rests=True)
        if self.landed_bits < _ENOUGH_BITS:
            self.is_running = True
            self._advance(weights, (True, 0), _CATCHING_UP)
            self._advance(weights, pace=_CATCHING_UP)
        self._aside = self.point.values
        _swap(weights, self._aside)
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
        rule = Rule(1, 0, 1) if pace else Rule.of(self._pace, courier.machines, self._settings)
        if self._own is not None:
            landing = Landing(courier.collect(), self._own, self._pace.bits, self._exchanges)
            self._read_headers(landing.messages)
            self._timed_bits = self.point.format(self._pace.bits).bits
            self.landed_bits += self._timed_bits
        arrived, self._own = time.perf_counter(), None
        if news and self.is_running:
            self._pace, self._own = pace or self.pacer.pace, courier.machine
            self._exchanges += 1
        else:
            rule = rule._replace(kept=1)
        bits = self._pace.bits if self._own is not None and courier.sends else None
        message, is_finite = self.point.advance(weights, landing, rule, bits, self._exchanges)
        if news and message is not None:
            timings = self._timed_bits, courier.transfer_seconds, news[1], self._work_seconds
            _headers(message[None])[0] = news[0], is_finite, (*timings, self.latency)
        if self._own is not None:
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
        has_messages = self._own is not None and self._courier.sends
        return {
            "velocity": _copies(self.point.velocity),
            "aside": self._aside and _copies(self._aside),
            "shown": self._shown,
            "landed bits": self.landed_bits,
            "running": self.is_running
            and {
                "machines": self._courier.machines,
                "pace": [*self._pace],
                "counts": [self._exchanges, self._steps],
                "own": self._own,
                "messages": self._courier.arrived().copy() if has_messages else None,
                "point": _copies(self.point.values),
            },
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A state that does not fit raises, and changes nothing.

        One of another number of machines goes on from the weights alone.
        """
        point, running, aside = self.point, state.get("running"), state.get("aside")
        velocity = state.get("velocity") or [np.zeros(len(each)) for each in point.velocity]
        _check_fit(velocity, point.velocity)
        _check_fit(aside or point.values, point.values)
        landed_bits, shown = float(state.get("landed bits", 0)), state.get("shown", "")
        if running and running["machines"] != self._courier.machines:
            running = aside = None
        pace, messages = self._checked(running) if running else (None, None)
        self._courier.hold(messages)
        self.pacer = Pacer(self._settings, self._courier.machines - 1)
        self.pacer.pace, self.is_running = pace or self.pacer.pace, bool(running)
        self.landed_bits, self._shown, self._aside = landed_bits, shown, aside and _copies(aside)
        for own, saved in zip(point.velocity, velocity, strict=True):
            own[...] = device_of(own).put(saved)
        self._restart()
        if running:
            point.move_to(running["point"])
            self._own, (self._exchanges, self._steps) = running["own"], running["counts"]
        elif aside:
            point.move_to(aside)
            self._aside = point.values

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
        if not self.is_running:
            return [vars(self.pacer)]
        flight = *self._pace, self._exchanges, self._own is None, self.landed_bits
        return [vars(self.pacer), *flight, digests_of(self.point.values)]


def _headers(messages: Array) -> Array:
    return messages[:, : _HEADER.itemsize].view(_HEADER)[:, 0]


def _copies(buffers: Sequence[Buffer]) -> list[Array]:
    return [device_of(each).download(each).copy() for each in buffers]


def _swap(weights: Sequence[Buffer], others: Sequence[Buffer]) -> None:
    for own, other in zip(weights, others, strict=True):
        here = device_of(own)
        kept = device_of(other).concatenate([device_of(other).put(own)])
        own[...] = here.cast(here.put(other), dtype_of(own))
        other[...] = kept


def _check_fit(saved: Sequence[Array], own: Sequence[Buffer]) -> None:
    if [tuple(each.shape) for each in saved] != [tuple(each.shape) for each in own]:
        raise ValueError("Trickle's state is of other weights; call hook.sync() before saving")
