"""The hook for models under `fully_shard`: a reduce-scatter, then a mean between replicas.

Ranks may use different units, yet must send the same messages. So units travel in *passes*, in an
order that all ranks share: the reverse of the forward pass. When a unit is done, so are all before
it in that order, and they travel with zeros for what they lack. A gradient that finds no place in
the pass, because its unit is new or has gone already, makes all ranks begin another. Where a
model has several roots, a pass has only the units of those that the backward pass has reached.
"""

import functools
import itertools
import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from thinwire._kernels.capture import refuse_capture
from thinwire._kernels.dtypes import FLOAT32, Array, Buffer, DType
from thinwire.arrays import interop
from thinwire.codecs.plan import Run
from thinwire.codecs.wrappers import CodecLike
from thinwire.collectives.agreement import FailTogether, agree
from thinwire.collectives.bundles import Bundle, Sharded
from thinwire.collectives.group import Group
from thinwire.collectives.holdings import View
from thinwire.collectives.mean import Peers, quantisations
from thinwire.pytorch.fsdp_units import Shard, ShardedModel, Unit
from thinwire.pytorch.hook import Hook
from thinwire.pytorch.ledger import WEIGHTS

_SHARDS_FAR_APART = (
    "shards on several machines cost round trips for each unit, and gather its whole weights; "
    "give fully_shard a 2-D mesh whose first axis runs over the machines"
)


class FSDPHook(Hook):
    def __init__(
        self, model: nn.Module, codec: CodecLike | None, scaler: Any, optimizer: Any
    ) -> None:
        self._sharded = sharded = ShardedModel(model)
        place = sharded.units[0].device
        self._transports = shards, replicas = sharded.open_transports()
        # A failure spreads among the shards, and from them to all replicas.
        with FailTogether(replicas, reveal=True):
            with FailTogether(shards, reveal=True):
                super().__init__(sharded.parameters, codec)
                sharded.check_supported(self._choice.applies_momentum)
                self.follow(scaler, optimizer)
            settings = self._settings() | {"trainable": [p.requires_grad for p in self._parameters]}
            agree(shards, settings)
        agree(replicas, settings)

        machines = [Group(each).machines for each in self._transports]
        spread = self._anywhere(np.array([max(each) > 0 for each in machines]))
        are_near = bool(spread[1] and not spread[0])
        groups = Peers(shards, machines[0], are_near), Peers(replicas, machines[1])
        self._join(groups, ends_early=True)  # so that whole gradients do not pile up
        if spread.any():
            self._allow_for_latency(place, may_lag=are_near)
        if spread[0]:
            self.ledger.mention(_SHARDS_FAR_APART, self._engine.placement()["rank"])
        # On unequal machines, some shards' replicas span more of them than others'.
        codings = int(self._anywhere(np.arange(2) < quantisations(machines[1])).sum())
        codings += shards.size > 1 and not are_near
        self._choice.connect(self._engine, place, codings, resends_sums=False)
        self._bundles: dict[tuple[Unit, bool, bool], tuple[list[Shard], Sharded]] = {}
        self._roots: list[int] = []  # that this backward pass has reached
        self._due: deque[Unit] = deque()  # in this pass
        self._is_exchanging = False
        self._unshared: dict[Unit, Buffer] = {}  # sums that the replicas have yet to see
        self._used = np.zeros(len(self._parameters), bool)  # by this rank, and not yet delivered
        self._delivered = np.zeros_like(self._used)  # in this pass
        self._in_doubt: list[tuple[Shard, Tensor]] = []
        sharded.install(self._on_unit, self._end_backward, self._on_gather)

    def _on_gather(self, nbytes: int) -> None:
        self.ledger.count(WEIGHTS, self._engine.groups[0].plain_bytes(nbytes))

    def _bundle(self, unit: Unit, shards: list[Shard], dtype: DType, onward: bool) -> Sharded:
        place, sizes = (self._transports[0].rank, self._transports[0].size), [0] * len(self._used)
        for each in unit.shards:  # fixed, or a thaw would move the other parameters' state
            sizes[each.index] = math.prod(each.split.shard(*place)) * each.was_trainable
        return Sharded([each.split for each in shards], dtype, sizes, place, onward)

    def _describe(self) -> tuple[Sequence[Bundle], Sequence[View]]:
        units, (shards, _) = self._sharded.units, self._transports
        views = [s.split.views(shards.rank, shards.size) for unit in units for s in unit.shards]
        bundles = [self._bundle(unit, unit.shards, FLOAT32, True) for unit in units]
        return bundles, [whole for whole, _ in views] + [own for _, own in views]

    def _anywhere(self, flags: Array) -> Array:
        """Which flags are set on some rank of the mesh."""
        bits = np.packbits(flags)
        for transport in self._transports:
            rows = np.frombuffer(transport.gather(bits.tobytes()), np.uint8)
            bits = np.bitwise_or.reduce(rows.reshape(transport.size, -1))
        return np.unpackbits(bits, count=len(flags)).view(bool)

    def _in_order(self, roots: Sequence[int]) -> list[Unit]:
        units = self._sharded.units
        ordered = [units[i] for i in reversed(self._order) if 0 <= i < len(units)]
        return [unit for root in roots for unit in ordered if unit.root == root]

    def _on_unit(self, unit: Unit) -> None:
        refuse_capture(unit.device, "thinwire's hook")
        with self._streams.on(unit.device):
            if unit.root not in self._roots:
                self._roots.append(unit.root)
                self._due += self._in_order([unit.root])
            if unit not in self._due and (unit.has_gradient() or unit.number not in self._order):
                self._end_pass()
            while unit in self._due:
                self._send(self._due.popleft())

    def _send(self, unit: Unit) -> None:
        shards = [shard for shard in unit.shards if shard.is_trainable]
        if not (shards and unit.is_reduced):
            return
        if not self._is_exchanging:
            self._engine.begin(self._next_step())
            self._is_exchanging = True
        onward = unit.reaches_replicas or self._transports[1].size == 1
        key = unit, onward, self._choice.compresses
        dtype = functools.reduce(torch.promote_types, {shard.reduce_dtype for shard in shards})
        known, bundle = self._bundles.get(key, ([], None))
        if bundle is None or known != shards:
            bundle = self._bundle(unit, shards, interop.as_dtype(dtype), onward)
            self._bundles[key] = shards, bundle

        # Missing gradients travel as zeros, so ranks may use different parameters.
        sizes = [shard.total for shard in shards]
        flat = torch.empty(sum(sizes), dtype=dtype, device=unit.device)
        for shard, part in zip(shards, flat.split(sizes), strict=True):
            gradient = shard.take_gradient()
            self._used[shard.index] |= gradient is not None or unit.zeroes_unused
            part.zero_() if gradient is None else part.view_as(gradient).copy_(gradient)
        if watch := self._choice.looking:
            watch.see(flat, bundle.placed)
        earlier = self._unshared.pop(unit, None)
        then = functools.partial(self._deliver, unit, shards, bundle, earlier is not None)
        if not onward:
            then = functools.partial(self._keep, unit)
        self._engine.start(bundle, interop.as_buffer(flat), earlier, then)

    def _keep(self, unit: Unit, run: Run) -> None:
        self._unshared[unit] = run.out

    def _deliver(
        self, unit: Unit, shards: list[Shard], bundle: Sharded, is_a_sum: bool, run: Run
    ) -> None:
        own, (among, replicas) = interop.as_tensor(run.out), self._transports
        parts = own.split([span.stop - span.start for span in bundle.owned])
        if (watch := self._choice.looking) and watch.needs_means and not is_a_sum:
            # The watch averages over all ranks, so each gives its shards times their number.
            whole = own.new_zeros(sum(shard.total for shard in shards))
            for span, part in zip(bundle.owned, parts, strict=True):
                whole[span] = part * among.size
            watch.see_mean(whole, bundle.placed)
        if unit.divide_factor is not None:
            own *= among.size * replicas.size / unit.divide_factor
        for shard, part in zip(shards, parts, strict=True):
            if self._used[shard.index]:
                shard.add_gradient(part)
            else:
                self._in_doubt.append((shard, part))
            self._delivered[shard.index], self._used[shard.index] = self._used[shard.index], False

    def _end_pass(self, is_spoilt: bool = False) -> bool:
        """Ask the others what was used and what was finite; say whether any needs another pass."""
        self._check_same_start()
        while self._due:
            self._send(self._due.popleft())
        self._engine.wait()
        units = self._sharded.units
        left_over = [u.number for u in units if u.root in self._roots and u.has_gradient()]
        called = [*dict.fromkeys([*self._sharded.called, *left_over])]
        is_spoilt = is_spoilt or not self._engine.state.is_finite
        news = [is_spoilt, bool(left_over), not set(called) <= set(self._order)]
        *used, is_spoilt, goes_on, has_new_units = self._anywhere(np.append(self._delivered, news))
        if self._is_exchanging:
            self._engine.state.note(not is_spoilt)
            self._finish_step(crossed_all_links=not self._unshared)
        in_doubt, self._in_doubt, self._is_exchanging = self._in_doubt, [], False
        self._delivered[:] = False
        for shard, part in in_doubt:
            if used[shard.index]:
                shard.add_gradient(part)
        for theirs in self.everyones(called) if goes_on or has_new_units else []:
            _merge(self._order, theirs)
        self._due = deque(self._in_order(self._roots))
        return bool(goes_on)

    def _end_backward(self, has_failed: bool) -> None:
        with self._streams.again():
            while self._roots and self._end_pass(has_failed):
                pass
        self._roots, self._due = [], deque()
        if has_failed:
            self._unshared.clear()
            self._used[:] = False


def _merge(order: list[int], called: list[int]) -> None:
    """Put each new unit behind the one that was called before it, and all called ones in order."""
    for before, unit in itertools.pairwise([-1, *called]):
        if unit not in order:
            order.insert(order.index(before) + 1 if before >= 0 else 0, unit)
    in_turn = iter(called)
    order[:] = [next(in_turn) if unit in called else unit for unit in order]
