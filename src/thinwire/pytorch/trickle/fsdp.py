"""Trickle under HSDP. FSDP averages among the replicas of one machine, and each shard trickles."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from thinwire._kernels.dtypes import Buffer
from thinwire.codecs.trickle import Trickle
from thinwire.collectives.agreement import FailTogether, agree
from thinwire.collectives.group import Group
from thinwire.collectives.mean import Peers
from thinwire.pytorch.fsdp_units import ShardedModel
from thinwire.pytorch.trickle.hook import TrickleHook


class FSDPTrickle(TrickleHook):
    def __init__(self, sharded: ShardedModel, codec: Trickle, optimizer: Any) -> None:
        self._sharded, first = sharded, sharded.units[0]
        shards, replicas = sharded.open_transports()
        # A failure spreads among the shards, and from them to all replicas.
        with FailTogether(replicas, reveal=True):
            with FailTogether(shards, reveal=True):
                named = {n: each for n, each in sharded.parameters.items() if each.requires_grad}
                super().__init__(sharded.model, named, codec)
                sharded.check_supported(has_momentum=False)
                self.follow(None, optimizer)
            agree(shards, self._settings())
            at_home = Peers(shards, Group(shards).machines)
            if replicas.size == 1 or max(at_home.machines):
                raise ValueError(
                    "Trickle needs a whole replica on each machine; give fully_shard a 2-D mesh "
                    "whose first axis runs over the machines"
                )
        agree(replicas, self._settings())
        self._held = held = set(sharded.parameters.values())
        self._frozen = {name: each for name, each in self._frozen.items() if each in held}
        groups = at_home, Peers(replicas, Group(replicas).machines)
        home = self._connect(groups, first.process_groups[1], first.device)
        sharded.replicate_among(home, self._on_forward, self._on_backward)

    @staticmethod
    def _own_parts(tensors: Iterable[Any]) -> list[Tensor]:
        return [each._local_tensor for each in tensors]

    def _on_backward(self) -> None:
        if any(unit.is_reduced and unit.reaches_replicas for unit in self._sharded.units):
            shards = (each.parameter for unit in self._sharded.units for each in unit.shards)
            if not self._held.issuperset(shards):
                raise RuntimeError(
                    "a parameter was replaced after register, and Trickle would not share it; "
                    "register after load_state_dict(assign=True)"
                )
            super()._on_backward()

    def _changing_weights(self) -> AbstractContextManager[list[Buffer]]:
        self._sharded.reshard()  # whole parameters that were gathered earlier would be stale
        return super()._changing_weights()
