"""Messages over a torch.distributed process group, from a GPU where its backend can do that."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from thinwire._kernels.device import Device
from thinwire._kernels.dtypes import BYTE, Array, Buffer
from thinwire.collectives.host_transport import HostTransport
from thinwire.collectives.process_group import (
    NO_LIMIT,
    Teams,
    TorchTransport,
    backends_of,
    timeout_of,
)
from thinwire.collectives.transport import Transport, Wait
from thinwire.private_names import private, require_private

# These send only from host memory, whatever devices they are registered for.
_HOST_BACKENDS = ("gloo", "mpi")


def open_transport(
    process_group: Any, timeout: float | None, opener: str = "Group.torch"
) -> Transport:
    """The transport that suits the process group's backends. A hook's `opener` is "register".

    Ranks pair their transports by opener and by the order of opening. Nothing is sent yet.
    """
    if not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group() before Group.torch()")
    if process_group is None:
        process_group = dist.group.WORLD
    if process_group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"rank {dist.get_rank()} is not a member of this process group")
    if not isinstance(process_group, dist.ProcessGroup):
        raise TypeError(f"expected a ProcessGroup, not {type(process_group).__name__}")
    backends = backends_of(process_group)
    for_host = (*_HOST_BACKENDS, backends.get("cpu"))
    kind = next((kind for kind, name in backends.items() if name not in for_host), None)
    if "cpu" in backends:
        host = HostTransport(process_group, timeout, opener)
        if kind:
            host.beside[kind] = StagedTransport(process_group, timeout, kind, host, opener)
        return host
    if kind is None:
        raise ValueError(
            f"a process group of {dist.get_backend_config(process_group)} cannot send messages; "
            'give it a backend for the CPU, as in "gloo"'
        )
    return StagedTransport(process_group, timeout, kind, opener=opener)


class StagedTransport(TorchTransport):
    """For NCCL and its kin, which send from device memory and have no tags.

    Messages in host memory go through `host`, or without one are staged on the device.
    """

    reaches_devices = True

    def __init__(
        self,
        process_group: Any,
        timeout: float | None,
        kind: str = "cuda",
        host: HostTransport | None = None,
        opener: str = "Group.torch",
    ) -> None:
        super().__init__(process_group, timeout, opener)
        require_private(process_group, "_get_backend")
        self.kind, self._host, self._all_peers = kind, host, self.peers
        self._divisions: dict[Teams, tuple[Any, bool]] = {}
        if host:
            self._lost = host._lost

    def for_place(self, place: torch.device) -> Transport:
        if place.type == self.kind and self._shared.device is None:
            self._shared.device = self.group.bound_device_id or place
        return self

    @property
    def device(self) -> torch.device:
        """For staged messages: the group's own, the first tensor's or model's, or the current one.

        It never changes, because NCCL would wait for all ranks to connect anew on another.
        """
        if self._shared.device is None:
            self._shared.device = self.group.bound_device_id or torch.device(
                self.kind, torch.get_device_module(self.kind).current_device()
            )
        return self._shared.device

    @property
    def group_timeout(self) -> timedelta:
        """The process group's own limit."""
        return timeout_of(self.group, self.device)

    def divide(self, teams: Sequence[Sequence[int]]) -> tuple[Any, bool]:
        """A process group of this rank's team, or None; and whether sums must have a fixed order.

        All ranks must call this.
        """
        key = tuple(map(tuple, teams))
        if key not in self._divisions:
            # This also connects all ranks, which a first batch among only some of them would not.
            flags = self.gather_on_device(bytes([torch.are_deterministic_algorithms_enabled()]))
            self._divisions[key] = self._subgroup(key), any(flags)
        return self._divisions[key]

    def _subgroup(self, teams: Teams) -> Any:
        if self.size == 1 or any(list(team) != sorted(team) for team in teams):
            return None
        if len(teams[0]) == self.size:
            return self.group
        # Only all processes of a job together can make groups, and in one order. Other groups of
        # them all may serve other threads, which would make theirs in any order.
        if self.group != dist.group.WORLD:
            return None
        if teams not in self._shared.subgroups:
            backend = backends_of(self.group)[self.kind]
            own = None
            for team in (team for team in teams if len(team) > 1):
                group = dist.new_group(list(team), self.group_timeout, backend)
                own = group if self.rank in team else own
            self._shared.subgroups[teams] = own
        return self._shared.subgroups[teams]

    def upload(self, buffer: Array) -> torch.Tensor:
        """Any other copy would wait, with no time limit, for whatever holds up the stream."""
        pinned = torch.empty(
            len(buffer), dtype=torch.uint8, device="cpu", pin_memory=self.device.type != "cpu"
        )
        pinned.numpy()[:] = buffer
        return pinned.to(self.device, non_blocking=True)

    def blank(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def gather(self, message: bytes) -> bytearray:
        if self._host:
            return self._host.gather(message)
        return self.gather_on_device(message)

    def gather_on_device(self, message: bytes) -> bytearray:
        """`gather`, through the backend's all-gather."""
        if self.size == 1 or not message:
            return bytearray(message)
        own, joined = (
            self.upload(np.frombuffer(message, BYTE)),
            self.blank(len(message) * self.size),
        )
        self.launch(None, all_gather_of(self.group), joined, own).block()
        return bytearray(joined.cpu().numpy().data)

    def start(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> Wait:
        return (self._host.start if self._host else self._start_staged)(sends, receives)

    def start_aside(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> Wait:
        if self._host:
            return self._host.start_aside(sends, receives)
        aside = functools.partial(torch.get_device_module(self.kind).stream, self._side_stream)
        with aside():
            arrived = self._start_staged(sends, receives)

        def wait() -> None:
            with aside():
                arrived()

        return wait

    @functools.cached_property
    def _side_stream(self) -> Any:
        return torch.get_device_module(self.kind).Stream(self.device)

    def start_on(
        self, device: Device, sends: Mapping[int, Buffer], receives: Mapping[int, Buffer]
    ) -> Wait:
        # A peer's buffers may be on its GPU although these are not.
        if device.is_host:
            return self._start_staged(sends, receives)
        return self.start_batch(sends, receives)

    def _start_staged(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> Wait:
        incoming = {peer: self.blank(buffer.size) for peer, buffer in receives.items()}
        queued = self.start_batch({p: self.upload(each) for p, each in sends.items()}, incoming)

        def wait() -> None:
            queued.block()
            while incoming:
                peer, message = incoming.popitem()
                torch.from_numpy(receives[peer]).copy_(message)

        return wait

    def start_batch(
        self, sends: Mapping[int, torch.Tensor], receives: Mapping[int, torch.Tensor]
    ) -> "Queued":
        """`start`, for tensors. NCCL deadlocks unless an exchange is one batch."""
        batch = [
            dist.P2POp(post, tensor, group=self.group, tag=self._tag, group_peer=peer)
            for post, tensors in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in tensors.items()
            if tensor.numel()
        ]
        return self.launch([*{*sends, *receives}], dist.batch_isend_irecv if batch else list, batch)

    def launch(
        self, peers: list[int] | None, call: Callable[..., Any], *arguments: Any
    ) -> "Queued":
        """Make a call of the backend that involves `peers`, by default all."""
        self._check_usable()
        try:
            works = call(*arguments)
        except RuntimeError as error:
            raise self._break(peers or self.peers, error, arguments) from None
        return Queued(self, peers, works if type(works) is list else [works], arguments)

    def _finish(self, queued: "Queued", on_host: bool) -> None:
        limit = (self._timeout or self.group_timeout) if on_host else NO_LIMIT
        try:
            while queued.works:
                self._check_usable()
                self._begin_waiting(queued.peers or self._all_peers, queued.works[-1])
                queued.works[-1].wait(limit)
                queued.works.pop()
        except RuntimeError as error:
            raise self._break(queued.peers or self.peers, error, queued) from None
        then, queued.then = queued.then, None
        if then:
            then()


@dataclass(slots=True)
class Queued:
    """Messages under way between devices."""

    transport: StagedTransport
    peers: list[int] | None
    works: list[Any]
    buffers: object
    then: Callable[[], None] | None = None  # to be done once they have arrived

    def __call__(self) -> None:
        """Make the current stream wait, and not the host. NCCL's watchdog keeps the time."""
        self.transport._finish(self, on_host=False)

    def block(self) -> None:
        """Make the host wait too, within the time limit."""
        self.transport._finish(self, on_host=True)


def all_gather_of(process_group: Any) -> Callable[..., Any]:
    """PyTorch 2.13 renames it."""
    return private(process_group, "all_gather_single", "_allgather_base")
