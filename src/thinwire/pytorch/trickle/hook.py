"""What Trickle's hooks for DDP and FSDP2 have in common.

A step is a backward pass that plain PyTorch would have exchanged: all ranks take equally many,
whatever their optimizers skip. It is counted when the next forward pass begins, by when every
optimizer has had its turn. Only a backward pass begins a run, as one rank may evaluate alone.
"""

import functools
import operator
import struct
import time
import weakref
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from thinwire._kernels.capture import refuse_capture
from thinwire._kernels.dtypes import Buffer
from thinwire.arrays import interop
from thinwire.arrays.uncompiled import uncompiled
from thinwire.codecs.trickle import Trickle
from thinwire.collectives.agreement import agree
from thinwire.collectives.mean import Peers, homes_of
from thinwire.collectives.process_group import subgroup_of
from thinwire.collectives.trickle.courier import Courier
from thinwire.collectives.trickle.lead import Lead
from thinwire.collectives.trickle.replica import Replica
from thinwire.errors import PeerError
from thinwire.pytorch.equalise import equalise
from thinwire.pytorch.hook import Hook
from thinwire.pytorch.ledger import BUFFERS, EXCHANGES, START_UP
from thinwire.pytorch.optimizer_sync import in_backward
from thinwire.pytorch.optimizers import Optimizers, is_sharded
from thinwire.pytorch.trickle.flat_tensors import FlatTensors
from thinwire.pytorch.trickle.guard import Guard
from thinwire.pytorch.trickle.masters import MasterWeights

_START = struct.Struct("<I?d")  # a checksum of a rank's state, whether it rests, its landed bits


class TrickleHook(Hook):
    """A subclass says how to find this rank's tensors, and reports its model's passes."""

    def __init__(self, module: nn.Module, parameters: Mapping[str, Tensor], codec: Trickle) -> None:
        super().__init__(parameters, codec)
        self._trickle, self._module = codec, module
        self._weights = FlatTensors(functools.partial(self._own_parts, self._parameters))
        trained = set(self._parameters)
        self._frozen = {n: each for n, each in module.named_parameters() if each not in trained}
        self._has_stepped, self._masters = False, MasterWeights()
        self._keeps_heads = self._may_show_point = False
        self._heads: Tensor | None = None  # each tensor's first values, as the optimizer left them
        # Begun so far. At rest nothing else tells checkpoints apart, as machines' steps may differ.
        self._runs = 0

    @staticmethod
    def _own_parts(tensors: Iterable[Tensor]) -> list[Tensor]:
        return [*tensors]

    def _shared_tensors(self) -> Iterable[Tensor]:
        """The buffers that all ranks should have alike."""
        return ()

    def _connect(self, groups: Sequence[Peers], replicas: Any, place: torch.device) -> Any:
        """The replicas are the last group. Return a process group of those on this machine."""
        self._join(groups)
        self._transport, self._homes = groups[-1].transport, homes_of(groups[-1].machines)
        self._place, self._courier = place, Courier(self._transport, self._homes)
        agree(self._transport, {"call": "register", "memory layouts": self._weights.layouts()})
        with self._weights.opened() as weights:
            self._replica = Replica(self._trickle, self._courier, weights)
        size, nbytes = self._transport.size, sum(each.nbytes for each in weights)
        self._plain_bytes = 2 * nbytes * (size - 1) // size * self._courier.sends
        everything = self._own_parts([*self._parameters, *self._frozen.values()])
        self.ledger.count_start(self._equalise([*everything, *self._shared_tensors()]))
        remedy = "call hook.sync() before loading them, or load the hook's state too"
        me = weakref.proxy(self)
        self._guard = Guard(
            self._module, self._weights, self._frozen, lambda: me._has_begun, remedy
        )
        self._optimizers = Optimizers(None, self._parameters)  # `register` need not be told of any
        self._optimizers.after_step(self._after_optimizer, of_any=True)
        ranks = dist.get_process_group_ranks(replicas)
        home = [ranks[each] for each in self._homes[self._courier.machine]]
        return subgroup_of(replicas, home, self.everyones(home), place)

    def follow(self, scaler: Any, optimizer: Any) -> None:
        for each in Optimizers(optimizer, self._parameters).each:
            self._check_optimizer(each)

    def _check_optimizer(self, optimizer: Any) -> None:
        """Each weight would learn from one machine's data only."""
        if is_sharded(optimizer):
            raise ValueError(
                "ZeroRedundancyOptimizer sends the weights over the link at every step; "
                "under Trickle give each rank a whole optimizer, or shard with HSDP"
            )

    def _after_optimizer(self, optimizer: Any) -> None:
        self._masters.note_step(optimizer)
        if not self._optimizers.updates(optimizer):
            return
        self._check_optimizer(optimizer)
        if self._may_land_early and self._replica.is_last_step:
            refuse_capture(self._place, "an optimizer's step under Trickle")
            self._guard.check()
            with self._weights.opened() as weights:
                self._replica.take_back(weights)
                self._replica.land_early(weights)
        if self._keeps_heads:
            self._heads = self._weights.heads(self._place)

    @property
    def _may_land_early(self) -> bool:
        return self._has_stepped and self._has_begun and not in_backward()

    @uncompiled
    def sync(self) -> None:
        self._begin(rests=True)
        if self._replica.is_running:
            self._guard.check()
            self._add_step()
            with self._changing_weights() as weights:
                self._replica.rest(weights)
        self.ledger.count(BUFFERS, self._equalise(self._shared_tensors()))
        self._has_begun = False

    def watch_for_own_weights(self) -> None:
        """For a trainer that calls `show_shared_point` without the script's knowing."""
        self._keeps_heads = True

    @uncompiled
    def show_shared_point(self) -> None:
        """Hold it in place of this rank's weights until the next step. One rank may do so alone.

        Weights that the script has put there since the last step, such as a moving average, stay.
        """
        if self._replica.is_running:
            self._guard.check()
            # Shards may decide differently, but all must gather their parameters anew, twice.
            self._may_show_point = True
            with self._changing_weights() as weights:
                if self._heads is None or self._heads.equal(self._weights.heads(self._place)):
                    self._replica.show_point(weights)

    def _changing_weights(self) -> AbstractContextManager[list[Buffer]]:
        """For changes that the next forward pass must see."""
        return self._weights.opened()

    def _on_forward(self) -> None:
        if torch.is_grad_enabled() and not in_backward():
            refuse_capture(self._place, "thinwire's hook")
            if self._guard.before_loading is not None:
                self._guard.check()
            if self._may_show_point or self._replica.shows_point:
                self._may_show_point = False
                with self._changing_weights() as weights:
                    self._replica.take_back(weights)
            self._between_steps()

    def _on_backward(self) -> None:
        """When a step's gradients are complete."""
        self._begin(rests=False)
        self._has_stepped = True

    def _between_steps(self) -> None:
        if self._has_stepped:
            self._begin(rests=False)
            if self._add_step():
                self._exchange()

    def _add_step(self) -> bool:
        """Say whether an exchange is due."""
        has_stepped, self._has_stepped = self._has_stepped, False
        self._engine.steps += has_stepped
        self._engine.traffic.plain += has_stepped * self._plain_bytes
        return has_stepped and self._replica.count_step()

    def _exchange(self) -> None:
        self._guard.check()
        self._masters.refuse(self._parameters)
        with self._weights.opened() as weights:
            self._replica.exchange(weights)

    def _begin(self, rests: bool) -> None:
        """Go on from a loaded state, or else from rank 0's weights, unless all ranks rest."""
        if self._has_begun:
            return
        replica = self._replica
        mark = zlib.crc32(repr([self._runs, replica.landmarks()]).encode())
        self.check_all_resume(False)
        began = time.perf_counter()  # that has brought the ranks together
        starts = self._transport.gather(_START.pack(mark, rests, replica.landed_bits))
        replica.latency = time.perf_counter() - began
        marks, resting, bits = zip(*_START.iter_unpack(starts), strict=True)
        if len(set(marks)) > 1:
            raise PeerError(
                "ranks disagree on Trickle's shared point, as their states are from different "
                "steps or runs; load the hook's state on all ranks or on none"
            )
        if not replica.is_running:
            self.ledger.count(START_UP, self._equalise(self._own_parts(self._parameters)))
            if not all(resting):
                with self._weights.opened() as weights:
                    replica.begin(weights, min(bits))
                self._runs += 1
        self._has_begun = replica.is_running

    def _equalise(self, tensors: Iterable[Tensor]) -> int:
        return equalise(self._transport, self._homes, tensors)

    @uncompiled
    def stats(self) -> dict[str, Any]:
        """As for other codecs, and the present `bits` and `every`.

        The first rank of each machine does all its sending.
        """
        parts = zip(self._shapes, self._own_parts(self._parameters), strict=True)
        names = [str(name) for (name, _), part in parts if part.numel()]
        steps = self._engine.steps + self._has_stepped
        return super().stats() | {"steps": steps} | pace_stats(self._replica, names)

    def _live_totals(self) -> dict[str, float]:
        return {
            "counted_steps": self._engine.steps + self._has_stepped,
            "coding_seconds": self._replica.coding_seconds,
            "waiting_seconds": self._replica.waiting_seconds,
            f"{EXCHANGES} sent": self._courier.bytes_sent,
            f"{EXCHANGES} plain": self._engine.traffic.plain
            + self._has_stepped * self._plain_bytes,
        }

    def _whereabouts(self) -> list[Any]:
        """Which part of the weights this rank holds, and in what order."""
        shard = [each.transport.rank for each in self._engine.groups[:-1]]
        return [shard, self._weights.layouts()]

    def _own_state(self) -> dict[str, Any]:
        state = tree_map_only(np.ndarray, interop.as_tensor, self._replica.state_dict())
        own = {"stepped": self._has_stepped, "holds": self._whereabouts(), "runs": self._runs}
        return {"trickle": state | own}

    def _load_own_state(self, choices: Mapping[str, Any]) -> None:
        try:
            state: Any = tree_map_only(Tensor, interop.as_numpy, choices.get("trickle", {}))
            if state and state["holds"] != self._whereabouts():
                if state["running"] or state["velocity"]:
                    raise ValueError(
                        "Trickle's state is of other shards or another memory format; let each "
                        "rank load its own, or call hook.sync() before saving"
                    )
                state["aside"] = None
            runs = operator.index(state.get("runs", 0))
            self._replica.load_state_dict(state)
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"Trickle's state is malformed: {error!r}") from None
        self._has_stepped = self._replica.is_running and state.get("stepped") is True
        self._runs, self._has_begun, self._guard.before_loading = runs, False, None


def pace_stats(lead: Lead, names: Sequence[str]) -> dict[str, Any]:
    """`names` are those of the shared point's tensors."""
    (bits, every), peers = lead.pacer.pace, lead.pacer.peers
    form = lead.point.format(bits)
    per_step = 8 * peers / every * np.bincount(form.segments["tensor"], form.segments["nbytes"])
    sizes = np.bincount(form.segments["tensor"], form.segments["count"])
    return {
        "bits": form.bits * peers / every,
        "every": every,
        "tensors": {
            name: {"codec": str(form.codec), "bits": each, "noise": None}
            for name, each in zip(names, (per_step / sizes).tolist(), strict=True)
        },
    }
