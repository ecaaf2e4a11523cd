"""Messages over a torch.distributed process group."""

import functools
import itertools
import os
import sys
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from thinwire._kernels.device import Device
from thinwire._kernels.dtypes import Array, Buffer
from thinwire.collectives.agreement import name_ranks
from thinwire.collectives.transport import Transport, Wait, check_timeout
from thinwire.errors import PeerError

# Each transport on a process group has a tag of its own, far above those that people choose.
_FIRST_TAG, _TAGS = 0x7477_0000, 1 << 27
_opened: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()


def open_transport(process_group: Any, timeout: float | None) -> Transport:
    """The transport that suits the process group's backend."""
    if not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group() before Group.torch()")
    if process_group is None:
        process_group = dist.group.WORLD
    if process_group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"rank {dist.get_rank()} is not a member of this process group")
    if not isinstance(process_group, dist.ProcessGroup):
        raise TypeError(f"expected a ProcessGroup, not {type(process_group).__name__}")
    if "cpu:" in dist.get_backend_config(process_group):
        return HostTransport(process_group, timeout)
    # Without a limit, NCCL's wait returns at once and never reports a failure.
    return StagedTransport(process_group, check_timeout(timeout))


def _tensor(buffer: Array) -> torch.Tensor:
    # PyTorch has no read-only tensors, and warns.
    return torch.from_numpy(buffer if buffer.flags.writeable else buffer.copy())


class TorchTransport(Transport):
    def __init__(self, process_group: Any, timeout: float | None) -> None:
        self.rank, self.size = process_group.rank(), process_group.size()
        self._group = process_group
        # Zero stands for the process group's own limit, and PyTorch counts whole milliseconds.
        seconds = 0 if timeout is None else max(check_timeout(timeout), 0.001)
        self._timeout = timedelta(seconds=seconds)
        number = next(_opened.setdefault(process_group, itertools.count()))
        self._tag = _FIRST_TAG + number % _TAGS
        self._failure: str | None = None
        self._abandoned: list[object] = []

    def start_sum(self, tensor: torch.Tensor) -> Wait:
        """The backend's own all-reduce, in place."""
        self._check_usable()
        work = self._group.allreduce([tensor])

        def wait() -> None:
            try:
                work.wait()
            except RuntimeError as error:
                raise self._break(self.peers, error, work) from None

        return wait

    def _check_usable(self) -> None:
        if self._failure:
            raise PeerError(f"the group is broken: {self._failure}")

    def _break(self, peers: list[int], cause: Exception, unfinished: object) -> PeerError:
        self._abandoned.append(unfinished)  # the backend may yet use these buffers
        self._failure = f"{name_ranks(peers)} died, left or did not answer in time"
        return PeerError(f"{self._failure} ({cause})")


class HostTransport(TorchTransport):
    """For gloo, which sends straight from host memory on a thread of its own."""

    def __init__(self, process_group: Any, timeout: float | None) -> None:
        super().__init__(process_group, timeout)
        # Gloo's TCP transport does, and it is the default on Linux alone.
        self.takes_short_messages = (
            "cpu:gloo" in dist.get_backend_config(process_group)
            and sys.platform == "linux"
            and os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP").startswith("TCP")
        )

    def start(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> Wait:
        self._check_usable()
        pending: deque[tuple[int, Any]] = deque()
        lost = None
        # Gloo holds a message back until its receive is posted.
        for post, buffers in (self._group.recv, receives), (self._group.send, sends):
            for peer, buffer in buffers.items():
                try:
                    if buffer.size:
                        pending.append((peer, post([_tensor(buffer)], peer, self._tag)))
                except RuntimeError as error:
                    lost = peer, error  # go on, or the living would wait for this rank instead
        if lost:
            raise self._break([lost[0]], lost[1], pending) from None

        def wait() -> None:
            while pending:
                self._check_usable()
                peer, work = pending[0]
                try:
                    work.wait(self._timeout)
                except RuntimeError as error:
                    raise self._break([peer], error, pending) from None
                pending.popleft()

        return wait


class StagedTransport(TorchTransport):
    """For NCCL, which sends from device memory, and deadlocks unless an exchange is one batch."""

    reaches_devices = True

    @functools.cached_property
    def device(self) -> torch.device:
        """The CUDA device that is current at the first exchange."""
        return torch.device("cuda", torch.cuda.current_device())

    def start(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> Wait:
        outgoing = {p: _tensor(buffer).to(self.device) for p, buffer in sends.items()}
        incoming = {
            peer: torch.empty(buffer.size, dtype=torch.uint8, device=self.device)
            for peer, buffer in receives.items()
        }
        return self._start_batch(outgoing, incoming, self._timeout, dict(receives))

    def start_on(
        self, device: Device, sends: Mapping[int, Buffer], receives: Mapping[int, Buffer]
    ) -> Wait:
        if device.is_host:
            return self.start(sends, receives)
        # With no limit only the stream waits, not the host. NCCL's watchdog keeps the time.
        return self._start_batch(sends, receives, timedelta(0), {})

    def _start_batch(
        self,
        outgoing: Mapping[int, torch.Tensor],
        incoming: Mapping[int, torch.Tensor],
        limit: timedelta,
        destinations: dict[int, Array],
    ) -> Wait:
        self._check_usable()
        batch = [
            dist.P2POp(post, tensor, group=self._group, tag=self._tag, group_peer=peer)
            for post, tensors in ((dist.irecv, incoming), (dist.isend, outgoing))
            for peer, tensor in tensors.items()
            if tensor.numel()
        ]
        peers = sorted({*outgoing, *incoming})
        try:
            works = dist.batch_isend_irecv(batch) if batch else []
        except RuntimeError as error:
            raise self._break(peers, error, batch) from None

        def wait() -> None:
            try:
                while works:
                    self._check_usable()
                    works[-1].wait(limit)
                    works.pop()
                while destinations:
                    peer, buffer = destinations.popitem()
                    torch.from_numpy(buffer).copy_(incoming[peer])
            except RuntimeError as error:
                raise self._break(peers, error, (batch, works)) from None

        return wait
