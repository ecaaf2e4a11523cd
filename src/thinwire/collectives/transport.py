"""What a collective needs from a network: ordered messages between pairs of ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TypeAlias

from thinwire._kernels.dtypes import Array

Wait: TypeAlias = Callable[[], None]


class Transport(ABC):
    """Moves bytes between the ranks of one group."""

    rank: int
    size: int

    @abstractmethod
    def start(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> Wait:
        """Start sending to and receiving from other ranks; return a function that waits for both.

        Buffers are flat, contiguous uint8 arrays whose sizes both sides know, and may be empty.
        Only the ranks named take part. Several exchanges may be under way at once, and make
        progress while the caller computes; between two ranks, messages match in the order in
        which they were started. Waiting raises `PeerError` if a peer is gone or time runs out.
        """
