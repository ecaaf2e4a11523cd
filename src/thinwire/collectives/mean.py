"""Planning the exchanges of a mean among one group's ranks.

Where machines have several ranks, those first average among themselves, uncompressed, each taking
a part of the values. The ranks with the same part, one from each machine, form a *rail*, and
average between machines. So a value crosses the slow link equally often however many ranks a
machine has.

A large buffer goes in several waves, so that one travels while the next is encoded or decoded.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from thinwire._kernels.dtypes import Array, DType
from thinwire._kernels.layout import segment_table
from thinwire.codecs.plan import Placed, Plan
from thinwire.codecs.recipe import UNCOMPRESSED, Policy, Request
from thinwire.collectives.boxes import Ring
from thinwire.collectives.exchange import Exchange
from thinwire.collectives.portions import cut, in_waves
from thinwire.collectives.team import Team, Traffic, join_team
from thinwire.collectives.transport import Transport

# Coding this many values takes about a millisecond, ten times what a message costs.
_SMALLEST_WAVE = 1 << 20
_MOST_WAVES = 8
_NOTHING = segment_table([])


def _as_counted(machines: Sequence[int]) -> Sequence[int]:
    """Whoever runs on one machine still wants to see the codec at work: each rank counts as one."""
    return machines if max(machines) else range(len(machines))


def homes_of(machines: Sequence[int]) -> list[list[int]]:
    """The ranks of each machine."""
    counted = _as_counted(machines)
    homes: list[list[int]] = [[] for _ in range(max(counted) + 1)]
    for rank, machine in enumerate(counted):
        homes[machine].append(rank)
    return homes


def quantisations(machines: Sequence[int]) -> int:
    """How often `Rotated` codes a value on its way to the mean."""
    return min(max(_as_counted(machines)), 2)


class Peers(NamedTuple):
    """A group of ranks, and each one's machine."""

    transport: Transport
    machines: Sequence[int]
    are_near: bool = False  # so nothing between them is compressed or counted

    @property
    def ranks_per_link(self) -> float:
        return len(self.machines) / (max(_as_counted(self.machines)) + 1)

    def plain_bytes(self, nbytes: int) -> int:
        """A rank's share of what its link carries in a plain reduce-scatter or all-gather.

        Their ring leaves each machine once. An all-reduce is one of each.
        """
        ranks = self.transport.size
        return 0 if self.are_near else int(nbytes * (ranks - 1) // ranks // self.ranks_per_link)


class Router(NamedTuple):
    """Makes plans among `peers`, whose messages lie in the `ring` and count as `traffic`."""

    peers: Peers
    ring: Ring
    traffic: Traffic

    def plan(
        self,
        policy: Policy,
        dtype: DType,
        placed: Sequence[Placed],
        sizes: Sequence[int],
        portions: Sequence[Array] | None = None,
    ) -> Plan:
        """The arguments are those of a `Request`. All ranks must call this together."""
        ranks = self.peers.transport.size
        if ranks == 1 or self.peers.are_near:
            policy = Policy(policy.recipe.uncompressed(), policy.plain_below)
        request = Request(policy, dtype, placed, sizes, ranks, portions)
        return policy.recipe.plan(request, self._exchanges)

    def _exchanges(self, request: Request) -> Plan:
        homes = homes_of(self.peers.machines)
        if request.portions is not None:
            return self._scatter(request, request.portions, homes)
        # Two machines can swap payloads for the same traffic, and spare a second quantisation.
        owners = 1 if len(homes) == 2 and not request.policy.recipe.codec.two_way else len(homes)
        portions = cut(request.placed, request.sizes, min(map(len, homes)) * owners)
        count = sum(math.prod(each.shape) for each in request.placed)
        waves = min(count // _SMALLEST_WAVE, _MOST_WAVES, max(map(len, portions)))
        # A GPU codes too fast to gain from waves.
        waves = 1 if self.peers.transport.reaches_devices else max(waves, 1)
        return Plan.side_by_side([self._mean(request, w, homes) for w in in_waves(portions, waves)])

    def _team(self, teams: Sequence[Sequence[int]], is_slow: bool) -> Team:
        is_slow &= not self.peers.are_near
        return join_team(self.peers.transport, teams, self.traffic if is_slow else None)

    def _mean(self, request: Request, portions: list[Array], homes: list[list[int]]) -> Plan:
        rank, dtype, rails = self.peers.transport.rank, request.dtype, min(map(len, homes))
        home = next(each for each in homes if rank in each)
        inside = None
        if len(homes) < request.ranks:
            by_rail = [np.concatenate(portions[i::rails]) for i in range(rails)]
            by_rail += [_NOTHING] * (len(home) - rails)
            inside = Exchange(self._team(homes, False), self.ring, by_rail, UNCOMPRESSED, dtype)
        # A larger machine has ranks beyond the rails. Each is a team of its own, with no values.
        spare = [[each] for ranks in homes for each in ranks[rails:]]
        team = self._team([*zip(*homes, strict=False), *spare], True)
        owned, speakers = portions[home.index(rank) :: rails], homes
        if [rank] in spare:
            owned, speakers = [_NOTHING], [[rank]]
        between = Exchange(team, self.ring, owned, request.policy, dtype, speakers)
        plan = between.mean() if len(portions) > rails else between.scatter()
        return inside.scatter().then(plan).then(inside.gather()) if inside else plan

    def _scatter(self, request: Request, portions: Sequence[Array], homes: list[list[int]]) -> Plan:
        """The rest of `out` is left undefined."""
        plan, dtype = Plan([[]]), request.dtype
        if len(set(map(len, homes))) > 1:  # each rank needs its own portion, so none can be spare
            homes = [[rank] for home in homes for rank in home]
        rails = [*zip(*homes, strict=True)]
        if len(rails) > 1:
            by_rail = [np.concatenate([portions[rank] for rank in rail]) for rail in rails]
            team = self._team(homes, False)
            plan = Exchange(team, self.ring, by_rail, UNCOMPRESSED, dtype).scatter()
        team = self._team(rails, True)
        owned = [portions[rank] for rank in team.ranks]
        return plan.then(Exchange(team, self.ring, owned, request.policy, dtype).scatter())
