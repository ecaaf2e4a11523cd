"""What a collective needs from a network: ordered messages between pairs of ranks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from thinwire._kernels.device import Device
from thinwire._kernels.dtypes import BYTE, Array, Buffer

type Wait = Callable[[], None]

DEFAULT_TIMEOUT = 1800.0  # seconds, as in torch.distributed
# Bytes. Longer messages may travel in pieces: before MPI 4, a count is a C int.
LONGEST_PIECE = 1 << 30


class Transport(ABC):
    """Moves bytes between the ranks of one group."""

    rank: int
    size: int
    machine: str | None = None  # names this rank's machine, in place of what the system says
    reaches_devices = False  # sends straight from a GPU's memory
    takes_short_messages = False  # a message may be shorter than a buffer of one piece
    receives_ahead = False  # see `expect_messages`; all ranks change it at the same point
    # Where ranks are threads, one list with a place for each; see `shares.Lending`.
    lent: list[Any] | None = None

    @abstractmethod
    def start(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> Wait:
        """Start sending to and receiving from other ranks; return a function that waits for both.

        Buffers are flat, contiguous uint8 arrays whose sizes both sides know, and may be empty.
        Only the ranks named take part. Several exchanges may be under way at once, and make
        progress while the caller computes; between two ranks, messages match in the order in
        which they were started. Waiting raises `PeerError` if a peer is gone or time runs out.
        """

    def swap(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> None:
        """`start`, and wait at once."""
        self.start(sends, receives)()

    def start_shortened(
        self, sends: Mapping[int, Array], receives: Mapping[int, Array], lengths: Mapping[int, int]
    ) -> Wait:
        """`start`, for `sends` that may be shorter than the `lengths` that their peers expect."""
        return self.start(sends, receives)

    def expect_messages(self, machines: Sequence[int]) -> None:  # noqa: B027
        """Spare later messages between machines any handshake. All ranks must call this."""

    def start_aside(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> Wait:
        """`start`, for another thread to wait for. That holds up none of the caller's GPU work."""
        return self.start(sends, receives)

    def start_on(
        self, device: Device, sends: Mapping[int, Buffer], receives: Mapping[int, Buffer]
    ) -> Wait:
        """`start`, for buffers on `device`. Unless the network can reach them, they are copied."""
        if device.is_host:
            return self.start(sends, receives)
        distinct = {id(buffer): buffer for buffer in sends.values()}
        copies = {key: device.download(buffer) for key, buffer in distinct.items()}
        staged = {peer: np.empty(len(buffer), BYTE) for peer, buffer in receives.items()}
        arrived = self.start({peer: copies[id(buffer)] for peer, buffer in sends.items()}, staged)

        def wait() -> None:
            arrived()
            while staged:
                peer, message = staged.popitem()
                receives[peer][...] = device.put(message)

        return wait

    def for_place(self, place: Any) -> "Transport":
        """The transport for payloads on the torch device `place`, if all ranks have theirs so."""
        return self

    @property
    def peers(self) -> list[int]:
        """The other ranks, each rank starting with its successor so that none is swamped."""
        return [*range(self.rank + 1, self.size), *range(self.rank)]

    def gather(self, message: bytes) -> bytearray:
        """All ranks' messages, which must be equally long, joined in rank order."""
        joined = bytearray(message) * self.size
        rows = np.ndarray((self.size, len(message)), np.uint8, joined)
        peers = self.peers
        self.swap(dict.fromkeys(peers, rows[self.rank]), {peer: rows[peer] for peer in peers})
        return joined


class Alone(Transport):
    """A group of one; or, for plans that are never run, a stand-in for another transport."""

    def __init__(self, like: Transport | None = None) -> None:
        self.rank, self.size = (like.rank, like.size) if like else (0, 1)

    def start(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> Wait:
        return lambda: None


class Metered(Transport):
    """Counts the bytes that are sent through another transport."""

    def __init__(self, inner: Transport) -> None:
        self.rank, self.size, self.machine = inner.rank, inner.size, inner.machine
        self._inner, self.bytes_sent = inner, 0

    def start(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> Wait:
        self.bytes_sent += sum(buffer.nbytes for buffer in sends.values())
        return self._inner.start(sends, receives)


def as_bytes(array: Array) -> Array:
    """The array as a transport's buffer: a view if it is C-contiguous, or else a copy."""
    return array.ravel().view(np.uint8)


def check_timeout(timeout: float | None) -> float:
    """Refuse a time limit that is not a positive number of seconds. `None` is the default one."""
    if timeout is None:
        return DEFAULT_TIMEOUT
    if not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a positive, finite number of seconds, not {timeout}")
    return timeout
