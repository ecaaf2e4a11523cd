"""Rotated and Masked on one tile: scale, rotate twice, round, and store an unbiasing scale."""

import functools
import math
import operator

import numpy as np

from thinwire._kernels.cpu.dense.hadamard import FAR, Step, in_fours, transform, unchanged
from thinwire._kernels.cpu.dense.tiles import (
    LANES,
    Tile,
    TileCode,
    pack,
    power_of_two,
    random_lanes,
    reduced,
    saturated,
    total,
    unpack,
)
from thinwire._kernels.cpu.mixing import GOLDEN_GAMMA, mix64
from thinwire._kernels.cpu.simd import Vector, fold
from thinwire._kernels.cpu.trace import Memory, traced
from thinwire._kernels.dtypes import FLOAT32, DType, unsigned, working
from thinwire._kernels.rotation import SCALE_MANTISSA, SKEWS, Line, quantiser, scale_type

_SIGN = 1 << 31
_DROPPED = 23 - SCALE_MANTISSA


def _flip(vector: Vector, bits: Vector, bit: int) -> Vector:
    """Negate the lanes in which `bit` of `bits` is set."""
    return (vector.view(np.uint32) ^ (bits << (31 - bit)) & _SIGN).view(FLOAT32)


def _flips(signs: Vector, first_bit: int) -> Step:
    return lambda four, places: [
        _flip(vector, signs, first_bit + i) for vector, i in zip(four, places, strict=True)
    ]


def _on_lines(x: Vector, lines: tuple[Line, ...]) -> list[Vector]:
    return [x * slope + offset for slope, offset in lines]


def _code(magnitude: Vector, bits: int) -> Vector:
    if bits == 1:
        return magnitude.full(0, np.uint32)
    nearest = functools.reduce(Vector.minimum, _on_lines(magnitude, quantiser(bits).to_code))
    return nearest.minimum(2 ** (bits - 1) - 1).astype(np.int32).view(np.uint32)


def _level(code: Vector, bits: int, is_masked: Vector | None) -> Vector:
    """In a masked tile, two neighbouring codes share the level midway between theirs."""
    if bits == 1:
        return code.full(1, FLOAT32)
    code &= 2 ** (bits - 1) - 1 if is_masked is None else 2 ** (bits - 1) - 1 - is_masked
    x, lines = code.view(np.int32).astype(FLOAT32), []
    for slope, offset in quantiser(bits).to_level:
        midway = x.full(offset + slope / 2)
        lines.append(
            x * slope + (offset if is_masked is None else (is_masked != 0).select(midway, offset))
        )
    return functools.reduce(Vector.maximum, lines)


def tile_code(bits: int, masks_zeros: bool, dtype: DType) -> TileCode:
    """With `masks_zeros`, a scale's lowest bit says whether its codes' lowest bits mark zeros."""
    work, stored = working(dtype), scale_type(dtype)
    not_finite = int(np.iinfo(stored).max)
    bias = not_finite >> SCALE_MANTISSA + 1
    per_norm = quantiser(bits).per_norm if bits > 1 else 1.0

    @traced
    def encode(tile: Tile, payload: Memory, counter: Vector, norm: Vector) -> None:
        # A power of two brings any tile near 1 exactly, so that no square overflows or vanishes.
        top, limits = reduced("amax", tile), np.finfo(work)
        exponent = (top.view(unsigned(work)) >> limits.nmant).astype(np.int64) - limits.maxexp + 1
        exponent = exponent.minimum(-limits.minexp)
        shrink, usable = power_of_two(-exponent, work), (top > 0) & (top < math.inf)
        zeros = [vector == 0 for vector in tile]
        has_zero = (fold(zeros, operator.or_).view(np.uint16) != 0).astype(np.uint32)
        is_masked = has_zero if masks_zeros else None
        # A sum over the tile begins with vectors that are far apart.
        energies: list[Vector] = []
        overlaps: list[Vector] = []

        def normalise(four: Tile, places: range) -> Tile:
            four = [(vector * shrink).astype(FLOAT32) for vector in four]
            energies.append(fold([vector * vector for vector in four], Vector.__add__))
            return four

        def quantise(four: Tile, places: range) -> Tile:
            pairs = [(vector, _code(abs(vector) * gain, bits)) for vector in four]
            products = [abs(vector) * _level(code, bits, is_masked) for vector, code in pairs]
            overlaps.append(fold(products, Vector.__add__))
            return [code | vector.view(np.uint32) >> 31 << bits - 1 for vector, code in pairs]

        tile = in_fours(tile, FAR, normalise)
        energy, signs = total(energies), random_lanes(counter)
        gain = per_norm / energy.apply("sqrt")
        tile = transform(tile, _flips(signs, 0), _flips(signs, LANES), down=SKEWS)
        codes = transform(tile, unchanged, quantise)
        overlap = total(overlaps)
        if masks_zeros:
            pairs = zip(codes, zeros, strict=True)
            codes = [code & ~has_zero | is_zero.astype(np.uint32) for code, is_zero in pairs]
        pack([usable.select(code, 0) for code in codes], bits, payload)

        # Rounding the scale at random keeps it unbiased.
        noise = mix64(counter + 8 * GOLDEN_GAMMA % 2**64) >> 64 - _DROPPED - masks_zeros
        scale = ((energy / overlap).view(np.uint32).astype(np.int64) + noise) >> _DROPPED
        if masks_zeros:
            scale = scale & -2 | has_zero
        scale += (exponent + bias - 127) << SCALE_MANTISSA
        scale = usable.select(scale, (top == 0).select(0, scale.full(not_finite)))
        payload.store(32 * bits, scale.astype(stored))

    @traced
    def decode(payload: Memory, counter: Vector, norm: Vector, levels: Vector) -> Tile:
        # The scale may lie outside the dtype's range, so it is applied in two halves.
        scale = payload.load(32 * bits, 1, stored).astype(np.int64)
        exponent, one = (scale >> SCALE_MANTISSA) - bias, 2**SCALE_MANTISSA
        is_masked = (scale & 1).astype(np.uint32) if masks_zeros else None
        fraction = scale & one - 1 - masks_zeros
        first = (fraction + one).astype(work) / one * power_of_two(exponent >> 1, work)
        first = (scale == 0).select(0, (scale == not_finite).select(math.nan, first))
        second = power_of_two(exponent - (exponent >> 1), work)
        codes, signs = unpack(payload, bits), random_lanes(counter)

        def dequantise(four: Tile, places: range) -> Tile:
            return [_flip(_level(code, bits, is_masked), code, bits - 1) for code in four]

        def rescale(four: Tile, places: range) -> Tile:
            four = _flips(signs, 0)(four, places)
            if is_masked is not None:
                pairs = zip(four, places, strict=True)
                four = [(codes[i] & is_masked != 0).select(0, vector) for vector, i in pairs]
            return saturated([vector.astype(work) * first * second for vector in four], dtype)

        tile = transform(codes, dequantise, _flips(signs, LANES))
        return transform(tile, unchanged, rescale, across=SKEWS)

    return TileCode(encode, decode)
