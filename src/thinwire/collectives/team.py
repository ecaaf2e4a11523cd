"""The ranks of one exchange, and the two ways in which they swap the parts of flat buffers."""

import itertools
from collections.abc import Iterable, Sequence

from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import Array, Buffer, DType
from thinwire.collectives.squeeze import Squeezed
from thinwire.collectives.transport import Transport, Wait


class Parts:
    """A buffer's parts, one for each rank of a team, end to end."""

    def __init__(self, lengths: Iterable[int]) -> None:
        self.lengths = list(lengths)
        bounds = [0, *itertools.accumulate(self.lengths)]
        self.spans = list(itertools.starmap(slice, itertools.pairwise(bounds)))
        self.nbytes, self.are_even = bounds[-1], len(set(self.lengths)) == 1


class Team:
    """Sends each peer a message of its own."""

    can_average = False

    def __init__(self, transport: Transport, ranks: Sequence[int]) -> None:
        self.transport, self.ranks, self.me = transport, ranks, ranks.index(transport.rank)
        # Each rank starts with its successor, so that none is swamped.
        self._others = [*range(self.me + 1, len(ranks)), *range(self.me)]
        self.bytes_sent = 0

    def padded(self, lengths: Array) -> Array:
        """The lengths in which messages of these lengths travel."""
        return lengths

    def deal(self, outbox: Buffer, sent: Parts, inbox: Buffer, received: Parts) -> Wait:
        """Send each rank its part of `outbox`, and fill its part of `inbox` with what it sends."""
        wait = self._start(
            outbox,
            {self.ranks[i]: outbox[sent.spans[i]] for i in self._others},
            {self.ranks[i]: inbox[received.spans[i]] for i in self._others},
        )
        inbox[received.spans[self.me]] = outbox[sent.spans[self.me]]
        return wait

    def share(self, buffer: Buffer, parts: Parts) -> Wait:
        """Complete `buffer`, in which each rank has filled its own part."""
        own = buffer[parts.spans[self.me]]
        return self._start(
            buffer,
            {self.ranks[i]: own for i in self._others},
            {self.ranks[i]: buffer[parts.spans[i]] for i in self._others},
        )

    def average(self, buffer: Buffer, parts: Parts, dtype: DType) -> Wait:
        """Replace this rank's part, of even ones, by all ranks' mean. Only if `can_average`."""
        raise NotImplementedError

    def _start(self, whole: Buffer, sends: dict[int, Buffer], receives: dict[int, Buffer]) -> Wait:
        if not self.transport.takes_short_messages:
            self.bytes_sent += sum(map(len, sends.values()))
            return self.transport.start_on(device_of(whole), sends, receives)
        squeezed = Squeezed(self.transport)
        wait = squeezed.start_on(device_of(whole), sends, receives)
        self.bytes_sent += squeezed.bytes_sent
        return wait


def join_team(transport: Transport, teams: Sequence[Sequence[int]], is_slow: bool) -> Team | None:
    """This rank's team, if it has one. All ranks of the transport must pass the same `teams`.

    `is_slow` says that bytes cost the teams more than a wait for the GPU does.
    """
    if transport.reaches_devices:
        from thinwire.collectives.device_squeeze import SqueezingTeam  # which needs torch
        from thinwire.collectives.device_team import DeviceTeam

        return (SqueezingTeam if is_slow else DeviceTeam).join(transport, teams)
    return next((Team(transport, ranks) for ranks in teams if transport.rank in ranks), None)
