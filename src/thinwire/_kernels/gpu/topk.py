"""Top-k's encoding: find each segment's cut a byte at a time, then send what makes it.

The launches are the same whatever the values, so the host never has to wait for a count.
"""

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from thinwire._kernels.dtypes import Array, DType
from thinwire._kernels.gpu import elias_fano
from thinwire._kernels.gpu.kernel import Kernel, triton_type
from thinwire._kernels.gpu.numbers import load
from thinwire._kernels.gpu.sifting import TOTALS, candidates, keys_of, place_of, sift
from thinwire._kernels.gpu.sparse_values import (
    KEPT,
    SHARE_COLUMNS,
    SPAN,
    record,
    send,
    sparse_tables,
    sum_before,
    tally_size,
)
from thinwire._kernels.gpu.tables import alignment, my_job
from thinwire._kernels.layout import Layout

# A segment has a blank cut, and one per pass: a count for each value of the pass's byte, the
# threshold's earlier bytes, and how many keys are known to lie above those.
_BINS, _THRESHOLD, _ABOVE, _CUT = map(tl.constexpr, (256, 256, 257, 258))
_STEP = tl.constexpr(512)  # candidates at a time; a list for the top 1% has about 300
_FEW = tl.constexpr(32)  # of those, up to which each is counted by its own atomic


@triton.jit
def _cut(cuts: tensor, values: tensor, number: tensor, passes: tensor) -> tensor:
    each = 1 + values.dtype.element_ty.primitive_bitwidth // 8
    return cuts + (number.to(tl.int64) * each + passes) * _CUT


@triton.jit
def _narrowed(cut: tensor, kept: tensor) -> tuple[tensor, tensor]:
    """The threshold with one more byte, and the keys above it. Cheaper repeated than launched."""
    bins = tl.arange(0, _BINS)
    counts, above = tl.load(cut + bins), tl.load(cut + _ABOVE)
    reaching = above + tl.sum(counts) - tl.cumsum(counts, 0) + counts
    byte = tl.max(tl.where(reaching >= kept, bins, 0))
    return tl.load(cut + _THRESHOLD) << 8 | byte, above + tl.sum(tl.where(bins > byte, counts, 0))


@Kernel
def _count_kernel(
    values: tensor,
    segments: tensor,
    shares: tensor,
    tasks: tensor,
    listed: tensor,
    places: tensor,
    totals: tensor,
    cuts: tensor,
    passes: tl.int32,
) -> None:
    segment, number, task = my_job(segments, tasks)
    kept, cut = tl.load(shares + number * SHARE_COLUMNS + KEPT), _cut(cuts, values, number, passes)
    first, count, _ = candidates(values, segment, number, task, kept, listed, totals)
    threshold, above = _narrowed(cut, kept)
    cut += _CUT
    tl.store(cut + _THRESHOLD, threshold, task == 0)
    tl.store(cut + _ABOVE, above, task == 0)

    shift = values.dtype.element_ty.primitive_bitwidth - 8 - 8 * passes
    counts = tl.zeros([_BINS], tl.int32)
    for begin in range(0, count, _STEP):
        index = begin + tl.arange(0, _STEP)
        keys = keys_of(load(first + index, index < count))
        keys >>= shift.to(keys.dtype)
        undecided = (index < count) & (keys >> 8 == threshold.to(keys.dtype))
        byte = (keys & 255).to(tl.int32)
        if tl.sum(undecided.to(tl.int32)) <= _FEW:
            tl.atomic_add(cut + byte, tl.full([_STEP], 1, tl.int64), undecided, "relaxed")
        else:
            counts += tl.histogram(byte, _BINS, undecided)
    tl.atomic_add(cut + tl.arange(0, _BINS), counts.to(tl.int64), counts > 0, "relaxed")


@Kernel
def _send_kernel(
    values: tensor,
    segments: tensor,
    shares: tensor,
    tasks: tensor,
    listed: tensor,
    places: tensor,
    totals: tensor,
    cuts: tensor,
    tally: tensor,
    words: tensor,
    payload: tensor,
    STORED: constexpr,
    ALIGN: constexpr,
) -> None:
    """Count a task's keys above and at the threshold; or, given a `payload`, send its share."""
    segment, number, task = my_job(segments, tasks)
    share = shares + number * SHARE_COLUMNS
    kept, passes = tl.load(share + KEPT), values.dtype.element_ty.primitive_bitwidth // 8
    first, count, is_list = candidates(values, segment, number, task, kept, listed, totals)
    threshold, all_above = _narrowed(_cut(cuts, values, number, passes), kept)
    above_job, tied_job = tl.program_id(0), tl.program_id(0) + tl.num_programs(0)
    if payload is not None:
        earlier_ties = tl.minimum(sum_before(tally, tied_job, task), kept - all_above)
        earlier = sum_before(tally, above_job, task) + earlier_ties
        ties = tl.minimum(kept - all_above - earlier_ties, SPAN).to(tl.int32)

    so_far = 0
    for begin in range(0, count, _STEP):
        index = begin + tl.arange(0, _STEP)
        x = load(first + index, index < count)
        keys = keys_of(x)
        above = keys > threshold.to(keys.dtype)
        tied = (index < count) & (keys == threshold.to(keys.dtype))
        both = above.to(tl.int32) | tied.to(tl.int32) << 16  # so that one sum counts both
        if payload is not None:
            seen = so_far + tl.cumsum(both, 0)
            chosen = above | tied & (seen >> 16 <= ties)
            entry = earlier + ((seen & 0xFFFF) + tl.minimum(seen >> 16, ties) - 1)
            entry = tl.where(chosen, entry, kept)
            send(x, payload, segment, share, entry, STORED, ALIGN)
            position = task * SPAN + place_of(places, is_list, index, chosen)
            elias_fano.add(words, share, entry, position)
        so_far += tl.sum(both)
    if payload is None:
        record(tally, above_job, so_far & 0xFFFF)
        record(tally, tied_job, so_far >> 16)


def encode(
    values: torch.Tensor, layout: Layout, shares: Array, stored: DType, payload: torch.Tensor
) -> None:
    tables = sparse_tables(layout, shares, values.device)
    tasks, passes = tables.by_task.shape[0], values.itemsize
    sizes = (
        tasks * TOTALS.value,
        len(shares) * (1 + passes) * _CUT.value,
        tally_size(2 * tasks),
        tables.words + 1,  # if empty, they would have no address
    )
    totals, cuts, tally, words = tables.shares.new_zeros(sum(sizes)).split_with_sizes(sizes)
    lists = sift(values, tables, totals)
    common = (tasks, values, tables.segments, tables.shares, tables.by_task, *lists, totals, cuts)
    for done in range(passes):
        _count_kernel(*common, done)
    _send_kernel(*common, tally, None, None, None, None)
    sent_as = triton_type(stored), alignment(payload, tables.offset_bits)
    _send_kernel(*common, tally, words, payload, *sent_as)
    elias_fano.store(words, tables, payload)
