"""Buffers for the messages of an exchange, and a ring that uses them again and again.

Fresh buffers cost page faults on the host. On a GPU they pile up while the host runs ahead, as
PyTorch reuses what NCCL has sent from only once the GPU is done with it. On one stream, a buffer
can be reused as soon as the stream has been told to wait for its messages.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from thinwire._kernels.device import Device
from thinwire._kernels.dtypes import BYTE, Buffer


class Parts:
    """How a buffer divides: a part for each rank of a team, end to end. This rank is `me`."""

    def __init__(self, lengths: Iterable[int], me: int) -> None:
        self.lengths, self.me = list(lengths), me
        bounds = [0, *itertools.accumulate(self.lengths)]
        self.spans = list(itertools.starmap(slice, itertools.pairwise(bounds)))
        self.nbytes, self.are_even = bounds[-1], len(set(self.lengths)) == 1
        self.others_nbytes = self.nbytes - self.lengths[me]


class Box:
    """Flat bytes in parts. It keeps its views, as each view of a tensor takes microseconds."""

    def __init__(self, whole: Buffer, parts: Parts) -> None:
        self.whole, self.parts, self.own = whole, parts, whole[parts.spans[parts.me]]
        self.views: dict[object, Buffer] = {}  # a team's
        self.memory: _Memory | None = None  # while a ring has lent it

    @functools.cached_property
    def rows(self) -> Buffer:
        """Even parts, as a payload each."""
        return self.whole.reshape(len(self.parts.lengths), -1)

    @functools.cached_property
    def whole_as_row(self) -> Buffer:
        return self.whole[None]

    @functools.cached_property
    def own_as_row(self) -> Buffer:
        return self.own[None]


class _Memory(NamedTuple):
    device: Device
    buffer: Buffer
    boxes: dict[Parts, Box]


class Ring:
    """Holds as many buffers of each size as were ever in use at once.

    It keeps no hold on those in use, so an exchange that raises leaves none behind.
    """

    def __init__(self) -> None:
        self._free: dict[tuple[Device, int], list[_Memory]] = defaultdict(list)

    def take(self, device: Device, parts: Parts) -> Box:
        """It holds zeros or earlier messages, so its padding cannot leak other memory to peers."""
        size = _rounded_up(parts.nbytes)
        free = self._free[device, size]
        memory = free.pop() if free else _Memory(device, device.zeros(size, BYTE), {})
        if (box := memory.boxes.get(parts)) is None:
            box = memory.boxes[parts] = Box(memory.buffer[: parts.nbytes], parts)
        box.memory = memory
        return box

    def give_back(self, box: Box) -> None:
        memory, box.memory = box.memory, None
        assert memory is not None
        self._free[memory.device, _rounded_up(box.parts.nbytes)].append(memory)

    def clear(self) -> None:
        """Let go of all buffers that are not in use."""
        self._free.clear()


@functools.lru_cache(maxsize=4096)
def _rounded_up(nbytes: int) -> int:
    """By a quarter at most, so that similar buckets share their buffers."""
    step = 1 << max(nbytes.bit_length() - 3, 0)
    return -(-nbytes // step) * step
