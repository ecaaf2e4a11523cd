"""The one loop that decodes tiles: one payload, the mean of several, or a subtraction."""

import functools
import math
from typing import Any

import numpy as np
from numba import int64

from thinwire._kernels.cpu import crew
from thinwire._kernels.cpu.dense import row_masks
from thinwire._kernels.cpu.dense.tile_codes import tile_code
from thinwire._kernels.cpu.dense.tiles import (
    LANES,
    Tile,
    copy,
    kept_finite,
    load_tile,
    norm_loader,
    padded,
    prefetch_ahead,
    random_counter,
    reduced,
    rounded,
    store_tile,
)
from thinwire._kernels.cpu.jit import Kernel, inline, kernel, reads, writes
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, stack_array, tail, traced
from thinwire._kernels.dtypes import Array, DType, storage, working
from thinwire._kernels.formats import TileFormat, for_decoder
from thinwire._kernels.layout import SEGMENT, SOURCE, TASK, TILE, Layout


def _is_finite(tile: Tile) -> Vector:
    return reduced("amax", tile) < math.inf


def _begins_finite(tile: Tile) -> Vector:
    return abs(tile[0].shuffle([0])) < math.inf


@traced
def _is_power_of_two(number: Vector) -> Vector:
    return number.view(np.uint64) << 12 == 0


# Rounding may carry a mean of the largest floats past them.
@traced
def _times(tile: Tile, factor: Vector) -> Tile:
    return [kept_finite(vector, vector * factor, vector.dtype) for vector in tile]


@traced
def _over(tile: Tile, divisor: Vector) -> Tile:
    return [kept_finite(vector, vector / divisor, vector.dtype) for vector in tile]


@inline
def total_weight(sources: Array) -> tuple[float, float]:
    """The sum of the weights, and a power of two that brings it down to 1 or less."""
    weight, safe = 0.0, 1.0
    for source in sources:
        weight += source.weight
    while weight * safe > 1:
        safe /= 2
    return weight, safe


@functools.cache
def _decoder(
    dtype: DType, tiles: TileFormat, is_mean: bool, subtracts: bool, has_masks: bool
) -> Kernel:
    work = working(dtype)
    target = work if subtracts else dtype
    code, (tile_bytes, norm_bytes, truncates) = tile_code(tiles), tiles[2:]
    decode, decodes_once = code.decode, is_mean and code.decode_mean is not None
    decode_mean: Any = code.decode_mean if decodes_once else None
    averages, hides_rows = is_mean and not decodes_once, has_masks and not decodes_once
    fails_whole = code.fails_whole and not (averages or subtracts or hides_rows)
    is_finite = _begins_finite if fails_whole else _is_finite
    load_norm = norm_loader(norm_bytes, dtype)
    work_tile, short_output = stack_array(work, TILE), stack_array(target, TILE)
    short_input, tile_bits = stack_array(np.uint8, tile_bytes), stack_array(np.uint32, TILE // 32)

    @traced
    def zeros(any_number: Vector) -> Tile:
        return [any_number.full(0, work).repeat(LANES)] * LANES

    @traced
    def accumulate(sums: Memory, tile: Tile, weight: Vector, is_first: Vector) -> Tile:
        pairs = zip(load_tile(sums, work), tile, strict=True)
        tile = [is_first.select(-0.0, old) + new * weight for old, new in pairs]
        store_tile(sums, tile)
        return tile

    @traced
    def write(out: Memory, tile: Tile) -> Vector:
        """Says whether all that it stored is finite."""
        tile = [rounded(vector, dtype) for vector in tile]
        if subtracts:
            pairs = zip(load_tile(out, work), tile, strict=True)
            tile = [old - new.astype(work) for old, new in pairs]
        prefetch_ahead(out)
        store_tile(out, tile)
        return is_finite([vector.astype(work) for vector in tile])

    @kernel(
        *(reads(np.uint8, 2), reads(SOURCE), reads(SEGMENT), reads(np.int64)),
        *(writes(target), int64, int64, int64),
    )
    def decode_tiles(
        payloads: Array,
        sources: Array,
        segments: Array,
        task_segments: Array,
        out: Array,
        levels: int,
        first: int,
        last: int,
    ) -> bool:
        sums, hidden = work_tile(), tile_bits()
        spare_input, spare_output = short_input(), short_output()
        (weight, safe), finite = total_weight(sources), True
        for task in range(first, last):
            segment = segments[task_segments[task]]
            (mask_at, phase), row = row_masks.locate(segment), segment.row
            end = segment.offset + segment.nbytes
            begin = (task - segment.first_task) * TASK
            for i in range(begin, min(begin + TASK, segment.count), TILE):
                count = min(segment.count - i, TILE)
                at = segment.offset + norm_bytes + i // TILE * tile_bytes
                output = tail(out, segment.start + i)
                if count < TILE:
                    output = padded(spare_output, output, count if subtracts else 0)
                index, shrink = 0, 1.0
                while True:
                    payload, source = payloads[index], sources[index]
                    stored, mask = tail(payload, at), payload[mask_at:end]
                    if truncates and count < TILE:
                        stored = padded(spare_input, stored, -(-count * tile_bytes // TILE))
                    hides = (
                        hides_rows and row > 0 and row_masks.expand(hidden, mask, row, phase + i)
                    )
                    counter = random_counter(source.seed, segment.tensor, segment.position + i)
                    if decodes_once:
                        tile = decode_mean(payloads, at, sources, weight, counter)
                    elif hides and row_masks.hides_all(hidden):
                        tile = zeros(counter)
                    else:
                        tile = decode(stored, counter, load_norm(payload, segment.offset), levels)
                        if hides:
                            tile = row_masks.hide(tile, hidden)
                    if averages:
                        tile = accumulate(sums, tile, source.weight * shrink, index == 0)
                        index += 1
                        if index < len(sources):
                            continue
                    if not averages:
                        fits = write(output, tile)
                    elif _is_power_of_two(weight):  # then this is exact, and far cheaper
                        fits = write(output, _times(tile, 1 / (weight * shrink)))
                    else:
                        fits = write(output, _over(tile, weight * shrink))
                    if fits:
                        break
                    if not averages or shrink == safe:
                        finite = False
                        break
                    index, shrink = 0, safe  # the sum overflowed, but the mean may fit
                if count < TILE:
                    copy(tail(out, segment.start + i), output, count)
        return not finite

    return decode_tiles


def decode(
    tiles: TileFormat, payloads: Array, sources: Array, layout: Layout, out: Array, subtract: bool
) -> bool:
    """Write the weighted mean of `payloads`, or subtract one; say if the result is finite."""
    tiles, levels = for_decoder(tiles)
    return not crew.run(
        _decoder(layout.dtype, tiles, len(sources) > 1, subtract, layout.keeps_zero_rows),
        len(layout.task_segments),
        layout.count * 4 * len(sources),
        payloads,
        sources,
        layout.segments,
        layout.task_segments,
        storage(out),
        levels,
    )
