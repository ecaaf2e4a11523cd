"""Bundles: tensors that lie in one flat buffer, and what is to become of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import DType
from thinwire._kernels.layout import TILE, row_length, segment_table
from thinwire.codecs.plan import Placed, Plan, Run
from thinwire.codecs.recipe import Policy
from thinwire.collectives.holdings import View, strides_of
from thinwire.collectives.mean import Router


class Bundle(ABC):
    """An engine plans it once, and again when its policy gives one of `tensors` another codec."""

    tensors: Sequence[int] = ()
    policy: Policy | None = None  # in place of the engine's

    @abstractmethod
    def plan(self, routers: Sequence[Router], policy: Policy) -> Plan:
        """There is a router for each of the engine's groups."""

    def plain_bytes(self, routers: Sequence[Router]) -> int:
        """What a rank would send without thinwire."""
        return 0


class Whole(Bundle):
    """Every rank of one group gets the whole mean. `sizes` is as in a `Request`."""

    def __init__(
        self,
        placed: Sequence[Placed],
        dtype: DType,
        sizes: Sequence[int],
        policy: Policy | None = None,
    ) -> None:
        self.placed, self._dtype, self._sizes, self.policy = placed, dtype, sizes, policy
        self.tensors = [each.tensor for each in placed]

    def plan(self, routers: Sequence[Router], policy: Policy) -> Plan:
        return routers[0].plan(policy, self._dtype, self.placed, self._sizes)

    def plain_bytes(self, routers: Sequence[Router]) -> int:
        count = sum(math.prod(each.shape) for each in self.placed)
        return routers[0].peers.plain_bytes(2 * count * self._dtype.itemsize)


class Split(NamedTuple):
    """A tensor of which ranks hold equally long shards along `axis`, in order, until it ends."""

    tensor: int
    shape: tuple[int, ...]
    axis: int

    def shard(self, rank: int, ranks: int) -> tuple[int, ...]:
        """The shape of a rank's shard."""
        extent, step = self.shape[self.axis], -(-self.shape[self.axis] // ranks)
        own = max(min(step, extent - rank * step), 0)
        return (*self.shape[: self.axis], own, *self.shape[self.axis + 1 :])

    def views(self, rank: int, ranks: int) -> tuple[View, View]:
        """Of all shards in rank order, and of one."""
        strides, largest = strides_of(self.shape), self.shard(0, ranks)
        step, own = largest[self.axis] * strides[self.axis], self.shard(rank, ranks)
        whole = View(self.tensor, 0, self.shape, strides)
        if self.axis:  # along which shards must be even
            whole = View(self.tensor, 0, (ranks, *largest), (step, *strides))
        return whole, View(self.tensor, rank * step, own, strides)


class Sharded(Bundle):
    """Ranks of the first group get the mean of their shards, and average it in the second.

    In the buffer each tensor's shards lie in rank order. A run is given the buffer and, as `out`,
    None or a sum to add to; it ends with this rank's shards in `out`. In the second group a tensor
    goes by its number plus `len(sizes)`, so that it has state of its own there.
    """

    def __init__(
        self,
        splits: Sequence[Split],
        dtype: DType,
        sizes: Sequence[int],
        place: tuple[int, int],
        reaches_replicas: bool,
    ) -> None:
        """`sizes` decide the owners in the second group, and `place` is the rank and size here."""
        self.tensors, (rank, ranks) = [each.tensor for each in splits], place
        self._dtype, self._reaches_replicas = dtype, reaches_replicas
        self._sizes = [0] * len(sizes) + [*sizes]
        self.placed: list[Placed] = []  # each whole tensor
        self.owned: list[slice] = []  # this rank's shard of each
        self._own_placed: list[Placed] = []  # those shards, end to end
        self._rows: list[list[tuple[int, int, int, int, int, int]]] = [[] for _ in range(ranks)]
        start = own_start = 0
        for split in splits:
            total, largest, own = math.prod(split.shape), split.shard(0, ranks), split.shard(*place)
            stride, row = math.prod(largest), row_length(largest)
            for owner, at in enumerate(range(0, total, stride or 1)):
                segment = start + at, min(stride, total - at), split.tensor, at, total, row
                self._rows[owner].append(segment)
            shape = total // max(math.prod(largest[1:]), 1), *largest[1:]
            self.placed.append(Placed(split.tensor, start, shape))
            self.owned.append(slice(first := start + rank * stride, first + math.prod(own)))
            self._own_placed.append(Placed(len(sizes) + split.tensor, own_start, own))
            start, own_start = start + total, own_start + math.prod(own)
        self._counts = start, own_start

    def plan(self, routers: Sequence[Router], policy: Policy) -> Plan:
        (shards, replicas), dtype, owned = routers, self._dtype, self.owned
        replica, copies = replicas.peers.transport.rank, replicas.peers.transport.size
        key = object()

        def begin(run: Run) -> None:
            run.held[key] = run.out, run.seed
            # Each replica draws its own errors, so that they average out.
            run.out, run.seed = run.values, (run.seed + (replica << 56)) % 2**64

        def keep_own(run: Run) -> None:
            earlier, run.seed = run.held.pop(key)
            own = device_of(run.out).concatenate([run.out[span] for span in owned])
            run.values = run.out = own if earlier is None else own + earlier

        plan = Plan([[begin]])
        if (ranks := len(self._rows)) > 1:
            # A shard is padded to whole tiles.
            first = policy._replace(plain_below=max(policy.plain_below, ranks * TILE // 2))
            portions = [*map(segment_table, self._rows)]
            plan = plan.then(shards.plan(first, dtype, self.placed, self._sizes, portions))
            plan.slots = {slot: share / copies for slot, share in plan.slots.items()}
        plan = plan.then(keep_own)
        if copies > 1 and self._reaches_replicas:
            second = policy._replace(codecs=2 * policy.codecs)
            plan = plan.then(replicas.plan(second, dtype, self._own_placed, self._sizes))
        return plan

    def plain_bytes(self, routers: Sequence[Router]) -> int:
        whole, own = np.multiply(self._counts, self._dtype.itemsize).tolist()
        return (
            routers[0].peers.plain_bytes(whole)
            + routers[1].peers.plain_bytes(2 * own) * self._reaches_replicas
        )
