"""Trickle under DDP, which is given the machine's ranks for its process group.

So its gradients, its buffers, its map of unused parameters and `join()` never cross the link.
"""

# DDP compares the hook's annotations with real classes, so they must not be postponed.

import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from thinwire.codecs.trickle import Trickle
from thinwire.collectives import torch_transport
from thinwire.collectives.agreement import FailTogether, agree
from thinwire.collectives.group import Group
from thinwire.collectives.mean import Peers
from thinwire.private_names import require_private
from thinwire.pytorch import ddp_model
from thinwire.pytorch.ddp_extras import DDPExtras
from thinwire.pytorch.optimizer_sync import in_backward
from thinwire.pytorch.parameters import trainable
from thinwire.pytorch.trickle.hook import TrickleHook

_joining: weakref.WeakSet[Any] = weakref.WeakSet()  # the models that are inside `join()`


class DDPTrickle(TrickleHook):
    def __init__(self, model: DistributedDataParallel, codec: Trickle, optimizer: Any) -> None:
        self._all = model.process_group
        transport = torch_transport.open_transport(self._all, None, "register")
        transport = transport.for_place(model.device)
        with FailTogether(transport, reveal=True):
            named = trainable(model.module)
            super().__init__(model.module, named, codec)
            self.follow(None, optimizer)
            ddp_model.check_supported(model, named, has_momentum=False)
            require_private(model, "_update_process_group", "_distributed_broadcast_coalesced")
            require_private(model, "_pre_forward")
        agree(transport, self._settings())
        ignored = model.parameters_to_ignore
        self._frozen = {n: each for n, each in self._frozen.items() if n not in ignored}
        # The reducer holds this hook from C++, where the garbage collector would miss a cycle.
        self._model: Any = weakref.proxy(model)
        self._buffers = ddp_model.buffer_finder(model)
        groups = [Peers(transport, Group(transport).machines)]
        self._home = self._connect(groups, self._all, model.device)
        self._extras = DDPExtras(model, groups[0], self.ledger)
        self._active = [True] * self._home.size()  # under `join()`, the ranks that still have data
        me = weakref.proxy(self)
        # A forward hook would miss a script that calls `model.forward` itself.
        self._alive = alive = weakref.ref(model)
        ddp_model.override(
            model,
            join_hook=lambda **options: me._join_hook(options),
            _pre_forward=lambda *given, **named: me._pre_forward(alive(), given, named),
        )
        model._update_process_group(self._home)
        ddp_model.install(model, self._on_bucket)

    def _shared_tensors(self) -> Iterable[Tensor]:
        return self._buffers()

    @property
    def _may_lose_ranks(self) -> bool:
        model = self._alive()
        return len(self._active) > 1 and model is not None and model._join_config.enable

    @property
    def _may_land_early(self) -> bool:
        """Where ranks may run out of data, the exchange comes before the optimizer's step."""
        return super()._may_land_early and not self._may_lose_ranks

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _pre_forward(self, model: Any, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if model._join_config.enable and model._join_config.throw_on_early_termination:
            raise ValueError(
                "under Trickle no machine learns at once that another has run out of data; "
                "leave out throw_on_early_termination"
            )
        if model in _joining and sum(each._join_config.enable for each in _joining) > 1:
            raise ValueError(
                "under Trickle a machine that has run out of data can serve only one model; "
                "put the models in one module, and wrap and register that"
            )
        self._on_forward()
        return type(model)._pre_forward(model, *given, **named)

    def _between_steps(self) -> None:
        # A rank that has run out of data sees no forward pass, so all wait for the gradients.
        if not self._may_lose_ranks:
            super()._between_steps()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _on_bucket(self, state: None, bucket: GradBucket) -> Future[Tensor]:
        buffer, ranks = bucket.buffer(), len(self._active)
        if self._may_lose_ranks:
            if bucket.index() == 0:
                active = torch.zeros(ranks, device=buffer.device)
                active[self._home.rank()] = in_backward()
                dist.all_reduce(active, group=self._home)
                self._active = active.bool().tolist()
            if bucket.is_last():
                super()._between_steps()
            if not self._model._divide_by_initial_world_size:
                ranks = sum(self._active)
        if bucket.is_last():
            self._on_backward()
        if len(self._active) == 1:
            (future := Future[Tensor]()).set_result(buffer)
            return future
        work = dist.all_reduce(buffer.div_(ranks), group=self._home, async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    def _exchange(self) -> None:
        # Ranks without data have taken no steps, and one of them may speak for the machine.
        if not all(self._active):
            weights, model = [each.data for each in self._parameters], self._model
            source = self._active.index(True)
            model._distributed_broadcast_coalesced(weights, model.broadcast_bucket_size, source)
        super()._exchange()

    def _join_hook(self, options: dict[str, Any]) -> Any:
        """At its end `join()` gives all ranks the same weights, so it must here too."""
        self._begin(rests=False)  # a rank may have no data
        _joining.add(self._alive())
        hook: Any = DistributedDataParallel.join_hook(self._model, **options)
        at_home = hook.post_hook

        def post_hook(is_last_joiner: bool) -> None:
            _joining.discard(self._alive())
            at_home(is_last_joiner)
            self.sync()

        hook.post_hook = post_hook
        return hook
