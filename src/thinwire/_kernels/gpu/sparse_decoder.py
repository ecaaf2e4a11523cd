"""The one kernel that decodes sparse payloads: one, the mean of several, or a subtraction.

A program owns a task's values and takes the payloads in turn, so sums have the CPU's order.
"""

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from thinwire._kernels import dtypes
from thinwire._kernels.device import Flags
from thinwire._kernels.dtypes import Array
from thinwire._kernels.formats import SparseFormat
from thinwire._kernels.gpu import elias_fano, randomk
from thinwire._kernels.gpu.kernel import BLOCK, THREADS, Kernel, torch_type, triton_type
from thinwire._kernels.gpu.numbers import (
    any_true,
    divided,
    is_finite,
    kept_finite,
    load,
    read,
    rounded,
    unsigned,
    widened,
    working,
)
from thinwire._kernels.gpu.sparse_values import (
    FIRST_KEPT,
    KEPT,
    SHARE_COLUMNS,
    SPAN,
    sent_at,
    sparse_tables,
)
from thinwire._kernels.gpu.tables import COUNT, START, STATE, alignment, my_job, senders
from thinwire._kernels.layout import Layout

# Values that are cleared and then filled in. More would leave the cache in between.
_WINDOW = tl.constexpr(2 * BLOCK.value)


@triton.jit
def _entries(share: tensor, listed: tensor) -> tensor:
    return tl.load(share + KEPT) * (2 if listed is None else 1)


@triton.jit
def _positions(
    segment: tensor, share: tensor, listed: tensor, key: tensor, index: tensor, exists: tensor
) -> tensor:
    """The positions of a segment's entries: from `key` on in the list, or drawn with that seed."""
    if listed is None:
        return randomk.drawn(segment, tl.load(share + KEPT), key, index)
    else:
        return tl.load(listed + key + tl.load(share + FIRST_KEPT) + index, exists, 0)


@triton.jit
def _first_from(
    segment: tensor, share: tensor, listed: tensor, key: tensor, target: tensor
) -> tensor:
    """The first entry whose position is at least `target`, by a search with many probes a round."""
    low, high = tl.zeros([], tl.int64), _entries(share, listed)
    while low < high:
        step = tl.cdiv(high - low, THREADS)
        probes = low + tl.arange(0, THREADS) * step
        found = _positions(segment, share, listed, key, probes, probes < high)
        below = tl.sum(((probes < high) & (found < target)).to(tl.int32))
        high = tl.minimum(high, low + below * step)
        low = tl.maximum(low, low + (below - 1) * step + 1)
    return low


@triton.jit
def _scaled(x: tensor, scale: tensor, DTYPE: constexpr) -> tensor:
    """Scaling neither makes a value infinite nor hides one that was."""
    product = x * scale.to(x.dtype)
    return kept_finite(x, product, DTYPE) if DTYPE.is_floating() else product


@triton.jit
def _clear(out: tensor, begin: tensor, end: tensor) -> None:
    bits = out.to(tl.pointer_type(unsigned(out.dtype.element_ty)))
    for first in range(begin, end, BLOCK):
        index = tl.arange(0, BLOCK)
        tl.store(bits + first + index, 0, index < (end - first).to(tl.int32))
    tl.debug_barrier()


@triton.jit
def _scatter(
    payload: tensor,
    segment: tensor,
    share: tensor,
    listed: tensor,
    key: tensor,
    entry: tensor,
    begin: tensor,
    end: tensor,
    out: tensor,
    factor: tensor,
    ACTION: constexpr,
    DTYPE: constexpr,
    STORED: constexpr,
    SCALES: constexpr,
    ALIGN: constexpr,
) -> tuple[tensor, tensor]:
    """Store, add or subtract one payload's entries, from `entry` on, between `begin` and `end`.

    Return the next entry, and whether all was finite.
    """
    kept, spoilt, taken = tl.load(share + KEPT), tl.zeros([THREADS], tl.int1), THREADS
    while taken == THREADS:
        index = entry + tl.arange(0, THREADS)
        exists = index < _entries(share, listed)
        position = _positions(segment, share, listed, key, index, exists)
        taken = tl.sum((exists & (position < end)).to(tl.int32))
        entry += taken
        inside = exists & (position >= begin) & (position < end)
        at = sent_at(payload, segment, share, tl.where(index < kept, index, index - kept), STORED)
        x = read(at, inside, STORED, ALIGN)
        if STORED != DTYPE:
            x = widened(x).to(DTYPE)
        if SCALES:
            x = tl.where(factor == 1, x, rounded(_scaled(widened(x), factor, DTYPE), DTYPE))
        if ACTION == "add":
            x = load(out + position, inside) + widened(x) * factor.to(working(DTYPE))
        elif ACTION == "subtract":
            x = load(out + position, inside) - widened(x)
        tl.store(out + position, x, inside)
        spoilt |= ~is_finite(widened(x))
    tl.debug_barrier()
    return entry, ~any_true(spoilt)


@Kernel
def _decode_kernel(
    payloads: tensor,
    listed: tensor,
    segments: tensor,
    shares: tensor,
    tasks: tensor,
    sums: tensor,
    out: tensor,
    finite: tensor,
    seed_steps: tensor,
    weights: tensor,
    sources: tl.int32,
    seed: tl.uint64,
    stride: tl.int64,
    listed_stride: tl.int64,
    SUBTRACTS: constexpr,
    DTYPE: constexpr,
    STORED: constexpr,
    SCALES: constexpr,
    ALIGN: constexpr,
) -> None:
    segment, number, task = my_job(segments, tasks)
    share, count = shares + number * SHARE_COLUMNS, tl.load(segment + COUNT)
    begin, end = task * SPAN, tl.minimum((task + 1) * SPAN, count)
    scale = count.to(tl.float64) / tl.load(share + KEPT).to(tl.float64)
    out += tl.load(segment + START)
    if sums is None:
        ACTION: constexpr = "subtract" if SUBTRACTS else "store"
        STEP: constexpr = SPAN if SUBTRACTS else _WINDOW
        key = seed if listed is None else 0
        entry, fits = _first_from(segment, share, listed, key, begin), tl.full([], 1, tl.int1)
        for first in range(begin, end, STEP):
            last = tl.minimum(first + STEP, end)
            if not SUBTRACTS:
                _clear(out, first, last)
            entry, stored = _scatter(
                *(payloads, segment, share, listed, key, entry, first, last, out, scale),
                *(ACTION, DTYPE, STORED, SCALES, ALIGN),
            )
            fits &= stored
    else:
        sums += tl.load(segment + STATE)
        source, shrink, safe = 0, tl.full([], 1, tl.float64), tl.load(weights + 1)
        while source < sources:
            if source == 0:
                _clear(sums, begin, end)
            payload = payloads + source * stride.to(tl.int64)
            if listed is None:
                key = seed.to(tl.uint64) + tl.load(seed_steps + source).to(tl.uint64)
            else:
                key = source * listed_stride.to(tl.int64)
            entry = _first_from(segment, share, listed, key, begin)
            _, added = _scatter(
                *(payload, segment, share, listed, key, entry, begin, end, sums),
                tl.load(weights + 2 + source) * shrink,
                *("add", DTYPE, STORED, False, ALIGN),
            )
            retries = ~added & (shrink != safe)  # the sum overflowed, but the mean may fit
            source, shrink = tl.where(retries, 0, source + 1), tl.where(retries, safe, shrink)
        spoilt = tl.zeros([BLOCK], tl.int1)
        for first in range(begin, end, BLOCK):
            index = tl.arange(0, BLOCK).to(tl.int64) + first
            total = load(sums + index, index < end)
            mean = kept_finite(total, divided(total, tl.load(weights) * shrink), total.dtype)
            x = rounded(_scaled(mean, scale, DTYPE) if SCALES else mean, DTYPE)
            if SUBTRACTS:
                x = load(out + index, index < end) - widened(x)
            tl.store(out + index, x, index < end)
            spoilt |= ~is_finite(widened(x))
        fits = ~any_true(spoilt)
    if finite is not None:
        tl.store(finite + tl.program_id(0), fits)


def decode(
    sent_as: SparseFormat,
    payloads: torch.Tensor,
    sources: Array,
    layout: Layout,
    shares: Array,
    out: torch.Tensor,
    subtract: bool,
) -> Flags:
    tables, work = sparse_tables(layout, shares, out.device), dtypes.working(layout.dtype)
    listed = None if sent_as.draws else elias_fano.list_positions(payloads, tables)
    sums = out.new_empty(layout.count, dtype=torch_type(work)) if len(sources) > 1 else None
    tasks, watches = tables.by_task.shape[0], subtract or layout.between_ranks
    finite = out.new_empty(tasks, dtype=torch.bool) if watches else None
    _decode_kernel(
        tasks,
        *(payloads, listed, tables.segments, tables.shares, tables.by_task, sums, out, finite),
        *(*senders(sources, out.device), payloads.stride(0), tables.kept, subtract),
        *(triton_type(layout.dtype), triton_type(sent_as.stored), sent_as.scales),
        alignment(payloads, tables.offset_bits),
    )
    return True if finite is None else finite
