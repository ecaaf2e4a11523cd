"""Copying between memory orders, which NumPy does on one thread, with a cache miss per element."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from thinwire._kernels.cpu import crew
from thinwire._kernels.cpu.arrays.copying import copier
from thinwire._kernels.cpu.arrays.strided import corner_of, extent_of
from thinwire._kernels.dtypes import BYTE, Array, Buffer

_FEW = 1 << 15  # elements, up to which NumPy is done before a kernel would gain
_TASK = 1 << 14  # elements
_TRANSPOSED_ROW = 256  # in a task; each comes from another page
_SHORT = 8  # a loop over this few elements is slow


def flattened(buffer: Buffer) -> Buffer:
    """The values in C order: a view if they lie so, and otherwise a copy."""
    if not isinstance(buffer, np.ndarray) or buffer.flags.c_contiguous:
        return buffer.ravel()
    return copied(buffer).ravel()


def copied(array: Array) -> Array:
    """A copy in C order."""
    result = np.empty(array.shape, array.dtype)
    copy_into(result, array)
    return result


def copy_into(out: Buffer, values: Buffer) -> None:
    """`out[...] = values`, for numbers of one shape and dtype that share no memory."""
    is_few = isinstance(out, np.ndarray) and out.size <= _FEW and not crew.recorder.get()
    if is_few or not isinstance(out, np.ndarray) or out.itemsize > 8:
        out[...] = values
        return
    corners, count, effort, tables = _plan(out.shape, values.strides, out.strides, out.itemsize)
    arrays = values[corners[0]].view(BYTE), out[corners[1]].view(BYTE)
    crew.run(copier(out.itemsize), count, effort, *arrays, *tables)


class _Axis(NamedTuple):
    length: int
    source: int  # bytes per step
    out: int


@functools.lru_cache(maxsize=256)
def _plan(
    shape: tuple[int, ...], source: tuple[int, ...], out: tuple[int, ...], itemsize: int
) -> tuple[Any, int, int, tuple[Array, Array]]:
    along, *others = _merged([*map(_Axis, shape, source, out)]) or [_Axis(1, itemsize, itemsize)]
    down = min(others, key=lambda axis: abs(axis.source), default=_Axis(1, 0, 0))
    transposes = bool(others) and abs(down.source) < abs(along.source)
    others = [axis for axis in others if axis is not down]
    if along.length <= _SHORT < down.length:
        along, down = down, along
    columns = min(along.length, _TRANSPOSED_ROW if transposes else _TASK)
    columns = min(columns, _TASK // min(down.length, _SHORT))
    rows = _TASK // columns & -16 or _TASK // columns

    def cut(axis: _Axis, step: int) -> list[int]:
        return [-(-axis.length // step), step * axis.source, step * axis.out]

    loops = [[*cut(down, rows), rows, 0], [*cut(along, columns), 0, columns]]
    loops += [[*axis, 0, 0] for axis in others]
    loops.sort(key=lambda loop: abs(loop[2]))  # tasks follow each other through the output
    starts, spans = zip(*(extent_of(shape, each, itemsize) for each in (source, out)), strict=True)
    sizes = [*spans, down.length, rows, *down[1:], along.length, columns, *along[1:]]
    tables = np.array([*loops, [1, *starts, 0, 0]], np.int64), np.array(sizes, np.int64)
    effort = math.prod(shape) * (2 * itemsize if along[1:] == (itemsize, itemsize) else 16)
    return (corner_of(source), corner_of(out)), math.prod(each[0] for each in loops), effort, tables


def _merged(axes: list[_Axis]) -> list[_Axis]:
    """The same copy in as few loops as possible, from the output's innermost."""
    merged: list[_Axis] = []
    for axis in sorted((axis for axis in axes if axis.length > 1), key=lambda axis: abs(axis.out)):
        if merged and axis[1:] == tuple(merged[-1].length * step for step in merged[-1][1:]):
            merged[-1] = merged[-1]._replace(length=merged[-1].length * axis.length)
        else:
            merged.append(axis)
    return merged
