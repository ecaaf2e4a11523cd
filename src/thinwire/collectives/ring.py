"""Buffers for messages that are used again and again.

PyTorch reuses memory that NCCL has sent from only once the GPU is done with it, so fresh buffers
pile up while the host runs ahead. On one stream, a buffer can be reused as soon as the stream has
been told to wait for its messages.
"""

from collections import defaultdict

from thinwire._kernels.device import Device
from thinwire._kernels.dtypes import BYTE, Buffer


class Ring:
    """Holds as many buffers of each size as were ever in use at once."""

    def __init__(self) -> None:
        self._free: dict[tuple[Device, int], list[Buffer]] = defaultdict(list)
        self._lent: dict[int, tuple[list[Buffer], Buffer]] = {}

    def take(self, device: Device, nbytes: int) -> Buffer:
        """Bytes that hold zeros or earlier messages, so that padding gives nothing else away."""
        # Sizes are rounded up by a quarter at most, so that similar buckets share their buffers.
        step = 1 << max(nbytes.bit_length() - 3, 0)
        size = -(-nbytes // step) * step
        free = self._free[device, size]
        whole = free.pop() if free else device.zeros(size, BYTE)
        buffer = whole[:nbytes]
        self._lent[id(buffer)] = free, whole
        return buffer

    def give_back(self, buffer: Buffer) -> None:
        free, whole = self._lent.pop(id(buffer))
        free.append(whole)

    def clear(self) -> None:
        """Let go of all buffers that are not in use."""
        self._free.clear()


class NoRing(Ring):
    """Fresh buffers, for the host, whose allocator holds nothing back."""

    def take(self, device: Device, nbytes: int) -> Buffer:
        return device.empty(nbytes, BYTE)

    def give_back(self, buffer: Buffer) -> None:
        pass
