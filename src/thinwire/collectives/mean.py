"""The compressed mean of a flat buffer of tensors.

Where machines have several ranks, those first average among themselves, uncompressed, each taking
one lane of the values. The ranks with the same lane then average between machines, and share the
result at home. So a value crosses the slow link equally often however many ranks a machine has.

A large buffer goes in several waves, so that one travels while the next is encoded or decoded.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from thinwire._kernels.dtypes import Array, DType
from thinwire._kernels.layout import segment_table
from thinwire.codecs.cast import Uncompressed
from thinwire.codecs.policy import UNCOMPRESSED, Policy
from thinwire.codecs.recipe import Recipe
from thinwire.collectives.exchange import Exchange, Round
from thinwire.collectives.pipeline import Midway
from thinwire.collectives.shards import Placed, cut, in_waves
from thinwire.collectives.team import join_team
from thinwire.collectives.transport import Transport, Wait

# Coding this many values takes about a millisecond, ten times what a message costs.
_SMALLEST_WAVE = 1 << 20
_MOST_WAVES = 8


def _no_wait() -> None:
    pass


def _as_counted(machines: Sequence[int]) -> Sequence[int]:
    """Whoever runs on one machine still wants to see the codec at work: each rank counts as one."""
    return machines if max(machines) else range(len(machines))


def quantisations(machines: Sequence[int]) -> int:
    """How often `Rotated` codes a value on its way to the mean."""
    return min(max(_as_counted(machines)), 2)


class _Wave(NamedTuple):
    """A rank's part in the exchanges inside its machine and between machines, if it has any."""

    inside: Exchange | None
    between: Exchange | None


class MeanPlan:
    """How one buffer is averaged. `model` lists the sizes of all tensors, as for `cut`."""

    def __init__(
        self,
        transport: Transport,
        machines: Sequence[int],
        policy: Policy,
        dtype: DType,
        placed: Sequence[Placed],
        model: Sequence[int],
    ) -> None:
        if transport.size == 1:
            policy = Policy(Recipe(Uncompressed(), momentum=policy.recipe.momentum))
        machines = _as_counted(machines)
        homes: list[list[int]] = [[] for _ in range(max(machines) + 1)]
        for rank, machine in enumerate(machines):
            homes[machine].append(rank)
        home, lanes = homes[machines[transport.rank]], min(map(len, homes))
        lane, self._has_homes = home.index(transport.rank), len(homes) < transport.size

        def wave(shards: list[Array]) -> _Wave:
            inside = between = None
            at_home = join_team(transport, homes, is_slow=False) if self._has_homes else None
            if at_home and len(home) > 1:
                by_lane = [np.concatenate(shards[i::lanes]) for i in range(lanes)]
                by_lane += [segment_table([])] * (len(home) - lanes)
                inside = Exchange(at_home, by_lane, UNCOMPRESSED, dtype)
            if in_lane := join_team(transport, list(zip(*homes, strict=False)), is_slow=True):
                weights = list(map(len, homes))
                between = Exchange(in_lane, shards[lane::lanes], policy, dtype, weights)
            return _Wave(inside, between)

        # Two ranks can swap payloads for the same traffic, and spare a second quantisation.
        owners = 1 if len(homes) == 2 and not policy.recipe.codec.two_way else len(homes)
        shards = cut(placed, model, lanes * owners)
        count = sum(math.prod(each.shape) for each in placed)
        waves = min(count // _SMALLEST_WAVE, _MOST_WAVES, max(map(len, shards)))
        # A GPU codes too fast to gain from waves.
        waves = 1 if transport.reaches_devices else max(waves, 1)
        self._waves = list(map(wave, in_waves(shards, waves)))
        self._slow_rounds = min(owners, 2)
        self.rounds = self._slow_rounds + 2 * self._has_homes

    @property
    def bytes_sent(self) -> int:
        """What this rank sent in the last run, apart from the traffic inside its machine."""
        return sum(between.bytes_sent for _, between in self._waves if between)

    def run(self, this: Round) -> Iterator[Wait]:
        """Write the mean to `this.out`. The caller waits on what is yielded, and then resumes.

        Every rank goes through `rounds` rounds, with a part in them or not, so that ranks which
        interleave several runs alike also start their messages in the same order.
        """
        runs = [self._run_wave(*wave, this) for wave in self._waves]
        return runs[0] if len(runs) == 1 else self._interleave(runs)

    def _interleave(self, runs: list[Iterator[Wait]]) -> Iterator[Wait]:
        waits = [next(run) for run in runs]
        for _ in range(self.rounds):
            for i, run in enumerate(runs):
                yield Midway(waits[i]) if i else waits[i]
                waits[i] = next(run, _no_wait)

    def _run_wave(
        self, inside: Exchange | None, between: Exchange | None, this: Round
    ) -> Iterator[Wait]:
        if inside:
            yield from inside.scatter(this)
            this = this._replace(values=this.out)
        elif self._has_homes:
            yield _no_wait
        if between:
            yield from between.mean(this)
        else:
            yield from [_no_wait] * self._slow_rounds
        if inside:
            yield from inside.gather(this)
        elif self._has_homes:
            yield _no_wait
