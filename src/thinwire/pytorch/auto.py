"""Deciding from measurements whether to compress. All ranks reach the same decision."""

import math
import time
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from thinwire._kernels.devices import device_of
from thinwire.arrays import interop
from thinwire.codecs.plan import Plan, Run
from thinwire.codecs.recipe import UNCOMPRESSED, Policy
from thinwire.collectives.bundles import Bundle
from thinwire.collectives.link import least, link_speed, probe_bytes
from thinwire.collectives.mean import Router
from thinwire.collectives.process_group import TorchTransport
from thinwire.collectives.transport import Transport

STEPS_BETWEEN_PROBES = 100
# A probe is this part of a plain step's traffic, within limits: it must outlast a shaper's burst.
_PROBE_SHARE, _PROBE_BYTES = 1 / 64, (1 << 18, 1 << 23)
_CHANGE = 2  # in the link's speed, as a factor, that reopens the choice
_TRIAL_STEPS = 7
_MARGIN = 0.95  # plain gradients are exact, so they win a tie
_KEPT_CHOICES = 100


class Choice(NamedTuple):
    step: int
    compresses: bool
    bytes_per_second: float


def read_choices(saved: Any) -> list[Choice]:
    try:
        choices = [Choice(*each) for each in saved]
    except TypeError:
        choices = None
    if choices is None or not all(
        tuple(map(type, each)) == (int, bool, float) and 0 < each.bytes_per_second < math.inf
        for each in choices
    ):
        raise ValueError("the choices in the hook's state are malformed")
    return choices


class AllReduce(Bundle):
    """What DDP does without a hook, to a tensor of `nbytes`."""

    policy = UNCOMPRESSED

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes

    def plain_bytes(self, routers: Sequence[Router]) -> int:
        return routers[0].peers.plain_bytes(2 * self._nbytes)

    def plan(self, routers: Sequence[Router], policy: Policy) -> Plan:
        (peers, _, traffic), nbytes = routers[0], self.plain_bytes(routers)
        transport = cast(TorchTransport, peers.transport)

        def send(run: Run) -> None:
            run.messages[transport] = transport.start_sum(run.values.mul_(1 / transport.size))
            traffic.sent += nbytes

        return Plan([[send], [lambda run: run.wait(transport)]])


class Auto:
    """Times steps from their first gradients to the end of their exchange, either way."""

    def __init__(self, transports: Sequence[Transport], place: torch.device) -> None:
        self._transports, self._place = [each for each in transports if each.size > 1], place
        self._probed_period: int | None = None  # a resumed run may be on another link
        self.probed_bytes = 0
        self.resume([])

    def resume(self, choices: Sequence[Choice]) -> None:
        self.choices = list(choices)
        self.compresses = choices[-1].compresses if choices else bool(self._transports)
        self._review: Generator[None, float, bool] | None = None
        self._began = self._speed = 0.0

    def begin_step(self) -> None:
        if self._review:
            self._began = self._now()

    def end_step(self, steps: int, plain_bytes: int) -> None:
        """Call this once `steps` are done, the last of which had `plain_bytes` to exchange."""
        period = steps // STEPS_BETWEEN_PROBES
        if self._review:
            try:
                self._review.send(self._now() - self._began)
            except StopIteration as verdict:
                choice = Choice(steps, verdict.value, self._speed)
                self.resume([*self.choices, choice][-_KEPT_CHOICES:])
        elif self._transports and (not self.choices or period != self._probed_period):
            self._probed_period = period
            # Sparse gradients and uneven shards differ in size. The largest sets the pace.
            plain_bytes = -int(self._agreed([-plain_bytes])[0])
            self._speed = self._probe(plain_bytes)
            known = self.choices[-1].bytes_per_second if self.choices else 0
            if not known / _CHANGE < self._speed < known * _CHANGE:
                self._review = self._compare(plain_bytes / self._speed)
                next(self._review)

    def _compare(self, plain_on_the_link: float) -> Generator[None, float, bool]:
        """Each `yield` is a step, and gives its seconds. The first of either kind warms up."""
        self.compresses = True
        _, *compressed = (yield), (yield), (yield)
        if plain_on_the_link > self._agreed(compressed).min():
            return True  # plain steps could not win, and trying them would be slow
        seconds = []
        for _ in range(1 + _TRIAL_STEPS):
            for self.compresses in (False, True):
                seconds.append((yield))
        plain, squeezed = np.median(self._agreed(seconds).reshape(-1, 2)[1:], axis=0)
        return bool(squeezed < _MARGIN * plain)

    def _agreed(self, measured: Sequence[float]) -> np.ndarray:
        """The rank that came last waited for no other, so the least time is the true one."""
        values = np.array(measured)
        for transport in self._transports:
            values = least(transport, values)
        return values

    def _probe(self, plain_bytes: int) -> float:
        device = device_of(interop.as_buffer(torch.empty(0, device=self._place)))
        nbytes = int(np.clip(plain_bytes * _PROBE_SHARE, *_PROBE_BYTES))
        speeds = [link_speed(transport, device, nbytes) for transport in self._transports]
        self.probed_bytes += probe_bytes(nbytes) * len(speeds)
        return float(self._agreed(speeds).min())

    def _now(self) -> float:
        if self._place.type != "cpu":
            torch.accelerator.synchronize(self._place)
        return time.perf_counter()
