"""Between lists of ascending positions and their Elias-Fano code."""

import torch
import triton
import triton.language as tl
from triton.language import tensor

from thinwire._kernels.gpu.kernel import BLOCK, Kernel
from thinwire._kernels.gpu.sparse_values import (
    FIRST_KEPT,
    FIRST_WORD,
    KEPT,
    LOW_BITS,
    POSITION_BYTES,
    SHARE_COLUMNS,
    UNARY_BITS,
    UNARY_BLOCK,
    SparseTables,
    record,
    sum_before,
    tally_size,
)
from thinwire._kernels.gpu.tables import OFFSET, my_job


@triton.jit
def add(words: tensor, share: tensor, index: tensor, position: tensor) -> None:
    """Add positions to a cleared code. It is built in `words`, as atomics need alignment."""
    kept, width, unary_bits = (
        tl.load(share + KEPT),
        tl.load(share + LOW_BITS),
        tl.load(share + UNARY_BITS),
    )
    words += tl.load(share + FIRST_WORD)
    skipped, one = position - index, tl.full([], 1, tl.int64)
    low, bit = skipped & (one << width) - 1, index * width
    exists = (index < kept) & (width > 0)
    tl.atomic_or(words + (bit >> 6), low << (bit & 63), exists, "relaxed")
    spills = exists & ((bit & 63) + width > 64)
    tl.atomic_or(words + (bit >> 6) + 1, low >> (-bit & 63), spills, "relaxed")

    high = (skipped >> width) + index
    bit, exists = kept * width + high, (index < kept) & (unary_bits > kept)
    exists &= (high >= 0) & (high < unary_bits)
    tl.atomic_or(words + (bit >> 6), one << (bit & 63), exists, "relaxed")


@Kernel
def _copy_kernel(
    words: tensor, segments: tensor, shares: tensor, jobs: tensor, payload: tensor
) -> None:
    segment, number, part = my_job(segments, jobs)
    share, byte = shares + number * SHARE_COLUMNS, part * BLOCK + tl.arange(0, BLOCK)
    exists = byte < tl.load(share + POSITION_BYTES)
    first = (words + tl.load(share + FIRST_WORD)).to(tl.pointer_type(tl.uint8))
    code = tl.load(first + byte, exists)
    tl.store(payload + tl.load(segment + OFFSET) + byte, code, exists)


def store(words: torch.Tensor, tables: SparseTables, payload: torch.Tensor) -> None:
    """Move the finished codes to the start of their segments."""
    jobs = tables.by_position_byte
    _copy_kernel(jobs.shape[0], words, tables.segments, tables.shares, jobs, payload)


@Kernel
def _list_kernel(
    payloads: tensor,
    segments: tensor,
    shares: tensor,
    jobs: tensor,
    tally: tensor,
    positions: tensor,
    stride: tl.int64,
    listed: tl.int64,
) -> None:
    """Count a block's ones in the unary part; or, with all counted, list its `positions`."""
    segment, number, part = my_job(segments, jobs)
    share, source = shares + number * SHARE_COLUMNS, tl.program_id(1).to(tl.int64)
    kept, width, unary_bits = (
        tl.load(share + KEPT),
        tl.load(share + LOW_BITS),
        tl.load(share + UNARY_BITS),
    )
    own = payloads + source * stride + tl.load(segment + OFFSET)
    unary = part * UNARY_BLOCK + tl.arange(0, UNARY_BLOCK)
    bit, exists = kept * width + unary, unary < unary_bits
    # Where all high parts are zero, their ones are not stored.
    byte = tl.load(own + (bit >> 3), exists & (unary_bits > kept), 255).to(tl.int32)
    ones = tl.where(exists, byte >> (bit & 7).to(tl.int32) & 1, 0)
    job = source * tl.num_programs(0) + tl.program_id(0)
    if positions is None:
        record(tally, job, tl.sum(ones))
    else:
        index = sum_before(tally, job, part) + tl.cumsum(ones, 0) - 1
        bit, exists = index * width, (ones != 0) & (index < kept)
        low = tl.zeros([UNARY_BLOCK], tl.int64)
        for shift in range(0, width + 7, 8):
            needed = exists & (shift < (bit & 7) + width) & (width > 0)
            low |= tl.load(own + (bit + shift >> 3), needed, 0).to(tl.int64) << shift
        low = low >> (bit & 7) & (tl.full([], 1, tl.int64) << width) - 1
        at = positions + source * listed + tl.load(share + FIRST_KEPT) + index
        tl.store(at, (unary - index << width) + low + index, exists)


def list_positions(payloads: torch.Tensor, tables: SparseTables) -> torch.Tensor:
    """A row of positions for each payload. Malformed bytes may give any numbers."""
    jobs, sources = tables.by_unary_bit.shape[0], payloads.shape[0]
    tally = tables.shares.new_zeros(tally_size(jobs * sources))
    positions, strides = tally.new_empty((sources, tables.kept)), (payloads.stride(0), tables.kept)
    common = (jobs, payloads, tables.segments, tables.shares, tables.by_unary_bit, tally)
    _list_kernel(*common, None, *strides, layers=sources)
    _list_kernel(*common, positions, *strides, layers=sources)
    return positions
