"""A meeting's players as the ranks of an engine."""

from collections import deque
from collections.abc import Callable, Mapping

from thinwire._kernels.dtypes import Array
from thinwire.collectives.elastic.meeting import Kind, Meeting
from thinwire.collectives.elastic.rounds import Rounds
from thinwire.collectives.transport import Transport, Wait


class MeetingEnded(Exception):
    """The exchange must be repeated in the next."""


class MeetingTransport(Transport):
    takes_short_messages = True

    def __init__(
        self, rounds: Rounds, meeting: Meeting, wait: Callable[[Callable[[], object]], None]
    ) -> None:
        self.rank, self.size = meeting.players.index(rounds.name), len(meeting.players)
        self._rounds, self.meeting, self._wait = rounds, meeting, wait
        self._posted: list[deque[Array]] = [deque() for _ in meeting.players]
        self._filled = [0] * self.size

    def start(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> Wait:
        with self._rounds.changed:
            if self._rounds.meeting is not self.meeting:
                raise MeetingEnded
            for peer, buffer in sends.items():
                self.meeting.send(Kind.PAYLOAD, [self.meeting.players[peer]], buffer)
        for peer, buffer in receives.items():
            self._posted[peer].append(buffer)
        due = {peer: self._filled[peer] + len(self._posted[peer]) for peer in receives}

        def have_arrived() -> bool:
            if all(self._fill(peer) >= count for peer, count in due.items()):
                return True
            if self._rounds.meeting is not self.meeting:
                raise MeetingEnded
            return False

        return lambda: self._wait(have_arrived)

    def _fill(self, peer: int) -> int:
        """Move what has arrived to its buffers, and count all that have been filled."""
        arrived = self.meeting.inbox[Kind.PAYLOAD, self.meeting.players[peer]]
        while arrived and self._posted[peer]:
            payload = arrived.popleft()
            self._posted[peer].popleft()[: len(payload)] = payload
            self._filled[peer] += 1
        return self._filled[peer]
