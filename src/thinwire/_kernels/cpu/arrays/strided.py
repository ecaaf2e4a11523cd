"""How kernels walk an array of any strides: as the bytes that it spans, task by task."""

from typing import Any

import numba
from numba.core import cgutils, types
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from thinwire._kernels.cpu.jit import inline


def corner_of(strides: tuple[int, ...]) -> tuple[Any, ...]:
    """An index that picks the element at the lowest address, as an array."""
    return (*(-1 if stride < 0 else 0 for stride in strides), None)


def extent_of(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """How far an array's first element lies above its lowest, and the bytes that it spans."""
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return -sum(each for each in reaches if each < 0), sum(map(abs, reaches)) + itemsize


@inline
def locate(tasks: Any, task: int) -> tuple[int, int, int, int]:
    """Where a task begins in the input, in the output, and in two counts of the caller's.

    `tasks` has a line per loop over tasks, innermost first: its length, then how far one step moves
    each of those four. The last line holds where the input and the output start.
    """
    loops = len(tasks) - 1
    source, target, across, through = tasks[loops, 1], tasks[loops, 2], 0, 0
    for loop in range(loops):
        index = task
        if loop < loops - 1:
            task = numba.int64(numba.uint64(task) // numba.uint64(tasks[loop, 0]))
            index -= task * tasks[loop, 0]
        source += index * tasks[loop, 1]
        target += index * tasks[loop, 2]
        across += index * tasks[loop, 3]
        through += index * tasks[loop, 4]
    return source, target, across, through


def _type_bytes_from(typing_context: Any, corner: Any, length: Any) -> Any:
    """The `length` bytes from the start of `corner`: all that a strided array spans."""
    bytes_type = types.Array(types.uint8, 1, "C", readonly=True)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start = context.make_array(corner)(context, builder, values[0]).data
        array, one = context.make_array(bytes_type)(context, builder), cgutils.intp_t(1)
        data = builder.bitcast(start, cgutils.voidptr_t)
        populate_array(array, data, [values[1]], [one], one, meminfo=None)
        return array._getvalue()

    return bytes_type(corner, length), emit


bytes_from = intrinsic(_type_bytes_from)
