"""Putting the axes of any strided array in memory order, and its results back in theirs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from thinwire._kernels.cpu import crew
from thinwire._kernels.cpu.arrays.reduce_rules import COMBINED_BY
from thinwire._kernels.cpu.arrays.strided import corner_of
from thinwire._kernels.dtypes import Array, DType, storage
from thinwire.arrays.reduce_plan import Axis, Pass, inwardness, plan_passes


@dataclass(frozen=True, slots=True)
class Reduction:
    """A reduction of non-empty arrays with one dtype, shape and strides."""

    corner: tuple[Any, ...]
    passes: tuple[Pass, ...]
    shape: tuple[int, ...]
    # How the last pass's output holds the result, if not in C order: first byte, and strides.
    arrangement: tuple[int, tuple[int, ...]] | None

    def run(self, x: Array, out: Array | None = None) -> tuple[Array, bool]:
        """The result, and whether any of it may have been out of range.

        `out` is flat and contiguous, and only for a reduction with no `arrangement`.
        """
        values, doubtful, last = x[self.corner], False, self.passes[-1]
        for step in self.passes:
            source = storage(values)
            values = out if step is last and out is not None else np.empty(step.size, step.dtype)
            target = storage(values)
            for kernel, count, nbytes, (tasks, rows, sizes), safe in step.launches:
                # Going through the crew would add a third to a tiny call.
                if nbytes < 2 * crew.MIN_BYTES_PER_THREAD:
                    bits = kernel(source, target, tasks, rows, sizes, 0, count)
                else:
                    bits = crew.run(kernel, count, nbytes, source, target, tasks, rows, sizes)
                doubtful = doubtful or bits > safe
        if self.arrangement is None:
            return values.reshape(self.shape), doubtful
        offset, strides = self.arrangement
        result: Array = np.ndarray(self.shape, values.dtype, values.view(np.uint8), offset, strides)
        # Tensors cannot have negative strides, and no element of a result should alias another.
        return result.copy() if offset or result.size > values.size else result, doubtful


def reduction(
    op: str,
    source: DType,
    result: DType,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    axes: tuple[int, ...],
    keepdims: bool,
) -> Reduction:
    """Plan to reduce `axes`, and compile the kernels that this needs."""
    loops = list(map(Axis, shape, strides))
    repeats_matter = COMBINED_BY[op] in ("sum", "prod")
    walked = [
        i
        for i in sorted(range(len(shape)), key=lambda i: inwardness(loops[i]))
        if shape[i] > 1 and (strides[i] or (i in axes and repeats_matter))
    ]
    reduced = [Axis(shape[i], abs(strides[i])) for i in walked if i in axes]

    kept: list[Axis] = []
    result_strides = [0] * len(shape)
    start, offset, step = 0, 0, result.itemsize
    for i in (i for i in reversed(walked) if i not in axes):
        length, stride = loops[i]
        result_strides[i] = step
        if stride < 0 and i == walked[-1]:
            # Lanes load fastest forwards, so these results come out backwards.
            stride, offset, result_strides[i] = -stride, (length - 1) * step, -step
        start += (length - 1) * max(-stride, 0)
        kept.insert(0, Axis(length, stride))
        step *= length

    shape_out = result_shape(shape, axes, keepdims)
    strides_out = tuple(s for i, s in enumerate(result_strides) if keepdims or i not in axes)
    long_axes = [i for i, length in enumerate(shape) if length > 1 and i not in axes]
    in_c_order = not offset and long_axes == [i for i in walked if i not in axes]
    return Reduction(
        corner=corner_of(strides),
        passes=tuple(plan_passes(op, source, result, kept, reduced, start)),
        shape=shape_out,
        arrangement=None if in_c_order else (offset, strides_out),
    )


def result_shape(shape: tuple[int, ...], axes: tuple[int, ...], keepdims: bool) -> tuple[int, ...]:
    """What is left of `shape` when `axes` are reduced."""
    return tuple(1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes)
