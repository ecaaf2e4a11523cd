"""The one kernel that decodes tiles, from one payload or as the mean of several.

It stores the values, subtracts them, or encodes them again while they are still in registers.
"""

from typing import Literal

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from thinwire._kernels.dtypes import Array
from thinwire._kernels.formats import TileFormat, for_decoder
from thinwire._kernels.gpu import row_masks, tile_codes
from thinwire._kernels.gpu.launch import (
    BLOCK,
    COUNT,
    START,
    TILES,
    alignment,
    launch,
    my_job,
    senders,
    tables_of,
)
from thinwire._kernels.gpu.numbers import (
    any_true,
    divided,
    flipped,
    is_finite,
    load,
    rounded,
    widened,
    working,
)
from thinwire._kernels.gpu.tiles import axes, largest_magnitude
from thinwire._kernels.layout import Layout


@triton.jit
def _decode_one(
    payload: tensor,
    segment: tensor,
    begin: tensor,
    count: tensor,
    seed: tensor,
    levels: tensor,
    CODE: constexpr,
    MASKED: constexpr,
    ALIGN: constexpr,
) -> tensor:
    x = tile_codes.decode(payload, segment, begin, count, seed, levels, CODE, ALIGN)
    return row_masks.hide(x, payload, segment, begin, count) if MASKED else x


@triton.jit(
    do_not_specialize=["stride", "sources", "seed", "reply_seed", "levels"],
    do_not_specialize_on_alignment=["payloads"],
)
def _decode_kernel(
    payloads: tensor,
    stride: tl.int64,
    sources: tl.int32,
    seed: tl.uint64,
    seed_steps: tensor,
    weights: tensor,
    segments: tensor,
    blocks: tensor,
    out: tensor,
    reply_seed: tl.uint64,
    finite: tensor,
    levels: tl.int32,
    CODE: constexpr,
    AVERAGES: constexpr,
    ACTION: constexpr,
    MASKED: constexpr,
    ALIGN: constexpr,
) -> None:
    WORK: constexpr = working(CODE.dtype)
    segment, _, block = my_job(segments, blocks)
    begin = block * BLOCK
    count = tl.minimum(tl.load(segment + COUNT) - begin, BLOCK).to(tl.int32)
    if AVERAGES:
        x, shrink = tl.zeros([16, TILES, 16], WORK), tl.full([1, TILES, 1], 1, WORK)
        tries = 2
        while tries > 0:
            x = flipped(tl.zeros(x.shape, WORK), tl.full([], 1, tl.int32))
            for source in tl.range(sources, disable_licm=True):  # hoisting would spill
                own_seed = seed.to(tl.uint64) + tl.load(seed_steps + source).to(tl.uint64)
                payload = payloads + source * stride.to(tl.int64)
                sent = _decode_one(
                    payload, segment, begin, count, own_seed, levels, CODE, MASKED, ALIGN
                )
                x += sent * (tl.load(weights + 2 + source).to(WORK) * shrink)
            # Where a tile's sum overflowed, its mean may yet fit.
            retried = (tries == 2) & ~is_finite(largest_magnitude(x))
            shrink = tl.where(retried, tl.load(weights + 1).to(WORK), shrink)
            tries = any_true(retried).to(tl.int32)
        x = divided(x, tl.load(weights).to(WORK) * shrink)
    else:
        x = _decode_one(payloads, segment, begin, count, seed, levels, CODE, MASKED, ALIGN)

    row, tile, column = axes()
    index, result = 256 * tile + 16 * row + column, rounded(x, CODE.dtype)
    if ACTION == "reply":
        x = tl.where(index < count, widened(result), 0)
        tile_codes.encode(x, out, segment, begin, count, reply_seed, CODE, ALIGN)
    else:
        at = out + tl.load(segment + START) + begin + index
        if ACTION == "subtract":
            result = load(at, index < count) - widened(result)
        tl.store(at, result, index < count)
    tl.store(finite + tl.program_id(0), ~any_true((index < count) & ~is_finite(widened(result))))


def _run(
    action: Literal["store", "subtract", "reply"],
    tiles: TileFormat,
    payloads: torch.Tensor,
    sources: Array,
    layout: Layout,
    out: torch.Tensor,
    reply_seed: int = 0,
) -> torch.Tensor:
    tiles, levels = for_decoder(tiles)
    tables = tables_of(layout, out.device)
    finite = out.new_empty(len(tables.blocks), dtype=torch.bool)
    reply_address = out.data_ptr() if action == "reply" else 0
    launch(
        _decode_kernel,
        len(finite),
        *(payloads, payloads.stride(0), *senders(sources, out.device)),
        *(tables.segments, tables.blocks, out, reply_seed, finite, levels),
        tile_codes.tile_code(tiles, layout.dtype),
        *(len(sources) > 1, action, layout.keeps_zero_rows),
        alignment(payloads, tables.offset_bits, tiles.nbytes, reply_address),
    )
    return finite


def decode(
    tiles: TileFormat,
    payloads: torch.Tensor,
    sources: Array,
    layout: Layout,
    out: torch.Tensor,
    subtract: bool,
) -> torch.Tensor:
    return _run("subtract" if subtract else "store", tiles, payloads, sources, layout, out)


def reply(
    tiles: TileFormat,
    payloads: torch.Tensor,
    sources: Array,
    layout: Layout,
    payload: torch.Tensor,
    seed: int,
) -> torch.Tensor:
    if layout.keeps_zero_rows:
        row_masks.write(None, layout, payload, payloads)
    return _run("reply", tiles, payloads, sources, layout, payload, seed)
