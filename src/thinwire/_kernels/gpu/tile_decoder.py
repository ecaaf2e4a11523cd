"""The one kernel that decodes tiles, from one payload or as the mean of several.

It stores the values, subtracts them, or encodes them again while they are still in registers.
"""

from typing import Literal

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from thinwire._kernels.device import Flags
from thinwire._kernels.dtypes import Array
from thinwire._kernels.formats import TileFormat, for_decoder
from thinwire._kernels.gpu import row_masks, tile_codes
from thinwire._kernels.gpu.kernel import BLOCK, MOST_REGISTERS, THREADS, Kernel
from thinwire._kernels.gpu.numbers import (
    any_true,
    bits_of,
    divided,
    is_finite,
    kept_finite,
    negated,
    rounded,
    widened,
    working,
)
from thinwire._kernels.gpu.tables import START, alignment, my_block, senders, tables_of
from thinwire._kernels.gpu.tiles import among, column_top, load_block, store_block, tile_top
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


@Kernel
def _decode_kernel(
    payloads: tensor,
    segments: tensor,
    blocks: tensor,
    out: tensor,
    finite: tensor,
    seed_steps: tensor,
    weights: tensor,
    sources: tl.int32,
    seed: tl.uint64,
    stride: tl.int64,
    reply_seed: tl.uint64,
    levels: tl.int32,
    CODE: constexpr,
    ACTION: constexpr,
    MASKED: constexpr,
    ALIGN: constexpr,
) -> None:
    WORK: constexpr = working(CODE.dtype)
    segment, _, begin, count = my_block(segments, blocks)
    if weights is None:
        x = _decode_one(payloads, segment, begin, count, seed, levels, CODE, MASKED, ALIGN)
    elif CODE.masks_zeros:
        shares = weights + 2 + sources
        x = tile_codes.decode_mean(
            payloads, segment, begin, count, seed, shares, sources, stride.to(tl.int64), CODE, ALIGN
        )
    else:
        x, shrink = tl.zeros([16, THREADS], WORK), tl.full([THREADS], 1, WORK)
        tries = 2
        while tries > 0:
            x = negated(tl.zeros(x.shape, WORK), True)
            for source in tl.range(sources, disable_licm=True):  # hoisting would spill
                own_seed = seed.to(tl.uint64) + tl.load(seed_steps + source).to(tl.uint64)
                payload = payloads + source * stride.to(tl.int64)
                sent = _decode_one(
                    payload, segment, begin, count, own_seed, levels, CODE, MASKED, ALIGN
                )
                x += sent * (tl.load(weights + 2 + source).to(WORK) * shrink)
            # Where a tile's sum overflowed, its mean may yet fit.
            retried = (tries == 2) & ~is_finite(tile_top(column_top(x)))
            shrink = tl.where(retried, tl.load(weights + 1).to(WORK), shrink)
            tries = any_true(retried).to(tl.int32)
        weight = tl.load(weights).to(WORK)
        if bits_of(weight) & (1 << WORK.fp_mantissa_width) - 1 == 0:
            # Exact, and far cheaper.
            x = kept_finite(x, x * divided(tl.full(shrink.shape, 1, WORK), weight * shrink), WORK)
        else:
            x = kept_finite(x, divided(x, weight * shrink), WORK)

    result = rounded(x, CODE.dtype)
    if ACTION == "subtract":
        result = load_block(out + tl.load(segment + START) + begin, count) - widened(result)
    x = widened(result)
    if count < BLOCK:
        x = tl.where(among(count), x, 0)
    if ACTION == "reply":
        tile_codes.encode(x, out, segment, begin, count, reply_seed, CODE, ALIGN)
    else:
        store_block(out + tl.load(segment + START) + begin, result, count)
    if finite is not None:
        tl.store(finite + tl.program_id(0), ~any_true(~is_finite(column_top(x))))


def _run(
    action: Literal["store", "subtract", "reply"],
    tiles: TileFormat,
    payloads: torch.Tensor,
    sources: Array,
    layout: Layout,
    out: torch.Tensor,
    reply_seed: int = 0,
) -> Flags:
    tiles, levels = for_decoder(tiles)
    tables = tables_of(layout, out.device)
    blocks, watches = tables.block_count, action != "store" or layout.between_ranks
    finite = out.new_empty(blocks, dtype=torch.bool) if watches else None
    reply_address = out.data_ptr() if action == "reply" else 0
    code = tile_codes.tile_code(tiles, layout.dtype)
    align = alignment(payloads, tables.offset_bits, tiles.nbytes, reply_address)
    # A mask of zeros is held through the rotation, and leaves no room for more than a plain mean.
    for_a_mean = 96 if code.masks_zeros and (action == "reply" or align == 1) else 80
    registers = for_a_mean if len(sources) > 1 else None
    _decode_kernel(
        blocks,
        *(payloads, tables.segments, tables.blocks, out, finite),
        *(*senders(sources, out.device), payloads.stride(0), reply_seed, levels),
        code,
        *(action, layout.keeps_zero_rows),
        align,
        registers=registers if layout.dtype.itemsize <= 4 else MOST_REGISTERS,
    )
    return True if finite is None else finite


def decode(
    tiles: TileFormat,
    payloads: torch.Tensor,
    sources: Array,
    layout: Layout,
    out: torch.Tensor,
    subtract: bool,
) -> Flags:
    return _run("subtract" if subtract else "store", tiles, payloads, sources, layout, out)


def reply(
    tiles: TileFormat,
    payloads: torch.Tensor,
    sources: Array,
    layout: Layout,
    scratch: torch.Tensor,
    payload: torch.Tensor,
    seed: int,
) -> Flags:
    if layout.keeps_zero_rows:
        row_masks.write(None, layout, payload, payloads)
    return _run("reply", tiles, payloads, sources, layout, payload, seed)
