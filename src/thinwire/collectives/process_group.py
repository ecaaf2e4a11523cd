"""What the transports over a torch.distributed process group share."""

import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from thinwire.collectives import lookout
from thinwire.collectives.agreement import name_ranks
from thinwire.collectives.transport import Transport, Wait, check_timeout
from thinwire.errors import PeerError
from thinwire.private_names import private

# What opens transports. Each counts its own, so that an extra group cannot upset a hook.
OPENERS = ("Group.torch", "register")
# Each transport on a process group has a tag of its own, far above those that people choose.
# The first tag is for checking that all ranks mean the same transport.
_TAGS = range(0x7477_0000, 0x7C77_0000)
_MPI_TAGS = range(0x7477, 0x8000)  # MPI promises none past 32767
# To gloo this stands for the process group's own limit. On NCCL only the stream waits then.
NO_LIMIT = timedelta(0)

type Teams = tuple[tuple[int, ...], ...]


@dataclass
class _Shared:
    """What all transports on one process group have in common."""

    numbers: dict[object, Iterator[int]] = field(
        default_factory=lambda: defaultdict(itertools.count)
    )
    checking: threading.Lock = field(default_factory=threading.Lock)
    doubt: str = ""  # a mismatch of transports that threads may explain
    device: torch.device | None = None
    subgroups: dict[Teams, Any] = field(default_factory=dict)  # this rank's, for each division
    homes: dict[tuple[Teams, str], Any] = field(default_factory=dict)  # likewise, by backend
    # Gloo stops reading from a peer whose message meets a receive that has been freed. So these
    # outlive a hook that a script drops in mid-step, as when it retries with a smaller batch.
    under_way: dict[int, object] = field(default_factory=dict)
    retired: list[object] = field(default_factory=list)


_shared: weakref.WeakKeyDictionary[Any, _Shared] = weakref.WeakKeyDictionary()


def backends_of(process_group: Any) -> dict[str, str]:
    """The backend's name for each kind of device."""
    return dict(each.split(":") for each in dist.get_backend_config(process_group).split(","))


def timeout_of(process_group: Any, place: torch.device) -> timedelta:
    """The process group's own limit, which new groups do not inherit."""
    # A backend from another package need not have options.
    options = getattr(private(process_group, "_get_backend")(place), "options", None)
    limit = None if options is None else private(options, "_timeout")
    return limit or timedelta(seconds=check_timeout(None))


def subgroup_of(
    process_group: Any, own: list[int], everyones: list[list[int]], place: torch.device
) -> Any:
    """A process group of the global ranks `own`, given those of each rank that calls this now."""
    backend, limit = dist.get_backend_config(process_group), timeout_of(process_group, place)
    if len(everyones) < dist.get_world_size():
        # This way hangs unless the members have made equally many groups before.
        return dist.new_group(own, limit, backend, use_local_synchronization=True)
    teams = tuple(sorted({tuple(each) for each in everyones}))
    made = _shared.setdefault(dist.group.WORLD, _Shared()).homes
    if (teams, backend) not in made:
        lists = [[*team] for team in teams]
        made[teams, backend] = dist.new_subgroups_by_enumeration(lists, limit, backend)[0]
    return made[teams, backend]


class TorchTransport(Transport):
    def __init__(self, process_group: Any, timeout: float | None, opener: str) -> None:
        self.rank, self.size = process_group.rank(), process_group.size()
        self.group, self._shared = process_group, _shared.setdefault(process_group, _Shared())
        self._timeout = NO_LIMIT
        if timeout is not None:  # PyTorch counts whole milliseconds
            self._timeout = timedelta(seconds=max(check_timeout(timeout), 0.001))
        tags = _MPI_TAGS if "mpi" in backends_of(process_group).values() else _TAGS
        self._name = OPENERS.index(opener), next(self._shared.numbers[opener, type(self)])
        serial = self._name[0] + len(OPENERS) * self._name[1]
        self._common_tag, self._tag = tags[0], tags[1 + serial % (len(tags) - 1)]
        self._standing_tag = self._tag - len(tags)
        self.awaited: lookout.Awaited | None = None
        self.waits = 0
        lookout.watch(self)
        self._lost: list[int] = []  # the ranks that broke the group
        self._abandoned: list[object] = []

    def start_sum(self, tensor: torch.Tensor) -> Wait:
        """The backend's own all-reduce, in place."""
        self._check_usable()
        work = self.group.allreduce([tensor])

        def wait() -> None:
            self._begin_waiting(self.peers, work)
            try:
                work.wait()
            except RuntimeError as error:
                raise self._break(self.peers, error, work) from None

        return wait

    def _begin_waiting(self, peers: list[int], queued: Any = None) -> None:
        self.waits += 1
        self.awaited = lookout.Awaited(peers, queued)

    @property
    def _failure(self) -> str:
        failure = f"{name_ranks(self._lost)} died, left or did not answer in time"
        return f"{failure}, or {self._shared.doubt}" if self._shared.doubt else failure

    def _check_usable(self) -> None:
        if self._lost:
            raise PeerError(f"the group is broken: {self._failure}")

    def _break(self, peers: list[int], cause: object, unfinished: object) -> PeerError:
        self._abandoned.append(unfinished)  # the backend may yet use these buffers
        self.awaited = None
        self._lost[:] = sorted(peers) or [self.rank]
        return PeerError(f"{self._failure} ({cause})")
