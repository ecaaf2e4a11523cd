"""Which device's kernels serve a buffer."""

from typing import Any, cast

from thinwire._kernels.cpu.host import Host
from thinwire._kernels.device import Device
from thinwire._kernels.dtypes import Buffer

HOST = cast(Device, Host())


def device_of(buffer: Buffer) -> Device:
    return HOST


def has_kernels(place: Any) -> bool:
    """Whether tensors on this torch device stay there. All others are handled on the host."""
    return False
