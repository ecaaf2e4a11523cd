"""Copying between memory orders, which NumPy does with a cache miss per element."""

import numpy as np

from thinwire._kernels.dtypes import Array, Buffer

_FITS_THE_CACHE = 1 << 16  # elements


def flattened(buffer: Buffer) -> Buffer:
    """The values in C order: a view if they lie so, and otherwise a copy."""
    if not isinstance(buffer, np.ndarray) or buffer.flags.c_contiguous:
        return buffer.ravel()
    result = np.empty(buffer.shape, buffer.dtype)
    copy_into(result, buffer)
    return result.ravel()


def copy_into(out: Buffer, values: Buffer) -> None:
    """`out[...] = values`, for equal shapes."""
    is_large = isinstance(out, np.ndarray) and out.size > _FITS_THE_CACHE
    if not is_large or (axis := _innermost(out)) == _innermost(values):
        out[...] = values
        return
    # Each element of a strip's width holds a cache line. Round strides compete for few places.
    width = 256 if values.strides[axis] % 1024 else 16
    out, values = np.moveaxis(out, axis, 0), np.moveaxis(values, axis, 0)
    width = max(width, _FITS_THE_CACHE * len(out) // out.size)
    for start in range(0, len(out), width):
        out[start : start + width] = values[start : start + width]


def _innermost(array: Array) -> int:
    axes = (axis for axis in range(array.ndim) if array.shape[axis] > 1)
    return min(axes, key=lambda axis: abs(array.strides[axis]))
