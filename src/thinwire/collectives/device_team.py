"""A team on NCCL or its kin, which makes one call of the backend where it can.

Messages between all pairs cost microseconds of Python each, and inside a machine gigabytes of
NCCL's buffers. The backend's collectives need a process group with just the team in it.
"""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist

from thinwire._kernels.dtypes import Array, Buffer, DType
from thinwire.collectives.boxes import Box
from thinwire.collectives.team import Team, Traffic
from thinwire.collectives.torch_transport import Queued, StagedTransport, all_gather_of
from thinwire.collectives.transport import Wait
from thinwire.private_names import private

_ALIGNMENT = 16  # bytes; NCCL copies no faster than its buffers are aligned


class DeviceTeam(Team):
    transport: StagedTransport

    def __init__(
        self,
        transport: Any,
        ranks: Sequence[int],
        traffic: Traffic | None,
        teams: Sequence[Sequence[int]],
    ) -> None:
        """Where the `teams` get no process groups, each peer gets a message of its own."""
        super().__init__(transport, ranks, traffic)
        group, in_order = transport.divide(teams)
        self._group = group
        # NCCL's order of adding depends on a value's place in its bucket, which DDP changes.
        # It also divides before it adds, which rounds small float16 values.
        self.can_average = group is not None and not in_order
        if group is not None:
            # PyTorch 2.13 renames them.
            self._all_gather = all_gather_of(group)
            self._all_to_all = private(group, "all_to_all_single", "alltoall_base")
            self._reduce_scatter = private(group, "reduce_scatter_single", "_reduce_scatter_base")
            self._dealing, self._averaging = dist.AllToAllOptions(), dist.ReduceScatterOptions()
            self._averaging.reduceOp = dist.ReduceOp(dist.ReduceOp.AVG)

    def padded(self, lengths: Array) -> Array:
        return -(-lengths // _ALIGNMENT) * _ALIGNMENT

    def deal(self, outbox: Box, inbox: Box) -> Wait:
        if type(outbox.whole) is not np.ndarray:
            return self._deal(outbox, inbox)
        staged = Box(self.transport.blank(inbox.parts.nbytes), inbox.parts)
        return _then_download(self._deal(self._upload(outbox), staged), staged.whole, inbox.whole)

    def share(self, box: Box) -> Wait:
        if type(box.whole) is not np.ndarray:
            return self._share(box)
        staged = self._upload(box)
        return _then_download(self._share(staged), staged.whole, box.whole)

    def average(self, box: Box, dtype: DType) -> Wait:
        if type(box.whole) is not np.ndarray:
            return self._average(box, dtype)
        staged = self._upload(box)
        return _then_download(self._average(staged, dtype), staged.own, box.own)

    def _upload(self, box: Box) -> Box:
        return Box(self.transport.upload(box.whole), box.parts)

    def _deal(self, outbox: Box, inbox: Box) -> Queued:
        if self._group is None:
            return cast(Queued, super().deal(outbox, inbox))
        self._count(outbox.parts.others_nbytes)
        arriving = [] if inbox.parts.are_even else inbox.parts.lengths
        arguments = inbox.whole, outbox.whole, arriving, outbox.parts.lengths
        return self.transport.launch(self._peers, self._all_to_all, *arguments, self._dealing)

    def _share(self, box: Box) -> Queued:
        if self._group is None:
            return cast(Queued, super().share(box))
        length, size = box.parts.lengths[self.me], len(self.ranks)
        self._count(length * (size - 1))
        if box.parts.are_even:
            return self.transport.launch(self._peers, self._all_gather, box.whole, box.own)
        # Padding would cross the slow link, and a copy for each rank does not.
        if "copies" not in box.views:
            box.views["copies"] = box.own.expand(size, -1)
        copies = box.views["copies"].contiguous().view(-1)
        arguments = box.whole, copies, box.parts.lengths, [length] * size
        return self.transport.launch(self._peers, self._all_to_all, *arguments, self._dealing)

    def _average(self, box: Box, dtype: DType) -> Queued:
        self._count(box.parts.others_nbytes)
        if dtype not in box.views:
            kind = getattr(torch, dtype.name)
            box.views[dtype] = box.own.view(kind), box.whole.view(kind)
        arguments = *box.views[dtype], self._averaging
        return self.transport.launch(self._peers, self._reduce_scatter, *arguments)

    def _start(self, box: Box, sends: dict[int, Buffer], receives: dict[int, Buffer]) -> Wait:
        self._count(sum(map(len, sends.values())))
        return self.transport.start_batch(sends, receives)


def _then_download(queued: Queued, staged: torch.Tensor, out: Array) -> Wait:
    def wait() -> None:
        queued.block()
        torch.from_numpy(out).copy_(staged)

    return wait
