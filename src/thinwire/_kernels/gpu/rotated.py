"""The Rotated and Masked codecs on a block of tiles."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from thinwire._kernels import rotation
from thinwire._kernels.gpu.kernel import THREADS
from thinwire._kernels.gpu.numbers import (
    GOLDEN_GAMMA,
    bits_of,
    flipped,
    is_finite,
    mix64,
    nan,
    negated,
    read,
    saturated,
    working,
    write,
)
from thinwire._kernels.gpu.tiles import (
    axes,
    column_sum,
    column_top,
    pack,
    power_of_two,
    random_lanes,
    tile_top,
    total,
    transposed,
    unpack,
)

_FIRST_SKEW, _SECOND_SKEW = map(tl.constexpr, rotation.SKEWS)
_MANTISSA = tl.constexpr(rotation.SCALE_MANTISSA)
_ONE = tl.constexpr(2**rotation.SCALE_MANTISSA)
_DROPPED = tl.constexpr(23 - rotation.SCALE_MANTISSA)


@triton.jit
def _butterflies(x: tensor, SKEW: constexpr) -> tensor:
    """Combine neighbouring rows. Sums come first, so four stages restore the rows' order."""
    a, b = x.reshape(8, 2, THREADS).permute(0, 2, 1).split()
    pairs = tl.join(a + b, a - b) if SKEW == 1 else tl.join(a + b * SKEW, a * SKEW - b)
    return pairs.permute(2, 0, 1).reshape(16, THREADS)


@triton.jit
def _hadamard(x: tensor, SKEWED: constexpr) -> tensor:
    x = _butterflies(_butterflies(x, _FIRST_SKEW if SKEWED else 1), _SECOND_SKEW if SKEWED else 1)
    return _butterflies(_butterflies(x, 1), 1)


@triton.jit
def _flip(x: tensor, signs: tensor, FIRST_BIT: constexpr) -> tensor:
    return negated(x, signs[None, :] & 1 << (axes()[0] + FIRST_BIT).to(tl.uint32) != 0)


@triton.jit
def _rotate(x: tensor, signs: tensor) -> tensor:
    x = _hadamard(transposed(_hadamard(_flip(x, signs, 0), True)), False)
    return _hadamard(transposed(_hadamard(_flip(x, signs, 16), False)), False)


@triton.jit
def _unrotate(x: tensor, signs: tensor) -> tensor:
    x = _flip(_hadamard(transposed(_hadamard(x, False)), False), signs, 16)
    return _flip(_hadamard(transposed(_hadamard(x, False)), True), signs, 0)


@triton.jit
def _code(magnitude: tensor, CODE: constexpr) -> tensor:
    nearest = tl.full(magnitude.shape, (1 << CODE.bits - 1) - 1, tl.float32)
    for i in tl.static_range(len(CODE.to_code)):
        nearest = tl.minimum(nearest, magnitude * CODE.to_code[i][0] + CODE.to_code[i][1])
    return nearest.to(tl.int32).to(tl.uint32)


@triton.jit
def _on_line(x: tensor, masked: tensor, SLOPE: constexpr, OFFSET: constexpr) -> tensor:
    return x * SLOPE + tl.where(masked != 0, OFFSET + SLOPE / 2, OFFSET)


@triton.jit
def _level(code: tensor, masked: tensor, CODE: constexpr) -> tensor:
    """In a masked tile, two neighbouring codes share the level midway between theirs."""
    if CODE.bits == 1:
        return tl.full(code.shape, 1, tl.float32)
    else:
        x = (code & (1 << CODE.bits - 1) - 1 - masked).to(tl.int32).to(tl.float32)
        level = _on_line(x, masked, CODE.to_level[0][0], CODE.to_level[0][1])
        for i in tl.static_range(1, len(CODE.to_level)):
            level = tl.maximum(level, _on_line(x, masked, CODE.to_level[i][0], CODE.to_level[i][1]))
        return level


@triton.jit
def encode(
    x: tensor, at: tensor, used: tensor, counter: tensor, CODE: constexpr, ALIGN: constexpr
) -> None:
    WORK: constexpr = x.dtype
    NOT_FINITE: constexpr = CODE.stored.get_int_max_value()
    top = tile_top(column_top(x))
    exponent = (bits_of(top) >> WORK.fp_mantissa_width).to(tl.int32) - WORK.exponent_bias
    exponent = tl.minimum(exponent, WORK.exponent_bias - 1)
    row, _, column = axes()
    masked = tl.zeros([THREADS], tl.uint32)
    if CODE.masks_zeros:
        zeros = column_sum(tl.where(x == 0, 1 << row, 0)).to(tl.uint32)
        masked = tl.minimum(bits_of(tile_top(zeros)), 1)
    x = (x * power_of_two(-exponent, WORK)).to(tl.float32)
    energy = total(x * x)

    x = _rotate(x, random_lanes(counter))
    gain = tl.div_rn(tl.full(energy.shape, CODE.per_norm, tl.float32), tl.sqrt_rn(energy))
    codes = _code(tl.abs(x) * gain, CODE)
    overlap = total(tl.abs(x) * _level(codes, masked, CODE))
    usable = (top > 0) & is_finite(top)
    signed = codes | bits_of(x) >> 31 << CODE.bits - 1
    if CODE.masks_zeros:
        signed = signed & (masked ^ 0xFF) | zeros[None, :] >> row.to(tl.uint32) & 1
    pack(signed, at, used, usable, CODE.bits, ALIGN)

    noise = (mix64(counter + 8 * GOLDEN_GAMMA % 2**64) >> 64 - _DROPPED - CODE.masks_zeros).to(
        tl.int64
    )
    scale = (bits_of(tl.div_rn(energy, overlap)).to(tl.int64) + noise) >> _DROPPED
    if CODE.masks_zeros:
        scale = scale & -2 | masked.to(tl.int64)
    scale += (exponent + (NOT_FINITE // (2 * _ONE)) - 127).to(tl.int64) << _MANTISSA
    scale = tl.where(usable, scale, (top != 0).to(tl.int64) * NOT_FINITE)
    write(at + 32 * CODE.bits + 4 * column, scale.to(CODE.stored), used & (column == 0), ALIGN)


@triton.jit
def _load_scale(at: tensor, used: tensor, CODE: constexpr, ALIGN: constexpr) -> tensor:
    return read(at + 32 * CODE.bits, used, CODE.stored, ALIGN).to(tl.uint32)


@triton.jit
def _signed_levels(codes: tensor, scale: tensor, CODE: constexpr) -> tensor:
    return flipped(_level(codes, scale & CODE.masks_zeros, CODE), codes >> CODE.bits - 1)


@triton.jit
def _scaled(x: tensor, scale: tensor, CODE: constexpr) -> tensor:
    WORK: constexpr = working(CODE.dtype)
    NOT_FINITE: constexpr = CODE.stored.get_int_max_value()
    exponent = (scale >> _MANTISSA).to(tl.int32) - (NOT_FINITE // (2 * _ONE))
    is_moderate = (exponent >= CODE.moderate[0]) & (exponent < CODE.moderate[1])
    part = tl.where(is_moderate, exponent, exponent >> 1)
    mantissa = ((scale & _ONE - 1) - (scale & CODE.masks_zeros) + _ONE).to(WORK) * (1 / _ONE)
    first = tl.where(scale == 0, 0, mantissa * power_of_two(part, WORK))
    first = tl.where(scale == NOT_FINITE, nan(WORK), first)
    return saturated(x.to(WORK) * first * power_of_two(exponent - part, WORK), CODE.dtype)


@triton.jit
def decode(at: tensor, used: tensor, counter: tensor, CODE: constexpr, ALIGN: constexpr) -> tensor:
    codes, scale = unpack(at, used, CODE.bits, ALIGN), _load_scale(at, used, CODE, ALIGN)
    x = _unrotate(_signed_levels(codes, scale, CODE), random_lanes(counter))
    if CODE.masks_zeros:
        x = tl.where(codes & (scale & 1) != 0, 0, x)
    return _scaled(x, scale, CODE)


@triton.jit
def decode_mean(
    at: tensor,
    used: tensor,
    counter: tensor,
    shares: tensor,
    sources: tensor,
    stride: tensor,
    CODE: constexpr,
    ALIGN: constexpr,
) -> tensor:
    """The mean of masked tiles with one seed: add their levels, and rotate back once."""
    top = tl.zeros([THREADS], tl.uint32)
    for source in range(sources):
        top = tl.maximum(top, _load_scale(at + source * stride, used, CODE, ALIGN))
    unit = top >> _MANTISSA << _MANTISSA
    x, row = negated(tl.zeros([16, THREADS], tl.float32), True), axes()[0].to(tl.uint32)
    shown = tl.zeros([THREADS], tl.uint32)  # a bit per row
    for source in tl.range(sources, disable_licm=True):  # hoisting would spill
        own = at + source * stride
        codes, scale = unpack(own, used, CODE.bits, ALIGN), _load_scale(own, used, CODE, ALIGN)
        even = (scale >> 1 << 1).to(tl.int64)
        relative = tl.maximum(even - unit.to(tl.int64) + 127 * _ONE, 0).to(tl.uint32) << _DROPPED
        factor = tl.where(scale == 0, 0, relative.to(tl.float32, bitcast=True))
        factor *= tl.load(shares + source).to(tl.float32)
        x += _signed_levels(codes, scale, CODE) * factor
        marks = tl.where(scale & 1 != 0, column_sum((codes & 1) << row), 0)
        shown |= tl.where(scale == 0, 0, marks ^ 0xFFFF)
    x = _unrotate(x, random_lanes(counter))
    unit = tl.where(top == CODE.stored.get_int_max_value(), top, unit)
    return _scaled(tl.where(shown[None, :] >> row & 1 != 0, x, 0), unit, CODE)
