"""How much Trickle sends and how often. All machines work it out from the same timings."""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from thinwire._kernels.dtypes import Array
from thinwire.codecs.trickle import Trickle

# What each machine reports: the bits per value of its last message, and the seconds that it took
# to arrive, of a step, of the machine's own part in an exchange, and of an empty message.
TIMINGS = np.dtype([(name, "<f4") for name in ("bits", "transfer", "step", "work", "latency")])

_BUSY_SHARE = 0.85  # of the time between exchanges; the rest absorbs jitter
# Each step between exchanges makes training about this much longer, as their news is older.
_COST_OF_A_STEP = 0.05
# Trickle's own work is held to this share of the time, if so short a period is enough for that.
_WORK_SHARE, _SHORT_PERIOD = 0.045, 3
_LATENCIES_PER_PERIOD = 3
_LONGEST_PERIOD = 64
_FIRST_PERIOD = 2
# Bits per value in one message. Thinner ones spend too much on positions, and richer gain nothing.
_THINNEST, _RICHEST = 0.06, 4.5
# Between these, choosing the largest values takes longer than the bits are worth.
_RICHEST_SPARSE, _THINNEST_DENSE = 0.85, 2.2
_FIRST_BITS = 0.03
# A shaped link lets a burst pass at once, so a message that arrives early overrates it. Until
# some are late, they may be this much larger than any timed so far. One could be late by chance.
_FIRST_GROWTH, _LATE_AT_THE_LIMIT = 3, 2
# After that, the estimate of the link rises by this much more with each exchange in which it could.
_ACCELERATION = 0.0005
_SIZES_PER_DOUBLING = 8  # each size needs a plan


class Pace(NamedTuple):
    bits: float  # per value, in one message to one peer
    every: int


class Pacer:
    def __init__(self, settings: Trickle, peers: int) -> None:
        self._settings, self.peers = settings, peers
        self._samples: deque[tuple[float, float, float, float]] = deque(maxlen=3)
        self._latency = self._rate = math.inf  # the rate is in bits per value and second
        self._late = self._rises = 0
        self.is_fixed = settings.bits is not None and settings.every is not None
        self.pace = self._with(settings.every or _FIRST_PERIOD, _FIRST_BITS)

    def _with(self, every: int, bits: float) -> Pace:
        if self._settings.bits is not None:
            return Pace(self._settings.bits * every / self.peers, every)
        bits = _RICHEST_SPARSE if _RICHEST_SPARSE < bits < _THINNEST_DENSE else bits
        rung = math.floor(math.log2(max(bits, 1e-6)) * _SIZES_PER_DOUBLING)
        return Pace(min(2 ** (rung / _SIZES_PER_DOUBLING), _RICHEST), every)

    def regroup(self, peers: int) -> None:
        """Go on among another number of machines, whose messages share the same links."""
        share, self.peers = self.peers / peers, peers
        self._samples.clear()
        self._rate, self._latency = self._rate * share, math.inf
        self.pace = self._with(self.pace.every, self.pace.bits * share)

    def state(self) -> list[Any]:
        learned = self._latency, self._rate, self._late, self._rises
        return [self.peers, *learned, [*self.pace], [*map(list, self._samples)]]

    @classmethod
    def from_state(cls, settings: Trickle, state: Sequence[Any]) -> "Pacer":
        own = cls(settings, state[0])
        _, own._latency, own._rate, own._late, own._rises, pace, samples = state
        own.pace = Pace(*pace)
        own._samples.extend(map(tuple, samples))
        return own

    def observe(self, timings: Array) -> None:
        """Take in every machine's `TIMINGS`."""
        (bits, *_), transfers, steps, works, latencies = zip(*timings.tolist(), strict=True)
        # The last machine to send waits for nothing but the link, and sets the others' pace.
        transfer, step = min(transfers), max(steps)
        if self.is_fixed or not min(bits, transfer, step) > 0:
            return
        self._latency = min(self._latency, transfer, *latencies)
        self._samples.append((bits, transfer, step, max(works)))
        self.pace = self._fitting()

    def _estimate_rate(self, step: float) -> float:
        rates = [
            bits / max(seconds - self._latency, seconds / _FIRST_GROWTH)
            for bits, seconds, *_ in self._samples
        ]
        if self._late < _LATE_AT_THE_LIMIT:  # still growing, so only the latest message tells
            seen = rates[-1]
            self._late += self._samples[-1][1] > self.pace.every * step
        else:
            seen = statistics.median_high(rates)
            self._rises = self._rises + 1 if seen > self._rate else 0
            seen = min(seen, self._rate * (1 + _ACCELERATION * self._rises))
        self._rate = seen
        return seen

    def _fitting(self) -> Pace:
        sizes, _, steps, works = zip(*self._samples, strict=True)
        step, latency = statistics.median_low(steps), self._latency
        rate = self._estimate_rate(step)
        thinnest = (_THINNEST / rate + latency) / (_BUSY_SHARE * step)
        if self._settings.bits is not None:
            thinnest = _THINNEST * self.peers / self._settings.bits
        # The first exchanges compile kernels and make plans.
        work = min(works) if len(works) == self._samples.maxlen else 0
        shortest = max(
            thinnest,
            _LATENCIES_PER_PERIOD * latency / step,
            math.sqrt(work / step / _COST_OF_A_STEP),
            min(work / step / _WORK_SHARE, _SHORT_PERIOD),
        )
        every = self._settings.every or min(max(math.ceil(shortest), 1), _LONGEST_PERIOD)
        seconds = max(_BUSY_SHARE * every * step - latency, latency / 2)
        return self._with(every, min(rate * seconds, _FIRST_GROWTH * max(sizes)))
