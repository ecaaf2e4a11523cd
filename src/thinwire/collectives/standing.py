"""Receives that are posted before their messages are due.

Gloo holds a message back until it hears that its receive is posted, so an exchange takes a whole
round trip. With a receive standing ready it takes half of one.
"""

import mmap
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, cast

import numpy as np

from thinwire._kernels.dtypes import BYTE, Array

# Bytes. A longer message takes longer to send than its handshake, and is not worth a copy.
LONGEST_MESSAGE = 1 << 19
_SPARE, _MOST = 3, 32  # receives beyond the most that were in use at once, and in all


class StandingReceives:
    """For one peer's messages, in their order. `post` starts a receive into a buffer."""

    def __init__(self, post: Callable[[Array], Any]) -> None:
        self._post, self._wanted, self._in_use = post, _SPARE, 0
        self._ready: deque[tuple[Array, Any]] = deque()
        self._free: deque[Array] = deque(maxlen=_MOST)

    def take(self, out: Array) -> "Arrival":
        """The next message, which is to go to `out`."""
        if not self._ready:
            self._add()
        self._in_use += 1
        self._wanted = min(max(self._wanted, self._in_use + _SPARE), _MOST)
        arrival = Arrival(self, *self._ready.popleft(), out)
        # The peer may have sent this last message, and left.
        with suppress(RuntimeError):
            while len(self._ready) < self._wanted:
                self._add()
        return arrival

    def _add(self) -> None:
        slot = self._free.pop() if self._free else _new_slot()
        self._ready.append((slot, self._post(slot)))

    def give_back(self, slot: Array) -> None:
        self._in_use -= 1
        self._free.append(slot)

    def retire(self, keep: list[object]) -> None:
        """A receive cannot be taken back, so `keep` gets them. Their memory is given up."""
        for slot, work in self._ready:
            cast(mmap.mmap, slot.base).madvise(mmap.MADV_DONTNEED)
            keep.append(work)


def _new_slot() -> Array:
    return np.ndarray(LONGEST_MESSAGE, BYTE, mmap.mmap(-1, LONGEST_MESSAGE, mmap.MAP_PRIVATE))


@dataclass(slots=True)
class Arrival:
    """Stands in for the backend's work."""

    source: StandingReceives
    slot: Array
    work: Any
    out: Array

    def wait(self, timeout: timedelta) -> None:
        self.work.wait(timeout)
        self.out[:] = self.slot[: len(self.out)]
        self.source.give_back(self.slot)
