"""Overlapping several means with each other and with the caller's work, on the caller's thread.

Nothing runs in a callback or a background thread: messages must start in the same order on every
rank, and the order in which they complete is not the same.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from thinwire.collectives.transport import Wait


@dataclass
class Midway:
    """A further wait in the round that has begun: whoever resumed the run goes on with it."""

    wait: Wait

    def __call__(self) -> None:
        self.wait()


@dataclass
class _Running:
    rounds: Iterator[Wait]
    to_start: int
    wait: Wait | None = None


class Pipeline:
    def __init__(self) -> None:
        self._running: list[_Running] = []
        self.coding_seconds = self.waiting_seconds = 0.0

    def add(self, rounds: Iterator[Wait], count: int) -> None:
        """Start the first of `count` rounds, then the next round of each earlier run.

        A run's last round is left for `finish`: nothing else needs the link after it.
        """
        earlier, self._running = self._running, [*self._running, _Running(rounds, count)]
        for running in (self._running[-1], *earlier):
            if running.to_start:
                self._advance(running)

    def finish(self) -> None:
        """Complete all runs, starting every round before decoding what has already arrived."""
        runs, self._running = self._running, []
        while unstarted := [running for running in runs if running.to_start]:
            for running in unstarted:
                self._advance(running)
        for running in runs:
            self._advance(running)

    def _advance(self, running: _Running) -> None:
        running.to_start -= 1
        while True:
            began = time.perf_counter()
            if running.wait is not None:
                running.wait()
            resumed = time.perf_counter()
            running.wait = next(running.rounds, None)
            self.waiting_seconds += resumed - began
            self.coding_seconds += time.perf_counter() - resumed
            if not isinstance(running.wait, Midway):
                return
