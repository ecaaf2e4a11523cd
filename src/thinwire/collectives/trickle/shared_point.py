"""The point that all machines share, and the messages that move it.

A machine's *lead* is how far its weights lie from that point. A message holds the largest part of
the lead. What is not sent stays in the weights, so it is in use at once and needs no residual.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from thinwire._kernels.device import Device, Flags
from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import BYTE, FLOAT32, Array, Buffer, working
from thinwire._kernels.layout import SOURCE, Layout, segment_table, starts_of
from thinwire.arrays.interop import dtype_of
from thinwire.codecs.base import Codec
from thinwire.codecs.cast import Uncompressed
from thinwire.codecs.rotated import Masked
from thinwire.codecs.ternary import DIGIT_BITS, Ternary
from thinwire.codecs.trickle import Trickle
from thinwire.collectives.trickle.pace import Pace

_LONGEST_SEGMENT = 1 << 18
# Values that are decoded together: what stays in the cache, or on a GPU what hides the launches.
_HOST_WAVE, _GPU_WAVE = 1 << 19, 1 << 24
_DENSE_CODECS = Uncompressed(), Masked(4), Masked(2)
_DENSE_FROM = 0.5  # bits per value and step to one peer, from which little is left unsent
# Of a step of the shared point, in the largest magnitude sent. The gain makes up for machines that
# send different entries; where they agree it would overshoot, and diverge.
_LONGEST_STEP = 1.3


class Rule(NamedTuple):
    """How messages land; see `Device.land`."""

    gain: float
    absorbed: float
    kept: float

    @classmethod
    def of(cls, pace: Pace, machines: int, settings: Trickle) -> "Rule":
        """From a search on four jobs. The thinner the messages, the more each entry counts."""
        bits = pace.bits / pace.every
        thinness = 1 - min(max(bits / _DENSE_FROM, pace.bits / DIGIT_BITS), 1)
        # Adam divides by the noise of one machine's batch, and so takes shorter steps than in DDP.
        # But the older a dense message is, the more a gain overshoots.
        dense_gain, thin_gain = min(machines, 4) ** (0.5 / max(pace.every, 2)), 1.25 * machines
        gain = settings.gain or dense_gain ** (1 - thinness) * thin_gain**thinness
        return cls(gain, thinness, (1 - 0.5 * bits * thinness**2) ** pace.every)


class Landing(NamedTuple):
    """All machines' messages of one exchange, and which is this machine's, if it sent one."""

    messages: Array
    own: int | None
    bits: float
    seed: int


class _Wave(NamedTuple):
    device: Device
    segments: slice
    pieces: list[tuple[int, slice, slice]]  # a tensor, a part of it, and where that is in the wave
    length: int


class Format:
    """A message of about `bits` bits per value, after a header."""

    def __init__(self, segments: Array, waves: Sequence[_Wave], header: int, bits: float) -> None:
        room, segments = bits * segments["count"].sum() / 8, segments.copy()
        fitting = (each for each in _DENSE_CODECS if each.sizes(segments, FLOAT32).sum() <= room)
        self.codec: Codec = next(fitting, None) or Ternary.within(segments, room)
        segments["nbytes"] = self.codec.sizes(segments, FLOAT32)
        segments["offset"] = header + starts_of(segments["nbytes"])
        self.segments, self.nbytes = segments, header + int(segments["nbytes"].sum())
        self.bits = 8 * self.nbytes / int(segments["count"].sum())
        self.layouts = [Layout(segments[wave.segments], FLOAT32) for wave in waves]


class SharedPoint:
    """It starts at `weights`: a flat buffer for each tensor, none of them empty."""

    def __init__(self, weights: Sequence[Buffer], header_bytes: int, momentum: float) -> None:
        self._devices = [*map(device_of, weights)]
        self.values = [
            device.empty(len(each), working(dtype_of(each)))
            for device, each in zip(self._devices, weights, strict=True)
        ]
        self.move_to(weights)
        self._segments = segment_table(
            (0, min(_LONGEST_SEGMENT, len(each) - at), tensor, at, len(each), 0)
            for tensor, each in enumerate(weights)
            for at in range(0, len(each), _LONGEST_SEGMENT)
        )
        self._first_segments = np.flatnonzero(self._segments["position"] == 0)
        self._waves, self._momentum = self._cut_into_waves(), momentum
        self.velocity = [w.device.zeros(w.length, FLOAT32) for w in self._waves if momentum]
        longest = {wave.device: wave.length for wave in sorted(self._waves, key=lambda w: w.length)}
        self._scratch = {each: each.empty((2, count), FLOAT32) for each, count in longest.items()}
        make = functools.partial(Format, self._segments, self._waves, header_bytes)
        self.format = functools.lru_cache(maxsize=16)(make)

    def move_to(self, values: Sequence[Buffer]) -> None:
        for device, own, each in zip(self._devices, self.values, values, strict=True):
            own[...] = device.put(each)

    def set_velocity(self, velocity: Sequence[Array]) -> None:
        for own, given in zip(self.velocity, velocity, strict=True):
            own[...] = device_of(own).put(given)

    def _cut_into_waves(self) -> list[_Wave]:
        """This also sets where each segment starts in its wave."""
        starts, filled, last = [], 0, None
        for number, (tensor, count) in enumerate(self._segments[["tensor", "count"]].tolist()):
            device = self._devices[tensor]
            if device != last or filled + count > (_HOST_WAVE if device.is_host else _GPU_WAVE):
                starts.append(number)
                filled = 0
            self._segments["start"][number], filled, last = filled, filled + count, device
        waves = []
        for span in itertools.starmap(slice, itertools.pairwise([*starts, len(self._segments)])):
            rows, pieces = self._segments[span][["tensor", "position", "start", "count"]], []
            for tensor, run in itertools.groupby(rows.tolist(), key=lambda row: row[0]):
                _, (position, *_), (start, *_), counts = zip(*run, strict=True)
                end = start + sum(counts)
                pieces.append((tensor, slice(position, position + end - start), slice(start, end)))
            waves.append(_Wave(self._devices[tensor], span, pieces, end))
        return waves

    def advance(
        self,
        weights: Sequence[Buffer],
        landing: Landing | None,
        rule: Rule,
        bits: float | None = None,
        seed: int = 0,
    ) -> tuple[Array | None, bool]:
        """In one pass, apply `landing` and encode the new lead in `bits` bits per value.

        Return that message, if one was asked for, and whether the weights were finite.
        """
        rules = np.empty((len(self.values), 4), FLOAT32)
        rules[:] = *rule, math.inf
        old, new = landing and self.format(landing.bits), self.format(bits) if bits else None
        if landing and old and isinstance(old.codec, Ternary) and not self._momentum:
            largest = old.codec.magnitudes(landing.messages, old.segments["offset"]).max(0)
            rules[:, 3] = _LONGEST_STEP * np.maximum.reduceat(largest, self._first_segments)
        tables = {each: each.put(rules) for each in self._scratch}
        inboxes = {each: each.put(landing.messages) for each in self._scratch if landing}
        outboxes = {each: each.zeros(new.nbytes, BYTE) for each in self._scratch if new}
        flags: dict[Device, list[Flags]] = {each: [] for each in self._scratch}
        for number, (device, _, pieces, count) in enumerate(self._waves):
            mean, lead = self._scratch[device][0, :count], self._scratch[device][1, :count]
            if landing and old:
                self._decode(landing, inboxes[device], old, number, mean, lead)
            for tensor, part, span in pieces:
                own, step = (weights[tensor][part], self.values[tensor][part]), old and mean[span]
                flags[device].append(device.land(*own, step, lead[span], tables[device], tensor))
            if new:
                new.codec.encode(lead, new.layouts[number], outboxes[device], seed)
        parts = [each.download(outbox) for each, outbox in outboxes.items()]
        is_finite = all(each.download(each.all_true(own)) for each, own in flags.items())
        if not (is_finite or landing):
            for device, weight, point in zip(self._devices, weights, self.values, strict=True):
                shared = device.cast(point, dtype_of(weight))
                weight[...] = device.where(device.isfinite(weight), weight, shared)
        return functools.reduce(np.bitwise_or, parts) if parts else None, is_finite

    def _decode(
        self, landing: Landing, inbox: Buffer, form: Format, wave: int, mean: Buffer, own: Buffer
    ) -> None:
        sources = np.array([(landing.seed, 1)] * len(inbox), SOURCE)
        form.codec.decode(inbox, sources, form.layouts[wave], mean)
        if (row := landing.own) is None:
            own[...] = 0
        else:
            form.codec.decode(inbox[row : row + 1], sources[:1], form.layouts[wave], own)
        if self._momentum:
            self.velocity[wave] *= self._momentum
            self.velocity[wave] += mean
            mean += self._momentum * self.velocity[wave]
