"""Which device's kernels serve a buffer."""

import functools
import os
import shutil
import sys
import warnings
from importlib import metadata
from typing import Any, cast

import numpy as np

from thinwire import extras
from thinwire._kernels.cpu.host import Host
from thinwire._kernels.device import Device
from thinwire._kernels.dtypes import Buffer

HOST = cast(Device, Host())

_OLDEST_TRITON, _OLDEST_GPU = (3, 7), (8, 0)


def device_of(buffer: Buffer) -> Device:
    return HOST if isinstance(buffer, np.ndarray) else _gpu(buffer.device)


@functools.cache
def has_kernels(place: Any) -> bool:
    """Whether tensors on this torch device stay there. All others are handled on the host."""
    torch = sys.modules["torch"]
    if place.type != "cuda" or torch.version.hip:
        return False
    return torch.cuda.get_device_capability(place) >= _OLDEST_GPU and _triton_works()


def _triton_works() -> bool:
    """PyTorch brings Triton along, but often an older one, or none of the C compiler it needs."""
    try:
        release = tuple(map(int, metadata.version("triton").split(".")[:2]))
    except metadata.PackageNotFoundError:
        release = ()
    if release < _OLDEST_TRITON:
        lack = extras.advice("triton", "Work on the GPU itself")
    elif not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        lack = "Triton needs a C compiler: install gcc or clang."
    else:
        return True
    warnings.warn(f"thinwire copies CUDA tensors to the host and back. {lack}", stacklevel=1)
    return False


@functools.cache
def _gpu(place: Any) -> Device:
    from thinwire._kernels.gpu.cuda import Cuda

    return cast(Device, Cuda(place))
