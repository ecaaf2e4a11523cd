"""The one loop that reads values tile by tile, to blend, encode and measure them."""

import functools
from typing import Any

import numpy as np
from numba import int64, uint64

from thinwire._kernels.cpu import crew
from thinwire._kernels.cpu.dense import row_masks
from thinwire._kernels.cpu.dense.norms import rules
from thinwire._kernels.cpu.dense.tile_codes import tile_code
from thinwire._kernels.cpu.dense.tiles import (
    Tile,
    copy,
    load_tile,
    norm_loader,
    padded,
    prefetch_ahead,
    random_counter,
    reduced,
    store_tile,
)
from thinwire._kernels.cpu.jit import Kernel, kernel, reads, writes
from thinwire._kernels.cpu.shortcuts import replaced_if
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, stack_array, tail, traced
from thinwire._kernels.dtypes import FLOAT32, FLOAT64, Array, DType, storage, working
from thinwire._kernels.formats import Norm, TileFormat
from thinwire._kernels.layout import SEGMENT, TASK, TILE, Blend, Layout


@traced
def _skip(*arguments: Any) -> None:
    return None


@traced
def _is_zero(tile: Tile) -> Vector:
    may_be = tile[0].shuffle([0]) == 0
    return replaced_if(may_be, [may_be], lambda: [reduced("amax", tile) == 0])[0]


_NO_PAYLOAD, _NO_PARTS = np.empty(0, np.uint8), np.empty(0)
_NO_BLEND = {
    dtype: Blend(np.empty(0), np.empty(0, dtype), np.empty(0, dtype))
    for dtype in (FLOAT32, FLOAT64)
}


@functools.cache
def _scanner(dtype: DType, tiles: TileFormat | None, norm: Norm | None, blends: bool) -> Kernel:
    work = working(dtype)
    encode = tile_code(tiles).encode if tiles else _skip
    tile_bytes, norm_bytes, truncates = tiles[2:] if tiles else (0, 0, False)
    # Rotating costs far more than looking, and an embedding's gradient is mostly zeros.
    skips_zeros = tiles is not None and tiles.kind in ("rotated", "minifloat")
    (measure, combine), measures = rules(norm), norm is not None
    load_norm = norm_loader(norm_bytes, dtype)
    short_values, short_state = stack_array(dtype, TILE), stack_array(work, TILE)
    short_output = stack_array(np.uint8, tile_bytes)

    @traced
    def load(values: Memory, carried: Memory, result: Memory, weight: Vector) -> Tile:
        prefetch_ahead(values)
        tile = load_tile(values, dtype)
        if blends:
            prefetch_ahead(carried)
            extras = load_tile(carried, work)
            tile = [vector + extra * weight for vector, extra in zip(tile, extras, strict=True)]
            store_tile(result, tile)
        return tile

    @kernel(
        *(reads(dtype), reads(SEGMENT), reads(np.int64), writes(np.uint8), uint64),
        *(reads(np.float64), reads(work), writes(work), writes(np.float64), int64, int64),
    )
    def scan(
        values: Array,
        segments: Array,
        task_segments: Array,
        payload: Array,
        seed: int,
        weights: Array,
        carried: Array,
        result: Array,
        measured: Array,
        first: int,
        last: int,
    ) -> None:
        spare_values, spare_state, spare_output = short_values(), short_state(), short_output()
        for task in range(first, last):
            segment = segments[task_segments[task]]
            weight = weights[task_segments[task]] if blends else 0.0
            scale = load_norm(payload, segment.offset)
            begin, statistic = (task - segment.first_task) * TASK, 0.0
            for i in range(begin, min(begin + TASK, segment.count), TILE):
                count, at = segment.count - i, segment.offset + norm_bytes + i // TILE * tile_bytes
                source, output = tail(values, segment.start + i), tail(payload, at)
                old, new = tail(carried, segment.state + i), tail(result, segment.state + i)
                if count < TILE:
                    source = padded(spare_values, source, count)
                    output = spare_output if truncates else output
                    if blends:
                        old = new = padded(spare_state, old, count)
                tile = load(source, old, new, weight)
                counter = random_counter(seed, segment.tensor, segment.position + i)
                if skips_zeros and _is_zero(tile):
                    padded(output[:tile_bytes], output, 0)
                else:
                    encode(tile, output, counter, scale)
                statistic = combine(statistic, measure(tile))
                if count < TILE and blends:
                    copy(tail(result, segment.state + i), new, count)
                if count < TILE and truncates:
                    copy(tail(payload, at), output, -(-count * tile_bytes // TILE))
            if measures:
                measured[task] = statistic

    return scan


def scan(
    values: Array,
    layout: Layout,
    tiles: TileFormat | None = None,
    payload: Array = _NO_PAYLOAD,
    seed: int = 0,
    *,
    blend: Blend | None = None,
    norm: Norm | None = None,
    masks: bool = False,
) -> Array:
    """In one pass: apply `blend`, store `tiles`, and return each task's part of `norm`."""
    dtype, tasks = values.dtype, layout.task_segments
    measured = _NO_PARTS if norm is None else np.empty(len(tasks))
    weights, carried, result = blend or _NO_BLEND[working(dtype)]
    crew.run(
        _scanner(dtype, tiles, norm, blend is not None),
        len(tasks),
        layout.count * 4,
        storage(values),
        layout.segments,
        tasks,
        payload,
        seed,
        weights,
        carried,
        result,
        measured,
    )
    if masks:
        row_masks.write(values, layout, payload, None)
    return measured
