"""The element types that kernels handle."""

import functools
import sys
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Buffer = Any  # an array, or a tensor on a GPU; see device.py
type DType = np.dtype[Any]

BOOL, BYTE = np.dtype(bool), np.dtype(np.uint8)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, ("float16", "float32", "float64"))
HALVES: tuple[DType, ...] = (FLOAT16, BFLOAT16)
FLOATS: tuple[DType, ...] = (*HALVES, FLOAT32, FLOAT64)
INTEGERS: tuple[DType, ...] = tuple(
    np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)
)
REALS: tuple[DType, ...] = (*FLOATS, *INTEGERS, np.dtype(bool))
COMPLEXES: tuple[DType, ...] = (np.dtype(np.complex64), np.dtype(np.complex128))


def unsigned(dtype: DType) -> DType:
    """The unsigned integer type of the same width."""
    return np.dtype(f"u{dtype.itemsize}")


def stored_as(dtype: DType) -> DType:
    """The type that a kernel sees. Numba has no 16-bit floats, so they go in as their bits."""
    return unsigned(dtype) if dtype in HALVES else dtype


def storage(array: Array) -> Array:
    """View `array` as the type that a kernel sees."""
    return array.view(np.uint16) if array.itemsize == 2 and array.dtype in HALVES else array


@functools.cache
def working(dtype: DType) -> DType:
    """The float type in which values of `dtype` are computed and their state is kept."""
    return FLOAT32 if dtype.itemsize <= 2 or dtype == FLOAT32 else FLOAT64


def to_numpy(tensor: Any, force: bool = True) -> Array:
    """A torch tensor's values, sharing its memory if that is on the CPU. `force` is PyTorch's."""
    torch = sys.modules["torch"]
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy(force=force).view(BFLOAT16)
    return tensor.numpy(force=force)


def to_tensor(array: Array) -> Any:
    """A CPU tensor that shares the array's memory."""
    torch = sys.modules["torch"]
    if array.itemsize == 2 and array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
