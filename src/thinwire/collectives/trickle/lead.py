"""One machine's weights beside the shared point: landing messages, and making its own."""

import time
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import Array, Buffer
from thinwire.arrays.interop import dtype_of
from thinwire.codecs.trickle import Trickle
from thinwire.collectives.digests import digests_of
from thinwire.collectives.trickle.pace import TIMINGS, Pace, Pacer
from thinwire.collectives.trickle.shared_point import Landing, Rule, SharedPoint

_HEADER = np.dtype([("rests", bool), ("is_finite", bool), ("timings", TIMINGS)])
# Until it has had this many bits per value from each machine, the shared point lacks much of what
# they have learned. Coming to rest then takes one more, dense message, for their plain mean.
ENOUGH_BITS, CATCHING_UP, PLAIN_MEAN = 8, Pace(2.2, 1), Rule(1, 0, 1)


class Outgoing(NamedTuple):
    """A message that is to be made."""

    bits: float
    seed: int
    rests: bool
    step_seconds: float
    transfer_seconds: float  # of the last one


class Lead:
    """`weights` are always as for a `SharedPoint`."""

    def __init__(self, settings: Trickle, weights: Sequence[Buffer], peers: int) -> None:
        self._settings = settings
        self.point = SharedPoint(weights, _HEADER.itemsize, settings.momentum)
        self.pacer = Pacer(settings, peers)
        self.latency = 0.0  # seconds, of a message with nothing in it
        self.coding_seconds = self.waiting_seconds = self._work_seconds = 0.0
        self.is_running = self._has_warned = False
        # This machine's weights, while the shared point stands in their place.
        self._aside: list[Buffer] | None = None
        self._shown = ""  # the digests of what was put there
        self._was_finite = True  # since the last message
        self.landed_bits = self._timed_bits = 0.0  # in all, and in the last message
        self._pace = self.pacer.pace  # of the messages in flight
        self._begin_period()

    def _begin_period(self) -> None:
        self._steps, self._period_began, self._period_ended = 0, time.perf_counter(), 0.0

    @property
    def is_last_step(self) -> bool:
        """Whether an exchange is due after the step that is yet to be counted."""
        return self._steps + 1 >= self._pace.every

    def count_step(self) -> bool:
        """Say whether an exchange is due."""
        is_due, self._steps = self.is_last_step, self._steps + 1
        return is_due

    def _end_period(self) -> None:
        """Messages must have arrived by now, so what the script does next gives them no time."""
        self._period_ended = time.perf_counter()

    def _step_seconds(self) -> float:
        ended = self._period_ended or time.perf_counter()
        return self._steps and (ended - self._period_began) / self._steps

    def show_point(self, weights: Sequence[Buffer], bounds: Array | None = None) -> None:
        """Put the shared point in place of the weights, until `take_back`. It sends nothing."""
        if self.is_running and self._aside is None:
            self._set_aside(weights, copies(self.point.values), bounds)

    def _set_aside(
        self, weights: Sequence[Buffer], point: list[Buffer], bounds: Array | None
    ) -> None:
        """Swap with the `point`'s values. Both keep within the `bounds_of` all machines' weights.

        The point overshoots, but a script may rely on a bound that it sets after each step.
        """
        if bounds is not None and self._settings.overlap:
            least, most = np.fmin.reduce(bounds)[:, 0], np.fmax.reduce(bounds)[:, 1]
            for *pair, low, high in zip(weights, point, least.tolist(), most.tolist(), strict=True):
                for each in pair if low <= high else ():
                    each[...] = each.clip(low, high)
        _swap(weights, point, [True] * len(point))
        self._aside, self._shown = point, digests_of(weights).hex()

    @property
    def shows_point(self) -> bool:
        return self.is_running and self._aside is not None

    def take_back(self, weights: Sequence[Buffer]) -> None:
        if self.shows_point:
            self._swap_back(weights, digests_of(weights))

    def _swap_back(self, weights: Sequence[Buffer], digests: bytes) -> None:
        """A tensor whose digest shows that the script has written to it stays as it is."""
        assert self._aside is not None
        now, shown = digests.hex(), self._shown
        same = [now[at : at + 16] == shown[at : at + 16] for at in range(0, len(now), 16)]
        _swap(weights, self._aside, same)
        self._aside = None

    def _take_in(self, landing: Landing, senders: Sequence[object], is_timed: bool = True) -> bool:
        """Read the messages' headers, and say whether all their senders rest."""
        headers = _headers(landing.messages)
        if is_timed:
            self.pacer.observe(headers["timings"])
        self._timed_bits = self.point.format(landing.bits).bits
        self.landed_bits += self._timed_bits
        if not (self._has_warned or headers["is_finite"].all()):
            self._has_warned = True
            warnings.warn(
                f"weights on machine {senders[int(headers['is_finite'].argmin())]} became NaN or "
                "infinite, and went back to the shared point; if its optimizer's state is spoilt "
                "too, that machine adds nothing from now on",
                stacklevel=1,
            )
        return bool(headers["rests"].all())

    def _move(
        self,
        weights: Sequence[Buffer],
        landing: Landing | None,
        rule: Rule,
        outgoing: Outgoing | None,
    ) -> Array | None:
        """Apply `landing`, and make the next message if there is to be one."""
        began = time.perf_counter()
        bits, seed = outgoing[:2] if outgoing else (None, 0)
        message, is_finite = self.point.advance(weights, landing, rule, bits, seed)
        self._was_finite &= is_finite
        if outgoing and message is not None:
            seconds = outgoing.transfer_seconds, outgoing.step_seconds, self._work_seconds
            timings = self._timed_bits, *seconds, self.latency
            _headers(message[None])[0] = outgoing.rests, self._was_finite, timings
            self._was_finite, self._work_seconds = True, 0.0
        self._work_seconds += (elapsed := time.perf_counter() - began)
        self.coding_seconds += elapsed
        return message


def _headers(messages: Array) -> Array:
    return messages[:, : _HEADER.itemsize].view(_HEADER)[:, 0]


def copies(buffers: Sequence[Buffer]) -> list[Array]:
    return [device_of(each).download(each).copy() for each in buffers]


def bounds_of(weights: Sequence[Buffer]) -> Array:
    """Each tensor's least and greatest value."""
    with np.errstate(invalid="ignore"):
        return np.array([(float(each.min()), float(each.max())) for each in weights], "<f8")


def _swap(weights: Sequence[Buffer], others: Sequence[Buffer], chosen: Sequence[bool]) -> None:
    """All `others` get the weights, but only the `chosen` weights get the others."""
    for own, other, is_chosen in zip(weights, others, chosen, strict=True):
        here = device_of(own)
        kept = device_of(other).concatenate([device_of(other).put(own)])
        if is_chosen:
            own[...] = here.cast(here.put(other), dtype_of(own))
        other[...] = kept


def check_fit(saved: Sequence[Array], own: Sequence[Buffer]) -> None:
    if [tuple(each.shape) for each in saved] != [tuple(each.shape) for each in own]:
        raise ValueError("Trickle's state is of other weights; call hook.sync() before saving")
