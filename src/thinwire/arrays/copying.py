"""Copying between memory orders, which NumPy does with a cache miss per element."""

import numpy as np

from thinwire._kernels.cpu import pool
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
    if not isinstance(out, np.ndarray) or out.size <= _FITS_THE_CACHE:
        out[...] = values
        return
    axis, *outer = _from_the_inside(out)
    if axis == _from_the_inside(values)[0]:
        axis, width = outer[-1] if outer else axis, out.size
    else:
        # Each element of a strip's width holds a cache line. Round strides compete for few places.
        width = 256 if values.strides[axis] % 1024 else 16
        width = max(width, _FITS_THE_CACHE * out.shape[axis] // out.size)
    out, values = out.swapaxes(0, axis), values.swapaxes(0, axis)

    def copy_strips(first: int, last: int) -> None:
        for start in range(first, last, width):
            strip = slice(start, min(start + width, last))
            out[strip] = values[strip]

    pool.run(copy_strips, len(out), out.nbytes)


def _from_the_inside(array: Array) -> list[int]:
    axes = (axis for axis in range(array.ndim) if array.shape[axis] > 1)
    return sorted(axes, key=lambda axis: abs(array.strides[axis]))
