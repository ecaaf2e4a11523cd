"""Putting the axes of any strided array in memory order, and its results back in theirs."""

from dataclasses import dataclass

import numpy as np

from thinwire._kernels.cpu import crew
from thinwire._kernels.cpu.arrays.reduce_rules import COMBINED_BY
from thinwire._kernels.cpu.arrays.strided import corner_of
from thinwire._kernels.cpu.programs import Program, Slot
from thinwire._kernels.dtypes import Array, DType, storage
from thinwire.arrays.reduce_plan import Axis, Pass, inwardness, plan_passes


@dataclass(frozen=True, slots=True)
class Reduction:
    """A reduction of non-empty arrays with one dtype, shape and strides."""

    # Its slots are for the first element and the output. It says if any may have been out of range.
    program: Program
    dtype: DType
    shape: tuple[int, ...]
    # How the output holds the result, if not in C order: its size, first byte, and strides.
    arrangement: tuple[int, int, tuple[int, ...]] | None

    def run(self, x: Array | int) -> tuple[Array, bool]:
        """The result for an array, or for its address, and what `program` says."""
        if self.arrangement is None:
            result = np.empty(self.shape, self.dtype)
            return result, self.program.run(x, result)
        size, offset, strides = self.arrangement
        values = np.empty(size, self.dtype)
        doubtful = self.program.run(x, values)
        result = np.ndarray(self.shape, self.dtype, values.view(np.uint8), offset, strides)
        # Tensors cannot have negative strides, and no element of a result should alias another.
        return result.copy() if offset or result.size > size else result, doubtful


def _launch(passes: list[Pass], values: Array, out: Array) -> None:
    for step in passes:
        source = storage(values)
        values = out if step is passes[-1] else np.empty(step.size, step.dtype)
        for kernel, count, nbytes, tables, safe in step.launches:
            crew.run(kernel, count, nbytes, source, storage(values), *tables, safe=safe)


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
    passes = plan_passes(op, source, result, kept, reduced, start)

    def launch(x: Slot, out: Slot) -> None:
        corner = x.array(shape, source, strides)[corner_of(strides)]
        _launch(passes, corner, out.array((passes[-1].size,), result))

    arrangement = None if in_c_order else (passes[-1].size, offset, strides_out)
    return Reduction(Program(launch, 2), result, shape_out, arrangement)


def result_shape(shape: tuple[int, ...], axes: tuple[int, ...], keepdims: bool) -> tuple[int, ...]:
    """What is left of `shape` when `axes` are reduced."""
    return tuple(1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes)
