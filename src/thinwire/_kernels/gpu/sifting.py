"""Top-k's first pass: setting aside the few values that can make the cut.

A sample suggests a floor a little below the cut, and each task lists its values from there up.
Later passes read these lists. Where one overflowed, or all fall short, they read the values
instead, so the sample decides the speed but never the result.
"""

from typing import NamedTuple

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

# The totals hold these for each segment, and then the length of each task's list.
_FLOOR, _FOUND, _PER_SEGMENT = map(tl.constexpr, range(3))


class Sifted(NamedTuple):
    listed: torch.Tensor
    places: torch.Tensor  # of the listed values, in their task
    totals: torch.Tensor
    segments: int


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
    tl.store(totals + number * _PER_SEGMENT + _FLOOR, floor.to(tl.int64))
    tl.store(totals + number * _PER_SEGMENT + _FOUND, 0)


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
    segment_count: tl.int64,
) -> None:
    segment, number, task = my_job(segments, tasks)
    first, count = _own_values(values, segment, task)
    floor, room = tl.load(totals + number * _PER_SEGMENT + _FLOOR), tl.program_id(0).to(tl.int64)
    listed, places, found = listed + room * _ROOM, places + room * _ROOM, 0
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
    tl.store(totals + segment_count * _PER_SEGMENT + tl.program_id(0), found)
    tl.atomic_add(totals + number * _PER_SEGMENT + _FOUND, found.to(tl.int64), sem="relaxed")


def sift(values: torch.Tensor, tables: SparseTables) -> Sifted:
    segments, tasks = tables.segments.shape[0], tables.by_task.shape[0]
    sifted = Sifted(
        values.new_empty(tasks * _ROOM.value),
        values.new_empty(tasks * _ROOM.value, dtype=torch.int16),
        tables.segments.new_empty(segments * _PER_SEGMENT.value + tasks),
        segments,
    )
    _sample_kernel(segments, values, tables.segments, tables.shares, sifted.totals)
    _sift_kernel(tasks, values, tables.segments, tables.by_task, *sifted)
    return sifted


@triton.jit
def candidates(
    values: tensor,
    segment: tensor,
    number: tensor,
    task: tensor,
    kept: tensor,
    listed: tensor,
    totals: tensor,
    segment_count: tensor,
) -> tuple[tensor, tensor, tensor]:
    """Where this task's candidates begin, how many there are, and whether they are its list."""
    first, count = _own_values(values, segment, task)
    found = tl.load(totals + segment_count * _PER_SEGMENT + tl.program_id(0)).to(tl.int32)
    is_list = (found <= _ROOM) & (tl.load(totals + number * _PER_SEGMENT + _FOUND) >= kept)
    if is_list:
        first, count = listed + tl.program_id(0).to(tl.int64) * _ROOM, found
    return first, count, is_list


@triton.jit
def place_of(places: tensor, is_list: tensor, index: tensor, exists: tensor) -> tensor:
    """Where in their task these candidates lie."""
    at = places + tl.program_id(0).to(tl.int64) * _ROOM + index
    return tl.where(is_list, tl.load(at, exists & is_list, 0).to(tl.int32), index)
