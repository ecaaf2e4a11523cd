"""Top-k's first pass: setting aside the few values that can make the cut.

A sample suggests a floor a little below the cut, and each task lists its values from there up.
Later passes read these lists. Where one overflowed, or all fall short, they read the values
instead, so the sample decides the speed but never the result.
"""

import torch
import triton
import triton.language as tl
from triton.language import tensor

from thinwire._kernels.gpu.kernel import BLOCK, THREADS, Kernel
from thinwire._kernels.gpu.numbers import bits_of, load, mix64
from thinwire._kernels.gpu.sparse_values import KEPT, SHARE_COLUMNS, SPAN, SparseTables
from thinwire._kernels.gpu.tables import COLUMNS, COUNT, START, my_job
from thinwire._kernels.gpu.tiles import load_block, row_bits

_SAMPLE_BITS, _SAMPLES = tl.constexpr(12), tl.constexpr(2**12)
_ROOM = tl.constexpr(SPAN.value // 8)  # in a task's list

# The totals have a row for each task. The first two columns belong to the segment of that number.
_FLOOR, _FOUND, _LISTED, TOTALS = map(tl.constexpr, range(4))


@triton.jit
def keys_of(x: tensor) -> tensor:
    """Unsigned integers in the order of the magnitudes."""
    keys = bits_of(x) << 1 if x.dtype.is_floating() else bits_of(tl.abs(x))
    return keys.to(tl.uint64 if x.dtype.primitive_bitwidth == 64 else tl.uint32)


@Kernel
def _sample_kernel(values: tensor, segments: tensor, shares: tensor, totals: tensor) -> None:
    number = tl.program_id(0)
    segment, kept = segments + number * COLUMNS, tl.load(shares + number * SHARE_COLUMNS + KEPT)
    count, stratum = tl.load(segment + COUNT), tl.arange(0, _SAMPLES).to(tl.uint64)
    fraction = stratum << 64 - _SAMPLE_BITS | mix64(stratum) >> _SAMPLE_BITS
    drawn = tl.umulhi(fraction, count.to(tl.uint64)).to(tl.int64)
    keys = keys_of(load(values + tl.load(segment + START) + drawn, True))

    # Four deviations more than expected, so that hardly one sample in 10,000 misleads.
    expected = kept.to(tl.float64) / count.to(tl.float64) * _SAMPLES
    wanted = (expected + 4 * tl.sqrt(expected) + 4).to(tl.int32)
    floor, reached = tl.zeros([], keys.dtype), tl.full([], _SAMPLES, tl.int32)
    bit = tl.full([], 1 << values.dtype.element_ty.primitive_bitwidth - 1, keys.dtype)
    while (bit > 0) & (reached > wanted + wanted // 8):
        reaching = tl.sum((keys >= floor | bit).to(tl.int32))
        floor = tl.where(reaching >= wanted, floor | bit, floor)
        reached = tl.where(reaching >= wanted, reaching, reached)
        bit >>= 1
    tl.store(totals + number * TOTALS + _FLOOR, floor.to(tl.int64))


@triton.jit
def _own_values(values: tensor, segment: tensor, task: tensor) -> tuple[tensor, tensor]:
    count = tl.minimum(tl.load(segment + COUNT) - task * SPAN, SPAN).to(tl.int32)
    return values + tl.load(segment + START) + task * SPAN, count


@triton.jit
def _ones(bits: tensor) -> tensor:
    """How many of 16 bits are set."""
    bits -= bits >> 1 & 0x5555
    bits = (bits & 0x3333) + (bits >> 2 & 0x3333)
    return (bits + (bits >> 4) & 0x0F0F) * 0x0101 >> 8 & 31


@Kernel
def _sift_kernel(
    values: tensor,
    segments: tensor,
    tasks: tensor,
    listed: tensor,
    places: tensor,
    totals: tensor,
) -> None:
    segment, number, task = my_job(segments, tasks)
    first, count = _own_values(values, segment, task)
    floor, room = tl.load(totals + number * TOTALS + _FLOOR), tl.program_id(0).to(tl.int64)
    listed, places, found = listed + room * _ROOM, places + room * _ROOM, tl.zeros([], tl.int32)
    for begin in range(0, count, BLOCK):
        left = count - begin
        keys = keys_of(load_block(first + begin, tl.minimum(left, BLOCK)))
        thread = tl.arange(0, THREADS)
        passing = row_bits(keys >= floor.to(keys.dtype))
        passing &= (1 << tl.minimum(tl.maximum(left - 16 * thread, 0), 16)) - 1
        own = _ones(passing)
        slot = found + tl.cumsum(own, 0) - own
        found += tl.sum(own)
        # Few values pass, so fetching them again costs less than finding a slot for all.
        for _ in range(tl.where(found <= _ROOM, tl.max(own), 0)):
            place = begin + 16 * thread + _ones((passing - 1) & ~passing & 0xFFFF)
            tl.store(listed + slot, load(first + place, passing != 0), passing != 0)
            tl.store(places + slot, place.to(tl.int16), passing != 0)
            passing, slot = passing & passing - 1, slot + 1
    tl.store(totals + tl.program_id(0) * TOTALS + _LISTED, found)
    tl.atomic_add(totals + number * TOTALS + _FOUND, found.to(tl.int64), sem="relaxed")


def sift(
    values: torch.Tensor, tables: SparseTables, totals: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The tasks' lists of values, and of their places in the task. `totals` begins as zeros."""
    tasks = tables.by_task.shape[0]
    room = tasks * _ROOM.value
    lists = values.new_empty(room), values.new_empty(room, dtype=torch.int16)
    _sample_kernel(tables.segments.shape[0], values, tables.segments, tables.shares, totals)
    _sift_kernel(tasks, values, tables.segments, tables.by_task, *lists, totals)
    return lists


@triton.jit
def candidates(
    values: tensor,
    segment: tensor,
    number: tensor,
    task: tensor,
    kept: tensor,
    listed: tensor,
    totals: tensor,
) -> tuple[tensor, tensor, tensor]:
    """Where this task's candidates begin, how many there are, and whether they are its list."""
    first, count = _own_values(values, segment, task)
    found = tl.load(totals + tl.program_id(0) * TOTALS + _LISTED).to(tl.int32)
    is_list = (found <= _ROOM) & (tl.load(totals + number * TOTALS + _FOUND) >= kept)
    if is_list:
        first, count = listed + tl.program_id(0).to(tl.int64) * _ROOM, found
    return first, count, is_list


@triton.jit
def place_of(places: tensor, is_list: tensor, index: tensor, exists: tensor) -> tensor:
    """Where in their task these candidates lie."""
    at = places + tl.program_id(0).to(tl.int64) * _ROOM + index
    return tl.where(is_list, tl.load(at, exists & is_list, 0).to(tl.int32), index)
