"""Top-k's encoding: find each segment's cut a byte at a time, then list what makes it.

The passes are the same whatever the values, so the host never has to wait for a count.
"""

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from thinwire._kernels.dtypes import Array, DType
from thinwire._kernels.gpu import elias_fano
from thinwire._kernels.gpu.launch import BLOCK, COUNT, START, alignment, launch, my_job, triton_type
from thinwire._kernels.gpu.numbers import bits_of, load
from thinwire._kernels.gpu.sparse_values import (
    ENTRIES,
    FIRST_KEPT,
    KEPT,
    SHARE_COLUMNS,
    gather,
    sparse_tables,
    sum_before,
)
from thinwire._kernels.layout import Layout

# A segment's cut: a count for each value of the next byte, the threshold's bytes so far, and how
# many keys are known to lie above it.
_BINS, _THRESHOLD, _ABOVE, _CUT = map(tl.constexpr, (256, 256, 257, 258))
_FEW = tl.constexpr(64)  # candidates in a block, up to which each is counted by its own atomic


@triton.jit
def _keys(values: tensor, segment: tensor, block: tensor) -> tuple[tensor, tensor]:
    """Unsigned integers in the order of a block's magnitudes, and which of them exist."""
    begin, index = block * BLOCK, tl.arange(0, BLOCK)
    exists = index < tl.minimum(tl.load(segment + COUNT) - begin, BLOCK).to(tl.int32)
    x = load(values + tl.load(segment + START) + begin + index, exists)
    keys = bits_of(x) << 1 if x.dtype.is_floating() else bits_of(tl.abs(x))
    return keys.to(tl.uint64 if x.dtype.primitive_bitwidth == 64 else tl.uint32), exists


@triton.jit(do_not_specialize=["shift"])
def _count_kernel(
    values: tensor, segments: tensor, blocks: tensor, cuts: tensor, shift: tl.int32
) -> None:
    segment, number, block = my_job(segments, blocks)
    keys, exists = _keys(values, segment, block)
    cut, keys = cuts + number * _CUT, keys >> shift.to(keys.dtype)
    candidate = exists & (keys >> 8 == tl.load(cut + _THRESHOLD).to(keys.dtype))
    byte = (keys & 255).to(tl.int32)
    if tl.sum(candidate.to(tl.int32)) <= _FEW:
        tl.atomic_add(cut + byte, tl.full([BLOCK], 1, tl.int64), candidate, "relaxed")
    else:
        counts = tl.histogram(byte, _BINS, candidate)
        tl.atomic_add(cut + tl.arange(0, _BINS), counts.to(tl.int64), counts > 0, "relaxed")


@triton.jit
def _narrow_kernel(cuts: tensor, shares: tensor) -> None:
    cut, bins = cuts + tl.program_id(0) * _CUT, tl.arange(0, _BINS)
    counts, threshold, above = tl.load(cut + bins), tl.load(cut + _THRESHOLD), tl.load(cut + _ABOVE)
    reaching = above + tl.sum(counts) - tl.cumsum(counts, 0) + counts
    kept = tl.load(shares + tl.program_id(0) * SHARE_COLUMNS + KEPT)
    byte = tl.max(tl.where(reaching >= kept, bins, 0))
    above += tl.sum(tl.where(bins > byte, counts, 0))
    tl.debug_barrier()  # all threads have read the cut
    tl.store(cut + bins, 0)
    tl.store(cut + _THRESHOLD, threshold << 8 | byte)
    tl.store(cut + _ABOVE, above)


@triton.jit
def _list_kernel(
    values: tensor,
    segments: tensor,
    shares: tensor,
    blocks: tensor,
    cuts: tensor,
    counts: tensor,
    sums: tensor,
    positions: tensor,
) -> None:
    """Count a block's keys above and at the threshold; or, given `sums`, list those it keeps."""
    segment, number, block = my_job(segments, blocks)
    keys, exists = _keys(values, segment, block)
    cut, share = cuts + number * _CUT, shares + number * SHARE_COLUMNS
    threshold = tl.load(cut + _THRESHOLD).to(keys.dtype)
    above, tied = keys > threshold, exists & (keys == threshold)
    both = above.to(tl.int32) | tied.to(tl.int32) << 16  # so that one sum counts both
    above_job, tied_job = tl.program_id(0), tl.program_id(0) + tl.num_programs(0)
    if sums is None:
        both = tl.sum(both)
        tl.store(counts + above_job, both & 0xFFFF)
        tl.store(counts + tied_job, both >> 16)
    else:
        kept, both = tl.load(share + KEPT), tl.cumsum(both, 0)
        all_ties = kept - tl.load(cut + _ABOVE)
        earlier_ties = tl.minimum(sum_before(counts, sums, tied_job, block), all_ties)
        first = sum_before(counts, sums, above_job, block) + earlier_ties
        ties = tl.minimum(all_ties - earlier_ties, BLOCK).to(tl.int32)
        index = (both & 0xFFFF) + tl.minimum(both >> 16, ties) - 1
        # There is room for all, unless another stream is changing the values.
        room = tl.minimum(kept - first, BLOCK).to(tl.int32)
        chosen = (above | tied & (both >> 16 <= ties)) & (index < room)
        at = positions + tl.load(share + FIRST_KEPT) + first + index
        tl.store(at, block * BLOCK + tl.arange(0, BLOCK), chosen)


@triton.jit(do_not_specialize_on_alignment=["payload"])
def _send_kernel(
    values: tensor,
    segments: tensor,
    shares: tensor,
    jobs: tensor,
    positions: tensor,
    words: tensor,
    payload: tensor,
    STORED: constexpr,
    ALIGN: constexpr,
) -> None:
    segment, number, part = my_job(segments, jobs)
    share, index = shares + number * SHARE_COLUMNS, part * ENTRIES + tl.arange(0, ENTRIES)
    position = load(positions + tl.load(share + FIRST_KEPT) + index, index < tl.load(share + KEPT))
    gather(values, payload, segment, share, index, position, STORED, ALIGN)
    elias_fano.add(words, share, index, position)


def encode(
    values: torch.Tensor, layout: Layout, shares: Array, stored: DType, payload: torch.Tensor
) -> None:
    tables = sparse_tables(layout, shares, values.device)
    segments, blocks = tables.segments, tables.blocks
    cuts = segments.new_zeros(len(segments) * _CUT.value)
    for shift in reversed(range(0, 8 * values.itemsize, 8)):
        launch(_count_kernel, len(blocks), values, segments, blocks, cuts, shift)
        launch(_narrow_kernel, len(segments), cuts, tables.shares)

    counts, positions = segments.new_empty(2 * len(blocks)), segments.new_empty(tables.kept)
    common = (values, segments, tables.shares, blocks, cuts, counts)
    launch(_list_kernel, len(blocks), *common, None, positions)
    launch(_list_kernel, len(blocks), *common, counts.cumsum(0), positions)

    words = segments.new_zeros(tables.words + 1)  # never empty, which would have no address
    launch(
        _send_kernel,
        len(tables.by_entry),
        *(values, segments, tables.shares, tables.by_entry, positions, words, payload),
        *(triton_type(stored), alignment(payload, tables.offset_bits)),
    )
    elias_fano.store(words, tables, payload)
