"""The ranks of one exchange, and the two ways in which they swap the parts of flat buffers."""

from collections.abc import Sequence

from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import Array, Buffer, DType
from thinwire.collectives.boxes import Box
from thinwire.collectives.squeeze import Squeezed
from thinwire.collectives.transport import Transport, Wait


class Team:
    """Sends each peer a message of its own."""

    can_average = False

    def __init__(self, transport: Transport, ranks: Sequence[int]) -> None:
        self.transport, self.ranks, self.me = transport, ranks, ranks.index(transport.rank)
        # Each rank starts with its successor, so that none is swamped.
        self._others = [*range(self.me + 1, len(ranks)), *range(self.me)]
        self._peers, self.bytes_sent = [ranks[i] for i in self._others], 0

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

    def _parts_of_peers(self, box: Box) -> dict[int, Buffer]:
        return {self.ranks[i]: box.whole[box.parts.spans[i]] for i in self._others}

    def _start(self, box: Box, sends: dict[int, Buffer], receives: dict[int, Buffer]) -> Wait:
        if not self.transport.takes_short_messages:
            self.bytes_sent += sum(map(len, sends.values()))
            return self.transport.start_on(device_of(box.whole), sends, receives)
        squeezed = Squeezed(self.transport)
        wait = squeezed.start_on(device_of(box.whole), sends, receives)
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
