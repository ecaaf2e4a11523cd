"""Which device's kernels serve a buffer."""

import functools
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from thinwire import extras
from thinwire._kernels.cpu.host import Host
from thinwire._kernels.device import Device
from thinwire._kernels.dtypes import Buffer

if TYPE_CHECKING:
    from thinwire._kernels.gpu.cuda import Cuda

HOST: Device = Host()


def device_of(buffer: Buffer) -> Device:
    return HOST if isinstance(buffer, np.ndarray) else _gpu(buffer.device)


@functools.cache
def has_kernels(place: Any) -> bool:
    """Whether tensors on this torch device stay there. All others are handled on the host."""
    if place.type != "cuda":  # ROCm's devices have that type too
        return False
    try:
        extras.require("triton", "Work on the GPU itself")
        _gpu(place).try_kernel()
    except Exception as error:  # Triton has no one type for a missing compiler, header or target
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        warnings.warn(
            f"thinwire copies the tensors on {place} to the host and back, as Triton cannot run "
            f"there. It needs a C compiler, Python's headers and a GPU that it supports. {cause}",
            stacklevel=1,
        )
        return False
    return True


@functools.cache
def _gpu(place: Any) -> "Cuda":
    from thinwire._kernels.gpu.cuda import Cuda

    return Cuda(place)
