"""Copying between memory orders, which NumPy does with a cache miss per element."""

import itertools
import math

import numpy as np

from thinwire._kernels.cpu import pool
from thinwire._kernels.dtypes import Array, Buffer

_FITS_THE_CACHE = 1 << 17  # elements
_SHORT = 8  # NumPy's inner loop is slow on this few elements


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
    axes = _from_the_inside(out)
    transposes, extents = axes[0] != _from_the_inside(values)[0], list(out.shape)
    while math.prod(extents) > _FITS_THE_CACHE:
        long_axes = [axis for axis in axes if extents[axis] > 1]
        axis = max(axes, key=extents.__getitem__) if transposes else long_axes[-1]
        extents[axis] = extents[axis] // 2 | 1  # round strides compete for few places in a cache
    if transposes and (length := out.shape[axes[0]]) <= _SHORT:
        joins_the_next = values.strides[axes[1]] == length * values.strides[axes[0]]
        extents[axes[0]] = length if joins_the_next else 1
    cuts = (
        [slice(start, start + extent) for start in range(0, length, extent)]
        for length, extent in zip(out.shape, extents, strict=True)
    )
    blocks = list(itertools.product(*cuts))

    def copy_blocks(first: int, last: int) -> None:
        for block in blocks[first:last]:
            # Reading a block in its own order brings it into the cache at full speed.
            out[block] = values[block].copy("K") if transposes else values[block]

    pool.run(copy_blocks, len(blocks), out.nbytes)


def _from_the_inside(array: Array) -> list[int]:
    axes = (axis for axis in range(array.ndim) if array.shape[axis] > 1)
    return sorted(axes, key=lambda axis: abs(array.strides[axis]))
