"""Converting between coordinates and flat indices."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from thinwire._kernels.cpu import pool
from thinwire._kernels.cpu.arrays.raveling import axis_table, raveler, unraveler
from thinwire._kernels.dtypes import Array, Buffer
from thinwire.arrays.integers import INT64, INT64_MAX, whole_numbers
from thinwire.arrays.interop import like
from thinwire.arrays.sparse import on_device
from thinwire.arrays.sparse.coordinates import as_coords, as_integers
from thinwire.arrays.uncompiled import uncompiled

type Sizes = tuple[int, ...]

_MODES = ("raise", "clip", "wrap")


@uncompiled
def ravel(
    coords: Any,
    shape: Iterable[int] | int,
    strides: Iterable[int] | int | None = None,
    mode: str = "raise",
) -> Any:
    """The int64 flat index, `sum(row * strides)`, of each row of `coords`.

    `strides` count elements, and default to C order. A coordinate that is negative or too large is
    a `ValueError` under mode "raise", moves to the nearer end of its axis under "clip", and is
    taken modulo the axis's length under "wrap".
    """
    rows = as_coords(coords)
    shape = whole_numbers(shape, "shape")
    strides = None if strides is None else whole_numbers(strides, "strides")
    axes = _ravel_table(shape, strides)
    if mode not in _MODES and (mode := str(mode).strip().lower()) not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(_MODES)}, not {mode!r}")
    nnz, rank = rows.shape
    if rank != len(shape):
        raise ValueError(f"coords of shape (nnz, rank) = {(nnz, rank)} do not fit shape {shape}")
    if nnz and 0 in shape:
        raise _coordinate_error(rows, 0, shape, shape.index(0))
    if isinstance(rows, np.ndarray):
        out = np.empty(nnz, INT64)
        kernel = raveler(rows.dtype, rank, mode)
        faults = pool.run(kernel, nnz, rows.nbytes + 8 * nnz, rows, axes, out)
    else:
        out, faults = on_device.ravel(rows, shape, _checked_strides(shape, strides), mode)
    for row in faults:
        if row >= 0:
            axis = next(a for a in range(rank) if not 0 <= rows[row, a].item() < shape[a])
            raise _coordinate_error(rows, row, shape, axis)
    return like(out, coords)


@uncompiled
def unravel(
    flat: Any, shape: Iterable[int] | int, strides: Iterable[int] | int | None = None
) -> Any:
    """The int64 coordinates of flat indices, along a new last axis: the inverse of `ravel`.

    An index that is negative, past the end, or in a gap that the strides leave is a `ValueError`.
    So are strides that overlap or interleave.
    """
    given = as_integers(flat, "flat")
    shape = whole_numbers(shape, "shape")
    strides = None if strides is None else whole_numbers(strides, "strides")
    axes, order = _unravel_table(shape, strides)
    indices = given.ravel()
    if isinstance(given, np.ndarray):
        out = np.empty((given.size, len(shape)), INT64)
        kernel = unraveler(given.dtype, order)
        faults = pool.run(kernel, given.size, given.nbytes + out.nbytes, indices, axes, out)
    else:
        out, faults = on_device.unravel(indices, shape, _checked_strides(shape, strides), order)
    for row in faults:
        if row >= 0:
            raise _index_error(indices[row].item(), row, shape, _checked_strides(shape, strides))
    return like(out if given.ndim == 1 else out.reshape(*given.shape, len(shape)), flat)


def _checked_strides(shape: Sizes, strides: Sizes | None) -> Sizes:
    """The strides to use. An axis with no second element gets one that no index reaches."""
    if min(shape, default=0) < 0:
        raise ValueError(f"shape {shape} has a negative length")
    if math.prod(filter(None, shape)) > INT64_MAX:
        raise ValueError(f"shape {shape} overflows int64")
    if strides is None:
        strides = tuple(math.prod(filter(None, shape[axis + 1 :])) for axis in range(len(shape)))
    if len(strides) != len(shape):
        raise ValueError(f"strides {strides} do not have one entry per axis of shape {shape}")
    moving = [(length, step) for length, step in zip(shape, strides, strict=True) if length > 1]
    if any(step < 0 for _, step in moving):
        raise ValueError(f"strides {strides} must not be negative")
    if sum((length - 1) * step for length, step in moving) > INT64_MAX:
        raise ValueError(f"shape {shape} with strides {strides} overflows int64")
    return tuple(step if n > 1 else INT64_MAX + 1 for n, step in zip(shape, strides, strict=True))


def _outermost_first(strides: Sizes) -> Sizes:
    return tuple(sorted(range(len(strides)), key=strides.__getitem__, reverse=True))


@functools.lru_cache(256)
def _ravel_table(shape: Sizes, strides: Sizes | None) -> Array:
    return axis_table(shape, _checked_strides(shape, strides), shape)


@functools.lru_cache(256)
def _unravel_table(shape: Sizes, strides: Sizes | None) -> tuple[Array, Sizes]:
    steps = _checked_strides(shape, strides)
    axes, reach = _outermost_first(steps), 0
    for axis in reversed(axes):
        if steps[axis] <= reach and 0 not in shape:
            raise ValueError(
                f"cannot unravel shape {shape} with strides {strides}: "
                f"axis {axis} overlaps or interleaves with another"
            )
        reach += (shape[axis] - 1) * steps[axis]
    return axis_table(shape, steps, steps), axes


def _coordinate_error(rows: Buffer, row: int, shape: Sizes, axis: int) -> ValueError:
    fault = f"is out of range for axis {axis} of shape {shape}"
    return ValueError(f"coordinate {rows[row, axis].item()} in row {row} {fault}")


def _index_error(index: int, row: int, shape: Sizes, strides: Sizes) -> ValueError:
    rest, fault = index, "is out of range for"
    for axis in _outermost_first(strides):
        if shape[axis] != 1:
            coordinate, rest = divmod(rest, max(strides[axis], 1))
            if not 0 <= coordinate < shape[axis]:
                fault = f"is out of range for axis {axis} of"
                break
            fault = f"falls between two elements along axis {axis} of"
    return ValueError(f"flat index {index} in row {row} {fault} shape {shape}")
