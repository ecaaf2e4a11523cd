"""An all-gather with few messages: each rank passes on what it has heard so far.

This is Bruck's algorithm. A rank holds the messages of itself and the next ranks, and each round
multiplies their number by `FAN_OUT`. So 1,024 ranks take four rounds, and each sends 22 messages.
"""

import struct
from collections.abc import Iterator, Mapping

import numpy as np

from thinwire._kernels.dtypes import BYTE, Array

FAN_OUT = 8

_LOST = struct.Struct("<i")  # begins each message: a rank that the sender has lost, or -1


class Relay:
    def __init__(self, rank: int, size: int, message: bytes) -> None:
        self._rank, self._size, self._length = rank, size, len(message)
        self._heard = bytearray(message)
        self.lost = -1

    def rounds(self) -> Iterator[tuple[dict[int, Array], dict[int, Array]]]:
        """Each round's sends and receives. Resume once they have arrived."""
        rank, size, held = self._rank, self._size, 1
        while held < size:
            news = np.frombuffer(bytearray(_LOST.pack(self.lost)) + self._heard, BYTE)
            sends, receives = {}, {}
            for distance in range(held, min(held * FAN_OUT, size), held):
                part = news[: _LOST.size + min(held, size - distance) * self._length]
                sends[(rank - distance) % size] = part
                receives[(rank + distance) % size] = part.copy()
            yield sends, receives
            for part in receives.values():
                self._heard += part[_LOST.size :].data
            held *= FAN_OUT

    def reported_lost(self, receives: Mapping[int, Array]) -> int | None:
        """A rank that one of this round's senders has lost."""
        lost = max(_LOST.unpack_from(part.data)[0] for part in receives.values())
        return lost if lost >= 0 else None

    def joined(self) -> bytearray:
        """After the last round, all messages in rank order."""
        rank_0s = (self._size - self._rank) * self._length
        return self._heard[rank_0s:] + self._heard[:rank_0s]
