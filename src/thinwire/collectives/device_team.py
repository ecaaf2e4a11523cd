"""A team on NCCL or its kin, which makes one call of the backend where it can.

Messages between all pairs cost microseconds of Python each, and inside a machine gigabytes of
NCCL's buffers. The backend's collectives need a process group with just the team in it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import numpy as np
import torch
import torch.distributed as dist

from thinwire._kernels.dtypes import Array, Buffer, DType
from thinwire.collectives.team import Parts, Team
from thinwire.collectives.torch_transport import Queued, StagedTransport, all_gather_of
from thinwire.collectives.transport import Transport, Wait

_ALIGNMENT = 16  # bytes; NCCL copies no faster than its buffers are aligned


class DeviceTeam(Team):
    transport: StagedTransport

    def __init__(
        self, transport: StagedTransport, ranks: Sequence[int], group: Any, in_order: bool
    ) -> None:
        """Without a process `group` of these ranks, each peer gets a message of its own."""
        super().__init__(transport, ranks)
        self._group = group
        # NCCL's order of adding depends on a value's place in its bucket, which DDP changes.
        self.can_average = group is not None and not (in_order and len(ranks) > 2)
        if group is not None:
            # PyTorch 2.13 renames them.
            self._all_gather = all_gather_of(group)
            self._all_to_all = getattr(group, "all_to_all_single", None) or group.alltoall_base
            self._reduce_scatter = (
                getattr(group, "reduce_scatter_single", None) or group._reduce_scatter_base
            )
            self._dealing, self._averaging = dist.AllToAllOptions(), dist.ReduceScatterOptions()
            self._averaging.reduceOp = dist.ReduceOp(dist.ReduceOp.AVG)
        self._peers = [ranks[i] for i in self._others]

    @classmethod
    def join(cls, transport: Transport, teams: Sequence[Sequence[int]]) -> Self | None:
        """As `join_team`."""
        staged = cast(StagedTransport, transport)
        group, in_order = staged.divide(teams)
        ranks = next((ranks for ranks in teams if transport.rank in ranks), None)
        return None if ranks is None else cls(staged, ranks, group, in_order)

    def padded(self, lengths: Array) -> Array:
        return -(-lengths // _ALIGNMENT) * _ALIGNMENT

    def deal(self, outbox: Buffer, sent: Parts, inbox: Buffer, received: Parts) -> Wait:
        if type(outbox) is np.ndarray:
            staged = self.transport.blank(len(inbox))
            wait = self.deal(self.transport.upload(outbox), sent, staged, received)
            return self._then_download(wait, staged, inbox)
        return self._deal(outbox, sent, inbox, received)

    def share(self, buffer: Buffer, parts: Parts) -> Wait:
        if type(buffer) is np.ndarray:
            staged = self.transport.upload(buffer)
            return self._then_download(self.share(staged, parts), staged, buffer)
        return self._share(buffer, parts)

    def average(self, buffer: Buffer, parts: Parts, dtype: DType) -> Wait:
        own = parts.spans[self.me]
        if type(buffer) is np.ndarray:
            staged = self.transport.upload(buffer)
            return self._then_download(self.average(staged, parts, dtype), staged[own], buffer[own])
        self.bytes_sent += parts.nbytes - parts.lengths[self.me]
        kind = _torch_type(dtype)
        mean, values = buffer[own].view(kind), buffer.view(kind)
        return self._launch(self._reduce_scatter, mean, values, self._averaging)

    def _deal(self, outbox: Buffer, sent: Parts, inbox: Buffer, received: Parts) -> Queued:
        if self._group is None:
            return cast(Queued, super().deal(outbox, sent, inbox, received))
        self.bytes_sent += sent.nbytes - sent.lengths[self.me]
        lengths = received.lengths, sent.lengths
        return self._launch(self._all_to_all, inbox, outbox, *lengths, self._dealing)

    def _share(self, buffer: Buffer, parts: Parts) -> Queued:
        if self._group is None:
            return cast(Queued, super().share(buffer, parts))
        own = buffer[parts.spans[self.me]]
        self.bytes_sent += parts.lengths[self.me] * len(self._peers)
        if parts.are_even:
            return self._launch(self._all_gather, buffer, own)
        # Padding would cross the slow link, and a copy for each rank does not.
        size = len(self.ranks)
        copies, lengths = (
            own.expand(size, -1).contiguous().view(-1),
            [parts.lengths[self.me]] * size,
        )
        return self._launch(self._all_to_all, buffer, copies, parts.lengths, lengths, self._dealing)

    def _launch(self, call: Callable[..., Any], *arguments: Any) -> Queued:
        return self.transport.launch(self._peers, call, *arguments)

    def _start(self, whole: Buffer, sends: dict[int, Buffer], receives: dict[int, Buffer]) -> Wait:
        self.bytes_sent += sum(map(len, sends.values()))
        return self.transport.start_batch(sends, receives)

    def _then_download(self, queued: Wait, staged: torch.Tensor, out: Array) -> Wait:
        def wait() -> None:
            cast(Queued, queued).block()
            torch.from_numpy(out).copy_(staged)

        return wait


@functools.cache
def _torch_type(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)
