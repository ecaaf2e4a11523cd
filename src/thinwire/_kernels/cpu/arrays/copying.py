"""Copying between any two memory orders. A task is a few rows, or a piece of one."""

import functools
from typing import Any

import numpy as np
from numba import int64

from thinwire._kernels.cpu.arrays.strided import bytes_from, locate
from thinwire._kernels.cpu.dense.tiles import prefetch_ahead
from thinwire._kernels.cpu.jit import Kernel, inline, kernel, reads, writes
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import CACHE_LINE, Memory, traced
from thinwire._kernels.dtypes import BYTE, Array

_AT_ONCE = 4  # scattered elements; LLVM would turn a plain loop into slower gathers

# A place in the source and one in the output, or a step in both; in bytes.
_Pair = tuple[Vector, Vector]


@traced
def _move_line(arrays: tuple[Memory, Memory], at: _Pair, offset: Vector) -> None:
    for memory, start in zip(arrays, at, strict=True):
        prefetch_ahead(memory, start + offset, CACHE_LINE)
    arrays[1].store(at[1] + offset, arrays[0].load(at[0] + offset, CACHE_LINE))


@traced
def _to_next_line(out: Memory, at: Vector) -> Vector:
    address = at.holding(out.builder.ptrtoint(out.array.data, at.value.type)) + at
    return CACHE_LINE - (address & CACHE_LINE - 1)


@inline
def _copy_run(arrays: Any, at: Any, nbytes: int) -> None:
    """Of a line or more. The first and last overlap the others, so that those are aligned."""
    _move_line(arrays, at, 0)
    offset = _to_next_line(arrays[1], at[1])
    while offset < nbytes - CACHE_LINE:
        _move_line(arrays, at, offset)
        offset += CACHE_LINE
    _move_line(arrays, at, nbytes - CACHE_LINE)


@inline
def _moved(at: Any, step: Any, count: int) -> tuple[int, int]:
    return at[0] + count * step[0], at[1] + count * step[1]


@functools.cache
def copier(itemsize: int) -> Kernel:
    """`sizes` has the spans of both arrays, then `length, in a task, steps` for rows and a row."""
    dtype, side = np.dtype(f"u{itemsize}"), min(CACHE_LINE // itemsize, 16)

    def mover(count: int) -> Kernel:
        @traced
        def move(arrays: tuple[Memory, Memory], at: _Pair, step: _Pair) -> None:
            for i in range(count):
                arrays[1].store(at[1] + i * step[1], arrays[0].load(at[0] + i * step[0], 1, dtype))

        return move

    move_one, move_some = mover(1), mover(_AT_ONCE)

    @traced
    def reverse(arrays: tuple[Memory, Memory], at: _Pair) -> None:
        values = arrays[0].load(at[0] - (side - 1) * itemsize, side, dtype)
        arrays[1].store(at[1], values.shuffle(reversed(range(side))))

    @traced
    def transpose(arrays: tuple[Memory, Memory], at: _Pair, down: _Pair, along: _Pair) -> None:
        """A square. Each round of interleaving moves one bit of an index to the other."""
        (source, out), half = arrays, side // 2
        rows = [source.load(at[0] + i * along[0], side, dtype) for i in range(side)]
        for i in range(side):
            source.prefetch(at[0] + i * along[0] + 2 * CACHE_LINE)
        halves = [[at + i // 2 + i % 2 * side for i in range(side)] for at in (0, half)]
        for _ in range(half.bit_length()):
            rows = [rows[i].shuffle(picks, rows[i + half]) for i in range(half) for picks in halves]
        for i, row in enumerate(rows):
            out.store(at[1] + i * down[1], row)

    @kernel(reads(BYTE), writes(BYTE), reads(np.int64, 2), reads(np.int64), int64, int64)
    def copy(source: Array, out: Array, tasks: Array, sizes: Array, first: int, last: int) -> None:
        arrays = bytes_from(source, sizes[0]), bytes_from(out, sizes[1])
        down, along = (sizes[4], sizes[5]), (sizes[8], sizes[9])
        for task in range(first, last):
            from_, to, row, column = locate(tasks, task)
            rows, columns = min(sizes[2] - row, sizes[3]), min(sizes[6] - column, sizes[7])
            if down[0] == along[1] == itemsize and min(rows, columns) >= side:
                for i in range(0, rows, side):  # the last squares overlap the ones before
                    start = _moved((from_, to), down, min(i, rows - side))
                    for j in range(0, columns, side):
                        transpose(arrays, _moved(start, along, min(j, columns - side)), down, along)
                continue
            for i in range(rows):
                start, done = _moved((from_, to), down, i), 0
                if along[0] == along[1] == itemsize and columns * itemsize >= CACHE_LINE:
                    _copy_run(arrays, start, columns * itemsize)
                    continue
                while -along[0] == along[1] == itemsize and done + side <= columns:
                    reverse(arrays, _moved(start, along, done))
                    done += side
                while done + _AT_ONCE <= columns:
                    move_some(arrays, _moved(start, along, done), along)
                    done += _AT_ONCE
                while done < columns:
                    move_one(arrays, _moved(start, along, done), along)
                    done += 1

    return copy
