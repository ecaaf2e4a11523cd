"""Masks that keep zero rows exactly zero, and finding segments that are all zeros."""

import torch
import triton
import triton.language as tl
from triton.language import tensor

from thinwire._kernels.gpu.kernel import BLOCK, Kernel
from thinwire._kernels.gpu.numbers import any_true, is_nonzero, load
from thinwire._kernels.gpu.tables import (
    COUNT,
    MASK,
    PHASE,
    ROW,
    START,
    jobs,
    my_block,
    my_job,
    tables_of,
)
from thinwire._kernels.gpu.tiles import axes, load_block
from thinwire._kernels.layout import Layout, mask_sizes

_MASK_BYTES = tl.constexpr(8)  # per program
_PROBE = tl.constexpr(16)  # values at a row's start, which settle nearly every row that is not zero


@triton.jit
def _is_masked(mask: tensor, rows: tensor, wanted: tensor) -> tensor:
    return tl.load(mask + (rows >> 3), wanted, 0).to(tl.int32) >> (rows & 7) & 1 != 0


@triton.jit
def hide(x: tensor, payload: tensor, segment: tensor, begin: tensor, count: tensor) -> tensor:
    """Clear the masked rows in a block, which holds `count` values from `begin` on."""
    length = tl.load(segment + ROW)
    if length > 0:
        begin += tl.load(segment + PHASE)
        first = begin // length
        mask, bit = payload + tl.load(segment + MASK) + (first >> 3), (first & 7).to(tl.int32)
        # Cut short, a long row meets the block in the same way, and 32 bits suffice.
        short = tl.minimum(length, BLOCK).to(tl.int32)
        phase = short - tl.minimum((first + 1) * length - begin, short).to(tl.int32)
        # One look settles most blocks. Those of very short rows take the slow way unseen.
        near = tl.arange(0, 32)
        masks = tl.load(mask + near, (8 * near - bit) * short < phase + count, 0)
        if any_true(masks != 0) | (short < 16):
            row, tile, column = axes()
            # Below 2**12, this product with a reciprocal divides exactly.
            reciprocal, hidden = tl.cdiv(1 << 23, short).to(tl.uint32), tl.zeros_like(tile)
            for step in range(tl.minimum(count, 16)):  # unrolled, it would take many registers
                index = 256 * tile + 16 * step + column
                rows = bit + tl.umulhi((phase + index).to(tl.uint32) << 9, reciprocal).to(tl.int32)
                hidden |= _is_masked(mask, rows, index < count).to(tl.int32) << step
            x = tl.where(hidden[None, :] & 1 << row != 0, 0, x)
    return x


@triton.jit
def count_shown(payload: tensor, segment: tensor) -> tensor:
    """How many of a segment's values lie in rows that are not masked."""
    length, phase, shown = (
        tl.load(segment + ROW),
        tl.load(segment + PHASE),
        tl.load(segment + COUNT),
    )
    if length > 0:
        mask, end = payload + tl.load(segment + MASK), phase + shown
        for first in range(0, tl.cdiv(end, length), BLOCK):
            rows = tl.arange(0, BLOCK).to(tl.int64) + first
            sizes = tl.minimum((rows + 1) * length, end) - tl.maximum(rows * length, phase)
            shown -= tl.sum(tl.where(_is_masked(mask, rows, sizes > 0), sizes, 0))
    return shown


@triton.jit
def _all_zero(values: tensor, begin: tensor, end: tensor) -> tensor:
    zero = begin < end
    while zero & (begin < end):
        x = load_block(values + begin, tl.minimum(end - begin, BLOCK).to(tl.int32))
        zero = ~any_true(is_nonzero(x))
        begin += BLOCK
    return zero


@triton.jit
def _zero_rows(origin: tensor, part: tensor, length: tensor, phase: tensor, end: tensor) -> tensor:
    """One program's bytes of a mask. The segment lies from `phase` to `end` after `origin`."""
    rows = part * 8 * _MASK_BYTES + tl.arange(0, 8 * _MASK_BYTES)
    low, high = tl.maximum(rows * length, phase), tl.minimum((rows + 1) * length, end)
    index, size = tl.arange(0, _PROBE)[None, :], tl.minimum(high - low, _PROBE)
    exists = index < tl.maximum(size, 0).to(tl.int32)[:, None]
    probed = is_nonzero(load((origin + low)[:, None] + index, exists))
    zero = (low < high) & (tl.max(probed.to(tl.int32), 1) == 0)

    unsettled = tl.where(zero & (high - low > _PROBE), rows, -1)
    row = tl.max(unsettled)
    while row >= 0:
        begin = tl.maximum(row * length, phase) + _PROBE
        zero &= (rows != row) | _all_zero(origin, begin, tl.minimum((row + 1) * length, end))
        row = tl.max(tl.where(unsettled < row, unsettled, -1))

    return tl.sum(zero.to(tl.int32).reshape(_MASK_BYTES, 8) << tl.arange(0, 8)[None, :], 1)


@Kernel
def _mark_kernel(
    segments: tensor,
    jobs: tensor,
    values: tensor,
    payload: tensor,
    merged: tensor,
    stride: tl.int64,
    sources: tl.int32,
) -> None:
    segment, _, part = my_job(segments, jobs)
    length, phase = tl.load(segment + ROW), tl.load(segment + PHASE)
    end = phase + tl.load(segment + COUNT)
    if values is None:
        bits = tl.full([_MASK_BYTES], 255, tl.int32)
    else:
        bits = _zero_rows(values + tl.load(segment + START) - phase, part, length, phase, end)
    byte = part * _MASK_BYTES + tl.arange(0, _MASK_BYTES)
    at, exists = tl.load(segment + MASK) + byte, 8 * byte * length < end
    for source in range(sources):
        bits &= tl.load(merged + source * stride.to(tl.int64) + at, exists, 0).to(tl.int32)
    tl.store(payload + at, bits.to(tl.uint8), exists)


def write(
    values: torch.Tensor | None, layout: Layout, payload: torch.Tensor, merged: torch.Tensor | None
) -> None:
    """The mean of `merged` needs no `values`: it is zero in the rows that all of them mask."""
    tables = tables_of(layout, payload.device)
    if "masks" not in tables.extras:
        tables.extras["masks"] = jobs(mask_sizes(layout.segments), _MASK_BYTES.value, tables.place)
    work = tables.extras["masks"]
    sources = (payload, 0, 0) if merged is None else (merged, merged.stride(0), len(merged))
    _mark_kernel(len(work), tables.segments, work, values, payload, *sources)


@Kernel
def _idle_kernel(values: tensor, segments: tensor, blocks: tensor, idle: tensor) -> None:
    segment, number, begin, count = my_block(segments, blocks)
    # Later programs find the answer there already. The reduction makes all threads agree on it.
    if any_true(tl.load(idle + number + tl.zeros([BLOCK // 16], tl.int32), volatile=True)):
        own = load_block(values + tl.load(segment + START) + begin, count)
        tl.store(idle + number, False, any_true(is_nonzero(own)))


def idle_segments(values: torch.Tensor, layout: Layout) -> torch.Tensor:
    tables = tables_of(layout, values.device)
    idle = values.new_ones(len(layout.segments), dtype=torch.bool)
    _idle_kernel(tables.block_count, values, tables.segments, tables.blocks, idle)
    return idle
