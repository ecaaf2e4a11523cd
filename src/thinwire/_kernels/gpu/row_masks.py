"""Masks that keep zero rows exactly zero, and finding segments that are all zeros."""

import torch
import triton
import triton.language as tl
from triton.language import tensor

from thinwire._kernels.gpu.kernel import BLOCK, THREADS, Kernel
from thinwire._kernels.gpu.numbers import any_true, is_nonzero, load
from thinwire._kernels.gpu.tables import (
    COUNT,
    MASK,
    PHASE,
    ROW,
    START,
    Tables,
    jobs,
    my_job,
    tables_of,
)
from thinwire._kernels.gpu.tiles import axes, load_block
from thinwire._kernels.layout import Layout, mask_sizes

_ROWS, _MASK_BYTES = THREADS, tl.constexpr(THREADS.value // 8)  # per program
_PROBE = tl.constexpr(8)  # values at a row's start, which settle nearly every row that is not zero
_RUN = tl.constexpr(32 * BLOCK.value)  # values in which a program looks for one that is not zero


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
def _mask_bytes(segment: tensor, part: tensor) -> tuple[tensor, tensor]:
    """Where one program's bytes of a mask lie in the payload, and which of them exist."""
    byte, end = part * _MASK_BYTES + tl.arange(0, _MASK_BYTES), tl.load(segment + PHASE)
    end += tl.load(segment + COUNT)
    return tl.load(segment + MASK) + byte, 8 * byte * tl.load(segment + ROW) < end


@triton.jit
def _zero_rows(values: tensor, segment: tensor, part: tensor) -> tensor:
    """One program's bytes of a mask."""
    length, count = tl.load(segment + ROW), tl.load(segment + COUNT)
    values += tl.load(segment + START)
    first, rows = part * 8 * _MASK_BYTES * length - tl.load(segment + PHASE), tl.arange(0, _ROWS)
    low, high = tl.maximum(first + rows * length, 0), tl.minimum(first + (rows + 1) * length, count)
    zero = low < high
    for step in tl.static_range(_PROBE):
        zero &= ~is_nonzero(load(values + low + step, low + step < high))

    unsettled = tl.where(zero & (high - low > _PROBE), rows, -1)
    row = tl.max(unsettled)
    while row >= 0:
        begin, end = first + row * length, tl.minimum(first + (row + 1) * length, count)
        zero &= (rows != row) | _all_zero(values, tl.maximum(begin, 0), end)
        row = tl.max(tl.where(unsettled < row, unsettled, -1))

    return tl.sum(zero.to(tl.int32).reshape(_MASK_BYTES, 8) << tl.arange(0, 8)[None, :], 1)


@triton.jit
def mark(values: tensor, segments: tensor, jobs: tensor, payload: tensor) -> None:
    """Do this program's part of `mask_jobs`."""
    segment, _, part = my_job(segments, jobs)
    at, exists = _mask_bytes(segment, part)
    tl.store(payload + at, _zero_rows(values, segment, part).to(tl.uint8), exists)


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
    if values is None:
        bits = tl.full([_MASK_BYTES], 255, tl.int32)
    else:
        bits = _zero_rows(values, segment, part)
    at, exists = _mask_bytes(segment, part)
    for source in range(sources):
        bits &= tl.load(merged + source * stride.to(tl.int64) + at, exists, 0).to(tl.int32)
    tl.store(payload + at, bits.to(tl.uint8), exists)


def mask_jobs(tables: Tables) -> torch.Tensor:
    if "masks" not in tables.extras:
        tables.extras["masks"] = jobs(mask_sizes(tables.on_host), _MASK_BYTES.value, tables.place)
    return tables.extras["masks"]


def write(
    values: torch.Tensor | None, layout: Layout, payload: torch.Tensor, merged: torch.Tensor | None
) -> None:
    """The mean of `merged` needs no `values`: it is zero in the rows that all of them mask."""
    tables = tables_of(layout, payload.device)
    work = mask_jobs(tables)
    sources = (payload, 0, 0) if merged is None else (merged, merged.stride(0), merged.shape[0])
    _mark_kernel(work.shape[0], tables.segments, work, values, payload, *sources)


@Kernel
def _idle_kernel(values: tensor, segments: tensor, runs: tensor, idle: tensor) -> None:
    segment, number, run = my_job(segments, runs)
    end = tl.minimum((run + 1) * _RUN, tl.load(segment + COUNT))
    tl.store(idle + number, False, ~_all_zero(values + tl.load(segment + START), run * _RUN, end))


def idle_segments(values: torch.Tensor, layout: Layout) -> torch.Tensor:
    tables = tables_of(layout, values.device)
    if "runs" not in tables.extras:
        tables.extras["runs"] = jobs(tables.on_host["count"], _RUN.value, tables.place)
    runs, idle = tables.extras["runs"], values.new_ones(len(layout.segments), dtype=torch.bool)
    _idle_kernel(runs.shape[0], values, tables.segments, runs, idle)
    return idle
