"""What crosses the link under DDP besides gradients: making it cheaper, or counting it."""

import weakref
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from thinwire.collectives import torch_transport
from thinwire.collectives.mean import Peers, homes_of
from thinwire.private_names import require_private
from thinwire.pytorch import ddp_model
from thinwire.pytorch.ddp_buffers import BufferBroadcast
from thinwire.pytorch.equalise import has_own_bytes, sending_only_differences, unclaimed
from thinwire.pytorch.ledger import BUFFERS, WEIGHTS, Ledger
from thinwire.pytorch.optimizers import Optimizers, is_sharded

_BULKY_BUFFERS = 1 / 100  # of the trained weights' bytes, and so a tenth of the default's payload


class DDPExtras:
    """The model's tensors must be the same on all `peers` by now."""

    def __init__(self, model: DistributedDataParallel, peers: Peers, ledger: Ledger) -> None:
        self._model: Any = weakref.proxy(model)
        self._peers, self._ledger = peers, ledger
        self._group, self._homes = model.process_group, homes_of(peers.machines)
        if self._group not in unclaimed:
            ledger.leave_out("DDP's broadcast of the model, unless it has init_sync=False")
        ledger.count_start(unclaimed.pop(self._group, 0))
        if layers := sum(isinstance(each, nn.SyncBatchNorm) for each in model.modules()):
            ledger.leave_out("SyncBatchNorm")
            self._mention(f"each of {layers} SyncBatchNorm layers costs two or more in each step")
        self._optimizers = Optimizers(None, [*model.parameters()])
        self._optimizers.after_step(self._on_optimizer_step)
        self._broadcast: BufferBroadcast | None = None

    def _mention(self, cost: str) -> None:
        self._ledger.mention(cost, self._peers.transport.rank)

    def take_over(self, model: DistributedDataParallel) -> None:
        """For a model whose own broadcasts cross the link."""
        require_private(model, "_default_broadcast_coalesced", "_sync_final_model")
        me, buffers = weakref.proxy(self), ddp_model.shared_buffers(model)
        ddp_model.override(
            model,
            _default_broadcast_coalesced=lambda *given, **named: me._share_buffers(*given, **named),
            _sync_final_model=lambda is_last: me._end_join(is_last),
        )
        weights = sum(each.nbytes for each in model.parameters() if each.requires_grad)
        # NCCL's broadcast needs no handshake, and looking for changes would stall a GPU.
        if buffers and not self._peers.transport.reaches_devices:
            # Rank 0 may evaluate before the others get that far, so these keep their own order.
            transport = torch_transport.open_transport(self._group, None, "register")
            transport.expect_messages(self._peers.machines)
            self._broadcast = BufferBroadcast(
                transport, self._homes, [*filter(has_own_bytes, buffers)]
            )
        elif (nbytes := sum(each.nbytes for each in buffers)) > _BULKY_BUFFERS * weights:
            self._mention(
                f"DDP broadcasts {nbytes / 1e6:.1f} MB of buffers in each step; if they never "
                "change, turn its broadcast_buffers off"
            )
        if tables := len(ddp_model.sparse_tables(model)):
            self._mention(
                f"each of {tables} embeddings with sparse=True costs one or more in each step; "
                "with sparse=False idle rows are not sent either, and cost none"
            )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _share_buffers(
        self, bufs: Any = None, bucket_size: Any = None, authoritative_rank: int = 0
    ) -> None:
        """With the arguments of the method that it replaces."""
        model, buffers = self._model, self._model.modules_buffers if bufs is None else bufs
        is_source = self._peers.transport.rank == authoritative_rank
        plain = sum(each.nbytes for each in buffers) * (len(self._homes) - 1) * is_source
        is_usual = bufs is None and not (authoritative_rank or model._join_config.enable)
        if self._broadcast and is_usual and all(map(has_own_bytes, buffers)):
            self._ledger.count(BUFFERS, self._broadcast(buffers), plain)
        else:
            arguments = bufs, bucket_size, authoritative_rank
            model.__class__._default_broadcast_coalesced(model, *arguments)
            self._ledger.count(BUFFERS, plain)

    def note_join(self) -> None:
        self._mention("join() costs four or more in each step; give all ranks equally many batches")

    def _end_join(self, is_last_joiner: bool) -> None:
        with sending_only_differences():
            self._model.__class__._sync_final_model(self._model, is_last_joiner)
        if self._group in unclaimed:
            self._ledger.count(WEIGHTS, unclaimed.pop(self._group))

    def _on_optimizer_step(self, optimizer: Any) -> None:
        if is_sharded(optimizer):
            held = (each for group in optimizer.param_groups for each in group["params"])
            nbytes = sum(each.nbytes for each in held if self._optimizers.holds(each))
            self._ledger.count(WEIGHTS, self._peers.plain_bytes(nbytes))
            self._mention(
                f"ZeroRedundancyOptimizer broadcasts {nbytes / 1e6:.1f} MB of weights after each "
                "step, uncompressed; give each rank a whole optimizer, or shard with HSDP"
            )
