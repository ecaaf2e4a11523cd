"""What sparse codecs have in common. A segment's bytes are its positions if any, then its values.

Positions pass between kernels' parts a task at a time, as uint16 offsets from the task's start.
"""

import functools
from typing import Any

import numpy as np

from thinwire._kernels.cpu.dense.tiles import rounded
from thinwire._kernels.cpu.jit import Kernel, inline
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, stack_array, traced
from thinwire._kernels.dtypes import Array, DType
from thinwire._kernels.layout import TASK

# With room for a last, partly used vector.
task_offsets = stack_array(np.uint16, TASK + 64)


@inline
def task_span(segment: Any, task: int) -> tuple[int, int]:
    """Where a task begins and ends in its segment."""
    begin = (task - segment.first_task) * TASK
    return begin, min(begin + TASK, segment.count)


@inline
def wrapped(index: int, kept: int) -> int:
    """A task's run of values may pass the last one, and go on from the first."""
    return index - kept if index >= kept else index


@functools.cache
def gatherer(dtype: DType, stored: DType) -> Kernel:
    """A helper that stores `values[offsets[:count]]` as a segment's values from `first` on."""

    @traced
    def move(values: Memory, at: Vector, sent: Memory, index: Vector) -> None:
        value = values.load(at, 1, dtype)
        sent.store(index * stored.itemsize, value if dtype == stored else rounded(value, stored))

    @inline
    def gather(
        values: Array, offsets: Array, first: int, count: int, own: Array, share: Any
    ) -> None:
        sent, kept = own[share.position_bytes :], share.kept
        for i in range(count):
            move(values, offsets[i], sent, wrapped(first + i, kept))

    return gather
