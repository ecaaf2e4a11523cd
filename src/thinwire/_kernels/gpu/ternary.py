"""Between top-k's payloads of bfloat16 values and ternary ones; see `codecs/ternary.py`.

A program handles a whole segment, of which few values are kept.
"""

import torch
import triton
import triton.language as tl
from triton.language import tensor

from thinwire._kernels import formats
from thinwire._kernels.dtypes import Array
from thinwire._kernels.gpu.kernel import Kernel
from thinwire._kernels.gpu.numbers import bits_of, read, rounded, widened, write
from thinwire._kernels.gpu.sparse_values import KEPT, POSITION_BYTES, SHARE_COLUMNS, sparse_tables
from thinwire._kernels.gpu.tables import COLUMNS, OFFSET, tables_of
from thinwire._kernels.layout import Layout

_DIGITS, _MAGNITUDE = map(tl.constexpr, (formats.DIGITS_PER_BYTE, formats.MAGNITUDE_BYTES))
_STEP = tl.constexpr(512)


@triton.jit
def _my_segment(places: tensor, segments: tensor, shares: tensor) -> tuple[tensor, ...]:
    """Its offsets when staged and when packed, its kept values, and their positions' bytes."""
    at, share = tl.program_id(0) * COLUMNS + OFFSET, shares + tl.program_id(0) * SHARE_COLUMNS
    kept, positions = tl.load(share + KEPT), tl.load(share + POSITION_BYTES)
    return tl.load(places + at), tl.load(segments + at), kept, positions


@triton.jit
def _copy(source: tensor, target: tensor, count: tensor) -> None:
    for begin in range(0, count, _STEP):
        index = begin + tl.arange(0, _STEP)
        tl.store(target + index, tl.load(source + index, index < count), index < count)


@triton.jit
def _value(values: tensor, index: tensor, kept: tensor) -> tensor:
    return widened(read(values + 2 * index, index < kept, tl.bfloat16, 1))


@triton.jit
def _sums(values: tensor, kept: tensor, floor: tensor) -> tuple[tensor, tensor, tensor]:
    """The count, the sum and the sum of squares of the sizes above `floor`."""
    count = tl.zeros([_STEP], tl.float64)
    total, squares = count, count
    for begin in range(0, kept, _STEP):
        sizes = tl.abs(_value(values, begin + tl.arange(0, _STEP), kept))
        wide = tl.where(sizes > floor, sizes, 0).to(tl.float64)
        count += (sizes > floor).to(tl.float64)
        total += wide
        squares += wide * wide
    return tl.sum(count), tl.sum(total), tl.sum(squares)


@Kernel
def _pack_kernel(
    staged: tensor, places: tensor, segments: tensor, shares: tensor, payload: tensor
) -> None:
    source, target, kept, positions = _my_segment(places, segments, shares)
    values, own = staged + source + positions, payload + target
    _, total, squares = _sums(values, kept, tl.zeros([], tl.float32))
    floor = (squares / tl.where(total > 0, total, 1) * 0.5).to(tl.float32)
    count, total, _ = _sums(values, kept, floor)
    write(own, rounded((total / tl.maximum(count, 1)).to(tl.float32), tl.bfloat16), True, 1)
    _copy(staged + source, own + _MAGNITUDE, positions)
    for begin in range(0, tl.cdiv(kept, _DIGITS), _STEP):
        index, byte = begin + tl.arange(0, _STEP), tl.zeros([_STEP], tl.int32)
        for i in tl.static_range(_DIGITS):
            x = _value(values, index * _DIGITS + (_DIGITS - 1 - i), kept)
            byte = 3 * byte + tl.where(tl.abs(x) > floor, tl.where(x < 0, 2, 1), 0)
        tl.store(own + _MAGNITUDE + positions + index, byte.to(tl.uint8), index * _DIGITS < kept)


@Kernel
def _unpack_kernel(
    payloads: tensor,
    places: tensor,
    segments: tensor,
    shares: tensor,
    staged: tensor,
    stride: tl.int64,
    staged_stride: tl.int64,
) -> None:
    target, source, kept, positions = _my_segment(places, segments, shares)
    own = payloads + tl.program_id(1) * stride.to(tl.int64) + source
    staged += tl.program_id(1) * staged_stride.to(tl.int64) + target
    magnitude = bits_of(read(own, True, tl.bfloat16, 1)).to(tl.int32)
    _copy(own + _MAGNITUDE, staged, positions)
    for begin in range(0, tl.cdiv(kept, _DIGITS), _STEP):
        index = begin + tl.arange(0, _STEP)
        byte = tl.load(own + _MAGNITUDE + positions + index, index * _DIGITS < kept, 0).to(tl.int32)
        for i in tl.static_range(_DIGITS):
            entry, digit = index * _DIGITS + i, byte % 3
            bits = tl.where(digit == 0, 0, (digit - 1 << 15) ^ magnitude).to(tl.uint16)
            write(staged + positions + 2 * entry, bits, entry < kept, 1)
            byte //= 3


def _tables(places: Layout, layout: Layout, shares: Array, gpu: torch.device) -> list[torch.Tensor]:
    staged = sparse_tables(places, shares, gpu)
    return [staged.segments, tables_of(layout, gpu).segments, staged.shares]


def pack(
    staged: torch.Tensor, places: Layout, layout: Layout, shares: Array, payload: torch.Tensor
) -> None:
    _pack_kernel(len(shares), staged, *_tables(places, layout, shares, staged.device), payload)


def unpack(
    payloads: torch.Tensor, places: Layout, layout: Layout, shares: Array, staged: torch.Tensor
) -> None:
    tables = _tables(places, layout, shares, staged.device)
    strides = payloads.stride(0), staged.stride(0)
    _unpack_kernel(len(shares), payloads, *tables, staged, *strides, layers=payloads.shape[0])
