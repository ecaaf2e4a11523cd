"""The ranks of one exchange, and the two ways in which they swap the parts of flat buffers."""

from collections.abc import Sequence
from dataclasses import dataclass

from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import Array, Buffer, DType
from thinwire.collectives.boxes import Box
from thinwire.collectives.squeeze import Squeezed
from thinwire.collectives.transport import Transport, Wait


@dataclass
class Traffic:
    """Bytes that a rank has sent over slow links, and that it would have without thinwire."""

    sent: int = 0
    plain: int = 0


class Team:
    """Sends each peer a message of its own. Only one on a slow link has `traffic` to count."""

    can_average = False

    def __init__(self, transport: Transport, ranks: Sequence[int], traffic: Traffic | None) -> None:
        self.transport, self.ranks, self.me = transport, ranks, ranks.index(transport.rank)
        # Each rank starts with its successor, so that none is swamped.
        self._others = [*range(self.me + 1, len(ranks)), *range(self.me)]
        self._peers, self._traffic = [ranks[i] for i in self._others], traffic
        self.is_far = traffic is not None

    def padded(self, lengths: Array) -> Array:
        """The lengths in which messages of these lengths travel."""
        return lengths

    def deal(self, outbox: Box, inbox: Box) -> Wait:
        """Send each rank its part of `outbox`, and fill its part of `inbox` with what it sends."""
        wait = self._start(outbox, self._parts_of_peers(outbox), self._parts_of_peers(inbox))
        inbox.own[...] = outbox.own
        return wait

    def share(self, box: Box) -> Wait:
        """Complete `box`, in which each rank has filled its own part."""
        return self._start(box, dict.fromkeys(self._peers, box.own), self._parts_of_peers(box))

    def average(self, box: Box, dtype: DType) -> Wait:
        """Replace this rank's part, of even ones, by all ranks' mean. Only if `can_average`."""
        raise NotImplementedError

    def _count(self, nbytes: int) -> None:
        if self._traffic:
            self._traffic.sent += nbytes

    def _parts_of_peers(self, box: Box) -> dict[int, Buffer]:
        if self not in box.views:
            box.views[self] = {self.ranks[i]: box.whole[box.parts.spans[i]] for i in self._others}
        return box.views[self]

    def _start(self, box: Box, sends: dict[int, Buffer], receives: dict[int, Buffer]) -> Wait:
        if self._traffic and self.transport.takes_short_messages:
            squeezed = Squeezed(self.transport, self._count)
            return squeezed.start_on(device_of(box.whole), sends, receives)
        self._count(sum(map(len, sends.values())))
        return self.transport.start_on(device_of(box.whole), sends, receives)


def join_team(
    transport: Transport, teams: Sequence[Sequence[int]], traffic: Traffic | None
) -> Team:
    """This rank's team. All ranks of the transport must pass the same `teams`."""
    ranks = next(ranks for ranks in teams if transport.rank in ranks)
    if not transport.reaches_devices:
        return Team(transport, ranks, traffic)
    from thinwire.collectives.device_squeeze import SqueezingTeam  # which needs torch
    from thinwire.collectives.device_team import DeviceTeam

    # On a slow link, bytes cost more than a wait for the GPU does.
    return (SqueezingTeam if traffic else DeviceTeam)(transport, ranks, traffic, teams)
