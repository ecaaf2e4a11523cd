"""Leaving the zeros out of messages, where a message may be shorter than its receiver expects.

Most of an embedding's gradient is zero, and so is most of its payload. A squeezed message is a 1,
a bit for each block of 32 bytes that is set unless the block is zero, those blocks, and the bytes
that fill no block.
"""

from collections.abc import Callable, Mapping

import numpy as np

from thinwire._kernels.dtypes import Array
from thinwire.collectives.transport import LONGEST_PIECE, Transport, Wait

_BLOCK = np.dtype("V32")
# A message is squeezed if, in a sample of its words, this share is zero.
_SAMPLE_STEP, _WORTHWHILE = 61, 1 / 16
_SHORTEST = 4096


class Squeezed(Transport):
    """Carries messages whose first byte is zero, and counts the bytes that are really sent."""

    def __init__(self, inner: Transport, count: Callable[[int], None]) -> None:
        self.rank, self.size, self._inner, self._count = inner.rank, inner.size, inner, count

    def start(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> Wait:
        distinct = {id(message): message for message in sends.values()}
        short = {key: squeeze(message) for key, message in distinct.items()}
        lengths = {peer: len(message) for peer, message in sends.items()}
        sends = {peer: short[id(message)] for peer, message in sends.items()}
        self._count(sum(map(len, sends.values())))
        arrived = self._inner.start_shortened(sends, receives, lengths)

        def wait() -> None:
            arrived()
            for message in receives.values():
                restore(message)

        return wait


def _split(message: Array) -> tuple[Array, Array]:
    whole = len(message) - len(message) % _BLOCK.itemsize
    return message[:whole].view(_BLOCK), message[whole:]


def is_worthwhile(message: Array) -> bool:
    """Whether the message is long enough, and enough of a sample of its words are zero."""
    if len(message) < _SHORTEST:
        return False
    step = _SAMPLE_STEP * (len(message) >> 19 | 1)  # which reads about a thousand at most
    sample = np.ndarray(len(message) // (8 * step), np.uint64, message, 0, 8 * step)
    return int(np.count_nonzero(sample)) <= (1 - _WORTHWHILE) * len(sample)


def squeeze(message: Array) -> Array:
    """The squeezed message, or the message itself if that would gain little."""
    if len(message) > LONGEST_PIECE or not is_worthwhile(message):
        return message
    blocks, tail = _split(message)
    words = blocks.view(np.uint64)
    used = (words != 0).view(np.uint32) != 0
    parts = np.ones(1, np.uint8), np.packbits(used), blocks.compress(used).view(np.uint8), tail
    return np.concatenate(parts) if sum(map(len, parts)) < len(message) else message


def restore(message: Array) -> None:
    """Undo `squeeze` in place. `message` has its full length, and begins with what arrived."""
    if not message[0]:
        return
    blocks, tail = _split(message)
    start = 1 + -(-len(blocks) // 8)
    used = np.unpackbits(message[1:start], count=len(blocks)).view(bool).nonzero()[0]
    sent, sent_tail = _split(message[start:][: len(used) * _BLOCK.itemsize + len(tail)].copy())
    message[:] = 0
    blocks[used], tail[:] = sent, sent_tail
