"""The hook for models under `fully_shard`: a reduce-scatter, then a mean between replicas."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from thinwire._kernels.capture import refuse_capture
from thinwire._kernels.dtypes import FLOATS, Array
from thinwire._kernels.layout import TILE, row_length, segment_table
from thinwire.arrays import interop
from thinwire.codecs.factors import Factors
from thinwire.codecs.parse import CodecLike
from thinwire.codecs.policy import UNCOMPRESSED, Policy
from thinwire.codecs.recipe import Step
from thinwire.collectives import torch_transport
from thinwire.collectives.agreement import FailTogether, agree
from thinwire.collectives.exchange import Round
from thinwire.collectives.group import Group
from thinwire.collectives.low_rank import LowRankPlan, plan_mean
from thinwire.collectives.mean import MeanPlan, quantisations
from thinwire.collectives.scatter import ScatterPlan
from thinwire.collectives.shards import Placed
from thinwire.collectives.transport import Alone, Wait
from thinwire.pytorch.fsdp_units import Shard, ShardedModel, Unit
from thinwire.pytorch.hook import Hook


class _Plan(NamedTuple):
    shards: list[Shard]
    policy: Policy
    dtype: torch.dtype
    whole: list[Placed]  # each gradient, in the flat buffer
    scatter: ScatterPlan | MeanPlan | LowRankPlan
    owned: list[slice]  # this rank's part of each gradient, in the flat buffer
    mean: MeanPlan | LowRankPlan  # of those parts, end to end


def _parts(plan: _Plan, own: Tensor) -> Sequence[Tensor]:
    return own.split([span.stop - span.start for span in plan.owned])


class FSDPHook(Hook):
    def __init__(
        self, model: nn.Module, codec: CodecLike | None, scaler: Any, optimizer: Any
    ) -> None:
        sharded = ShardedModel(model)
        if not sharded.units:
            raise ValueError("fully_shard manages none of this model's parameters")
        place = sharded.units[0].device
        self._groups = self._shards, self._replicas = [
            Group(
                Alone()
                if each is None
                else torch_transport.open_transport(each, None, "register").for_place(place)
            )
            for each in sharded.units[0].process_groups
        ]
        # A failure spreads among the shards, and from them to all replicas.
        with FailTogether(self._replicas.transport, reveal=True):
            with FailTogether(self._shards.transport, reveal=True):
                super().__init__(sharded.parameters, codec, scaler, optimizer)
                self._check_supported(sharded.units)
            settings = {
                "call": "register",
                "codec": self._asked,
                "seed": self._recipe.codec.seed,
                "parameters": self._shapes,
                "dtypes": [parameter.dtype for parameter in self._parameters],
                "trainable": [parameter.requires_grad for parameter in self._parameters],
            }
            agree(self._shards.transport, settings)
        agree(self._replicas.transport, settings)

        spread = self._anywhere(np.array([max(group.machines) > 0 for group in self._groups]))
        self._shards_are_near = bool(spread[1] and not spread[0])
        scatters = self._shards.size > 1 and not self._shards_are_near
        # On unequal machines, some shards' replicas span more of them than others'.
        most = self._anywhere(np.arange(2) < quantisations(self._replicas.machines)).sum()
        self._connect(self._groups, scatters + int(most), place, resends_sums=False)
        self._plans: dict[tuple[Unit, bool], _Plan] = {}  # "auto" has one without a codec too
        self._step = Step(self._state)
        self._reduced: set[Unit] = set()  # in this step
        self._unshared: dict[Unit, Tensor] = {}  # sums that the replicas have yet to see
        self._used = np.zeros(len(self._parameters), bool)  # by this rank, and not yet delivered
        self._delivered = np.zeros_like(self._used)  # in this step
        self._in_doubt: list[tuple[Shard, Tensor]] = []
        for unit in sharded.units:
            unit.replace_reduction(self._on_unit)
        sharded.after_backward(*map(self._in_order, (self._end_backward, self._abandon_backward)))

    def _in_order(self, call: Callable[[], None]) -> Callable[[], None]:
        def on_the_hooks_stream() -> None:
            with self._one_stream.again():
                call()

        return on_the_hooks_stream

    def _check_supported(self, units: Sequence[Unit]) -> None:
        if self._recipe.momentum:
            raise ValueError(
                "Nesterov would keep the whole model's momentum on every rank, and FSDP exchanges "
                "each micro-batch; leave the momentum in the optimizer, and Nesterov out"
            )
        for unit in units:
            unit.check_not_customised()
            for shard in unit.shards:
                name, _ = self._shapes[shard.index]
                if shard.has_other_parallelism or unit.process_groups != units[0].process_groups:
                    raise ValueError(
                        f"{name} has a mesh of its own, as under tensor or expert parallelism; "
                        "give fully_shard plain parameters and one 1-D or 2-D mesh throughout"
                    )
                if shard.is_trainable:
                    dtype = interop.as_dtype(self._parameters[shard.index].dtype)
                    interop.check_dtype(dtype, FLOATS, f"the dtype of {name}")

    def _placement(self) -> dict[str, Any]:
        shards, replicas = self._groups
        return {
            "world size": shards.size * replicas.size,
            "rank": replicas.rank * shards.size + shards.rank,
            "machines": [list(group.machines) for group in self._groups],
        }

    def _anywhere(self, flags: Array) -> Array:
        """Which flags are set on some rank of the mesh."""
        bits = np.packbits(flags)
        for group in self._groups:
            rows = np.frombuffer(group.transport.gather(bits.tobytes()), np.uint8)
            bits = np.bitwise_or.reduce(rows.reshape(group.size, -1))
        return np.unpackbits(bits, count=len(flags)).view(bool)

    def _on_unit(self, unit: Unit) -> None:
        refuse_capture(unit.device, "thinwire's hook")
        with self._one_stream.on(unit.device):
            self._reduce(unit)

    def _reduce(self, unit: Unit) -> None:
        shards = [shard for shard in unit.shards if shard.is_trainable]
        gradients = [shard.take_gradient(unit.zeroes_unused) for shard in shards]
        used = [gradient is not None for gradient in gradients]
        if not any(used):
            return
        if unit in self._reduced:  # state and seeds serve one exchange of each tensor
            self._end_backward()
        if is_first := not self._reduced:
            step = self._next_step()
            self._step = step._replace(learning_rate=self._for_both_stages(step.learning_rate))
        self._reduced.add(unit)
        self._used[[shard.index for shard in shards]] |= used

        plan = self._plan_of(unit, shards)
        # Missing gradients travel as zeros, so ranks may use different parameters.
        sizes = [shard.total for shard in shards]
        flat = torch.empty(sum(sizes), dtype=plan.dtype, device=unit.device)
        for part in flat.split(sizes):
            gradient = gradients.pop(0)  # which frees it once it is copied
            part.zero_() if gradient is None else part.view_as(gradient).copy_(gradient)
        if self._watch and self._watch.is_looking:
            self._watch.see(flat, plan.whole)
        # The extra round ends a run as later ones start, so whole gradients do not pile up.
        rounds = plan.scatter.rounds + plan.mean.rounds * unit.reaches_replicas + 1
        self._pipeline.add(self._average(unit, plan, flat, is_first), rounds)

    def _for_both_stages(self, setting: Array | float) -> Array:
        """Between replicas, tensors go by a second set of numbers, to have state of their own."""
        return np.tile(np.broadcast_to(setting, len(self._parameters)), 2)

    def _plan_of(self, unit: Unit, shards: list[Shard]) -> _Plan:
        policy = self._policy
        plan = self._plans.get(key := (unit, policy is UNCOMPRESSED))
        if plan and plan.policy is not policy:
            tensors = [shard.index for shard in shards]
            fits = plan.policy.codecs_of(tensors) == policy.codecs_of(tensors)
            plan = plan._replace(policy=policy) if fits else None
        if plan is None or plan.shards != shards:
            plan, self._has_new_plans = self._plan(shards, policy), True
        self._plans[key] = plan
        return plan

    def _plan(self, shards: list[Shard], policy: Policy) -> _Plan:
        rank, size = self._shards.rank, self._shards.size
        rows: list[list[tuple[int, int, int, int, int, int]]] = [[] for _ in range(size)]
        owned, whole, placed, start, own_start = [], [], [], 0, 0
        for shard in shards:
            stride, row = math.prod(shard.largest_shape), row_length(shard.largest_shape)
            for owner, position in enumerate(range(0, shard.total, stride or 1)):
                count = min(stride, shard.total - position)
                rows[owner].append(
                    (start + position, count, shard.index, position, shard.total, row)
                )
            rest = shard.largest_shape[1:]
            whole.append(
                Placed(shard.index, start, (shard.total // max(math.prod(rest), 1), *rest))
            )
            first, count = start + rank * stride, math.prod(shard.shape)
            owned.append(slice(first, first + count))
            placed.append(Placed(len(self._parameters) + shard.index, own_start, shard.shape))
            start, own_start = start + shard.total, own_start + count
        sizes = np.zeros(2 * len(self._parameters), np.int64)
        sizes[[each.tensor for each in placed]] = [math.prod(each.shape) for each in placed]

        dtype = interop.as_dtype(shards[0].reduce_dtype)
        among_shards = self._shards.transport, self._shards.machines
        # A shard is padded to whole tiles.
        first_policy = policy._replace(plain_below=max(policy.plain_below, size * TILE // 2))
        if self._shards_are_near:
            first_policy = UNCOMPRESSED
        scatter: ScatterPlan | MeanPlan | LowRankPlan
        if isinstance(first_policy.recipe.codec, Factors):  # all ranks need both factors anyway
            scatter = plan_mean(*among_shards, first_policy, dtype, whole, sizes.tolist())
        else:
            scatter = ScatterPlan(*among_shards, first_policy, dtype, [*map(segment_table, rows)])
        among_replicas = self._replicas.transport, self._replicas.machines
        second_policy = policy._replace(codecs=2 * policy.codecs)
        mean = plan_mean(*among_replicas, second_policy, dtype, placed, sizes.tolist())
        return _Plan(shards, policy, shards[0].reduce_dtype, whole, scatter, owned, mean)

    def _average(self, unit: Unit, plan: _Plan, flat: Tensor, is_first: bool) -> Iterator[Wait]:
        shards, replicas = self._shards.size, self._replicas.size
        reaches_replicas, values = unit.reaches_replicas, interop.as_buffer(flat)
        # Each replica draws its own errors, so that they average out.
        seed = (self._seed + (self._replicas.rank << 56)) % 2**64
        yield from plan.scatter.run(Round(values, values, seed, self._step, self._ring, is_first))
        if not self._shards_are_near:
            self._bytes_sent += plan.scatter.bytes_sent
            self._bytes_plain += values.nbytes * (shards - 1) // shards
        own = torch.cat([interop.as_tensor(values[span]) for span in plan.owned])
        del flat, values
        if is_a_sum := unit in self._unshared:
            own += self._unshared.pop(unit)
        if replicas > 1:
            if not reaches_replicas:
                self._unshared[unit] = own
                return
            values = interop.as_buffer(own)
            yield from plan.mean.run(
                Round(values, values, self._seed, self._step, self._ring, is_first)
            )
            self._bytes_sent += plan.mean.bytes_sent
            self._bytes_plain += 2 * values.nbytes * (replicas - 1) // replicas
        if (watch := self._wanting_means) and not is_a_sum:
            watch.see_mean(self._spread(plan, own), plan.whole)
        if unit.divide_factor is not None:
            own *= shards * replicas / unit.divide_factor
        self._deliver(plan, own)

    def _spread(self, plan: _Plan, own: Tensor) -> Tensor:
        """Whole gradients, whose mean over the ranks is made of each rank's `own` parts."""
        flat = own.new_zeros(sum(shard.total for shard in plan.shards))
        for span, part in zip(plan.owned, _parts(plan, own), strict=True):
            flat[span] = part * self._shards.size
        return flat

    def _deliver(self, plan: _Plan, own: Tensor) -> None:
        for shard, part in zip(plan.shards, _parts(plan, own), strict=True):
            if self._used[shard.index]:
                shard.add_gradient(part)
            else:
                self._in_doubt.append((shard, part))
            self._delivered[shard.index], self._used[shard.index] = self._used[shard.index], False

    def _end_backward(self) -> None:
        """A rank sees only its shards, so ask the others what was finite and what was used."""
        if not self._reduced:
            return
        self._pipeline.finish()
        flags = self._anywhere(np.append(self._delivered, not self._state.is_finite))
        self._state.note(not flags[-1])
        self._finish_step(crossed_all_links=not self._unshared)
        in_doubt, self._in_doubt, self._reduced = self._in_doubt, [], set()
        self._delivered[:] = False
        for shard, part in in_doubt:
            if flags[shard.index]:
                shard.add_gradient(part)

    def _abandon_backward(self) -> None:
        if self._reduced:
            self._state.note(False)
        self._end_backward()
        self._unshared.clear()
        self._used[:] = False
