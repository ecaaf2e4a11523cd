"""The Minifloat codec on a block of tiles."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from thinwire._kernels.gpu.numbers import bits_of, flipped, nan, read, saturated, working, write
from thinwire._kernels.gpu.tiles import (
    axes,
    column_top,
    pack,
    power_of_two,
    random_tile,
    tile_top,
    unpack,
)

_ONE, _BINADE = tl.constexpr(127 << 23), tl.constexpr(1 << 23)  # as a float32's bits


@triton.jit
def _scaled(x: tensor, exponent: tensor) -> tensor:
    half = exponent >> 1
    return x * power_of_two(half, x.dtype) * power_of_two(exponent - half, x.dtype)


@triton.jit
def encode(
    x: tensor, at: tensor, used: tensor, counter: tensor, CODE: constexpr, ALIGN: constexpr
) -> None:
    BIAS: constexpr = x.dtype.exponent_bias
    DROPPED: constexpr = 23 - CODE.mantissa
    exponent = (bits_of(tile_top(column_top(x))) >> x.dtype.fp_mantissa_width).to(tl.int32)
    exponent &= 2 * BIAS + 1  # a NaN may have a sign
    x = _scaled(x, BIAS + CODE.top_exponent - exponent)
    size = tl.abs(x).to(tl.float32)
    fine = tl.where(size < 1, bits_of(size + 1), bits_of(size) + _BINADE)
    codes = (fine - _ONE + (random_tile(counter) >> 32 - DROPPED)) >> DROPPED
    codes |= (x < 0).to(tl.uint32) << CODE.bits - 1
    pack(codes, at, used, exponent <= 2 * BIAS, CODE.bits, ALIGN)
    column = axes()[2]
    write(at + 32 * CODE.bits + 4 * column, exponent.to(tl.uint16), used & (column == 0), ALIGN)


@triton.jit
def decode(at: tensor, used: tensor, CODE: constexpr, ALIGN: constexpr) -> tensor:
    WORK: constexpr = working(CODE.dtype)
    BIAS: constexpr = WORK.exponent_bias
    exponent = read(at + 32 * CODE.bits, used, tl.uint16, ALIGN).to(tl.int32)
    codes = unpack(at, used, CODE.bits, ALIGN)
    fine = ((codes & (1 << CODE.bits - 1) - 1) << 23 - CODE.mantissa) + _ONE
    low, high = fine.to(tl.float32, bitcast=True) - 1, (fine - _BINADE).to(tl.float32, bitcast=True)
    size = tl.where(fine < _ONE + _BINADE, low, high)
    x = flipped(tl.where(exponent <= 2 * BIAS, size, nan(tl.float32)), codes >> CODE.bits - 1)
    return saturated(_scaled(x.to(WORK), exponent - BIAS - CODE.top_exponent), CODE.dtype)
