"""The rounds that a job has committed, and how far one worker's state has followed them."""

import itertools
import uuid
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from thinwire._kernels.dtypes import Array

_MOST_ROUNDS = 4096  # that are kept for others; they must fit in one packet


class Mark(NamedTuple):
    """A place in a history. Workers whose states are at the same one hold the same bits."""

    work: int  # the steps of all workers so far
    rounds: int
    digest: str

    @classmethod
    def first(cls, work: int = 0) -> "Mark":
        return cls(work, 0, uuid.uuid4().hex[:16])


class Round(NamedTuple):
    before: Mark
    after: Mark
    workers: int  # those that are still catching up count, but have no message
    messages: dict[str, Array]  # by worker, in the same order everywhere

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.messages.values()))


class History:
    """Beyond those that have not landed, it keeps `budget` bytes of rounds for others."""

    def __init__(self, budget: int) -> None:
        self.head = self.landed = Mark.first()
        self.prepared: Round | None = None  # complete here, but perhaps not at the others
        self._rounds: deque[Round] = deque()
        self._budget, self._nbytes = budget, 0

    def begin_at(self, mark: Mark) -> None:
        """For a state that is loaded before any round."""
        self.head = self.landed = mark

    @property
    def start(self) -> Mark:
        return self._rounds[0].before if self._rounds else self.head

    def since(self, mark: Mark) -> list[Round] | None:
        """The rounds that lead from there to the head, if they are all here."""
        count = self.head.rounds - mark.rounds
        rounds = [*itertools.islice(reversed(self._rounds), max(count, 0))][::-1]
        return rounds if (rounds[0].before if rounds else self.head) == mark else None

    @property
    def is_whole(self) -> bool:
        return self.since(self.landed) is not None

    def commit(self) -> None:
        assert self.prepared
        self._rounds.append(self.prepared)
        self._nbytes += self.prepared.nbytes
        self.head, self.prepared = self.prepared.after, None

    def follow(self, head: Mark) -> None:
        """Go on from `head`, which leaves a gap unless this history is there or about to be."""
        if self.prepared and self.prepared.after == head:
            self.commit()
        elif self.head != head:
            self._rounds.clear()
            self.head, self._nbytes = head, 0
        self.prepared = None

    def take(self) -> list[Round]:
        """The rounds that the caller must now land."""
        if not (rounds := self.since(self.landed)):
            return []
        self.landed = self.head
        while self._nbytes > self._budget or len(self._rounds) > _MOST_ROUNDS:
            self._nbytes -= self._rounds.popleft().nbytes
        return rounds

    def graft(self, mark: Mark, rounds: Sequence[Round]) -> bool:
        """Take the state to be at `mark`, if it and the `rounds` after it close the gap."""
        for each in reversed(rounds):
            if each.after == self.start:
                self._rounds.appendleft(each)
                self._nbytes += each.nbytes
        if closes := self.since(mark) is not None:
            self.landed = mark
        return closes
