"""Trickle's settings."""

import math
from dataclasses import dataclass, field

from thinwire.codecs.base import spelled
from thinwire.codecs.settings import flag, momentum_setting, number, whole_setting

LONGEST_PERIOD = 10**6


@dataclass(frozen=True)
class Trickle:
    """For `register`: each machine takes its own steps, and never waits for the link.

    In the background it sends the most important part of how its weights differ from a point
    that all share. It sends at most `bits` bits per value and step, to all its peers together, in
    one exchange for `every` steps. Each follows from the measured link and step unless given.
    Call `hook.sync()` wherever all ranks must hold the same weights.

    The others make it classic DiLoCo. `gain` is the step of the shared point along the machines'
    mean, with Nesterov's `momentum`. Without `overlap`, an exchange is waited for at once.
    """

    bits: float | None = None
    every: int | None = None
    gain: float | None = field(default=None, kw_only=True)
    momentum: float = field(default=0.0, kw_only=True)
    overlap: bool = field(default=True, kw_only=True)

    name = "trickle"

    def __post_init__(self) -> None:
        vars(self).update(
            bits=_positive("bits", self.bits),
            every=None
            if self.every is None
            else whole_setting("every", self.every, 1, LONGEST_PERIOD),
            gain=_positive("gain", self.gain),
            momentum=momentum_setting(self.momentum),
            overlap=flag("overlap", self.overlap),
        )

    def __str__(self) -> str:
        return spelled(self)


def _positive(name: str, value: object) -> float | None:
    if value is None:
        return None
    if not 0 < (parsed := number(name, value)) < math.inf:
        raise ValueError(f"{name} must be a positive number, not {value!r}")
    return float(parsed)
