"""The public face of the collectives."""

from typing import Any, Self

from thinwire.codecs.parse import CodecLike
from thinwire.collectives.agreement import agree
from thinwire.collectives.array_mean import ArrayMean
from thinwire.collectives.machines import find_machines
from thinwire.collectives.transport import Transport


class Group:
    """Ranks that compute together. Get one from `Group.torch`, `Group.mpi` or `run_local`.

    All ranks must make the same calls in the same order. If they do not, or if one fails, the
    others raise `PeerError`. A group serves one thread at a time.
    """

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self._machines: tuple[int, ...] = ()
        self._mean = ArrayMean(transport)

    @classmethod
    def torch(cls, process_group: Any = None, *, timeout: float | None = None) -> Self:
        """The ranks of a torch.distributed process group (gloo or NCCL), by default all.

        Every member must call this. `timeout`, in seconds, replaces the process group's own.
        """
        from thinwire.collectives.torch_transport import open_transport

        return cls(open_transport(process_group, timeout))

    @property
    def rank(self) -> int:
        """This rank's number within the group, from 0."""
        return self.transport.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self.transport.size

    @property
    def machines(self) -> tuple[int, ...]:
        """Each rank's machine, numbered in order of first appearance. The first use is collective.

        A machine is a host and a network namespace, or the name in `THINWIRE_MACHINE`.
        """
        # Not `cached_property`: in Python 3.11 its class-wide lock would deadlock threaded ranks.
        self._machines = self._machines or find_machines(self.transport)
        return self._machines

    def mean(
        self, x: Any, codec: CodecLike | None = None, *, seed: int | None = None, key: object = ""
    ) -> Any:
        """The mean of `x` over all ranks, with the same bits on each; integers give float64.

        A rank sends about two payloads of `codec` at most, however many ranks there are. `seed`
        and `key` are as for `encode`.
        """
        if not self._machines:
            agree(self.transport, {"call": "mean"})  # so that a mismatch names this call
        return self._mean(self.machines, x, codec, seed, key)
