"""The Rotated codec on one tile: scale, rotate twice, round, and store an unbiasing scale."""

import functools
import math

import numpy as np

from thinwire._kernels.cpu.dense.tiles import (
    LANES,
    Tile,
    TileCode,
    pack,
    random_lanes,
    reduced,
    saturated,
    total,
    unpack,
)
from thinwire._kernels.cpu.mixing import GOLDEN_GAMMA, mix64
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, traced
from thinwire._kernels.dtypes import FLOAT32, DType, unsigned, working
from thinwire._kernels.rotation import SCALE_MANTISSA, SKEWS, Line, quantiser, scale_type

_SIGN = 1 << 31
_DROPPED = 23 - SCALE_MANTISSA


def _flip(vector: Vector, bits: Vector, bit: int) -> Vector:
    """Negate the lanes in which `bit` of `bits` is set."""
    return (vector.view(np.uint32) ^ (bits << (31 - bit)) & _SIGN).view(FLOAT32)


def _hadamard(tile: Tile, skews: tuple[float, ...] = ()) -> Tile:
    """Transform across the 16 vectors. The matrix is symmetric, so it also undoes itself."""
    rows = list(tile)
    for stage in range(4):
        for low in (i for i in range(LANES) if not i >> stage & 1):
            high = low | 1 << stage
            a, b = rows[low], rows[high]
            if stage < len(skews):
                rows[low], rows[high] = a + b * skews[stage], a * skews[stage] - b
            else:
                rows[low], rows[high] = a + b, a - b
    return rows


def _transpose(tile: Tile) -> Tile:
    """Swap vectors and lanes, with only the shuffles that every instruction set has."""
    rows = list(tile)
    lanes = range(LANES)
    for stride, picks in (
        (2, [(i & 12) + (i >> 1 & 1) + (i & 1) * LANES for i in lanes]),
        (1, [(i & 12) + (i >> 1 & 1) + (i & 1) * LANES for i in lanes]),
        (4, [(i & 3) + (i & 4) * 2 + (i >> 3) * LANES for i in lanes]),
        (8, [(i & 3) + (i & 4) * 2 + (i >> 3) * LANES for i in lanes]),
    ):
        upper = [pick + (2 if stride < 4 else 4) for pick in picks]
        for low in (i for i in lanes if not i & stride):
            a, b = rows[low], rows[low + stride]
            rows[low], rows[low + stride] = a.shuffle(picks, b), a.shuffle(upper, b)
    return rows


def _rotate(tile: Tile, signs: Vector) -> Tile:
    for first_bit, skews in ((0, SKEWS), (LANES, ())):
        tile = [_flip(vector, signs, first_bit + i) for i, vector in enumerate(tile)]
        tile = _hadamard(_transpose(_hadamard(tile, skews)))
    return tile


def _unrotate(tile: Tile, signs: Vector) -> Tile:
    for first_bit, skews in ((LANES, ()), (0, SKEWS)):
        tile = _hadamard(_transpose(_hadamard(tile)), skews)
        tile = [_flip(vector, signs, first_bit + i) for i, vector in enumerate(tile)]
    return tile


def _on_lines(x: Vector, lines: tuple[Line, ...]) -> list[Vector]:
    return [x * slope + offset for slope, offset in lines]


def _code(magnitude: Vector, bits: int) -> Vector:
    if bits == 1:
        return magnitude.full(0, np.uint32)
    nearest = functools.reduce(Vector.minimum, _on_lines(magnitude, quantiser(bits).to_code))
    return nearest.minimum(2 ** (bits - 1) - 1).astype(np.int32).view(np.uint32)


def _level(code: Vector, bits: int) -> Vector:
    if bits == 1:
        return code.full(1, FLOAT32)
    lines = _on_lines(code.view(np.int32).astype(FLOAT32), quantiser(bits).to_level)
    return functools.reduce(Vector.maximum, lines)


def _power_of_two(exponent: Vector, dtype: DType) -> Vector:
    limits = np.finfo(dtype)
    biased = exponent.maximum(limits.minexp).minimum(limits.maxexp - 1) + (limits.maxexp - 1)
    return (biased.astype(unsigned(dtype)) << limits.nmant).view(dtype)


def tile_code(bits: int, dtype: DType) -> TileCode:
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
        tile = [(vector * _power_of_two(-exponent, work)).astype(FLOAT32) for vector in tile]
        energy = total([vector * vector for vector in tile])

        rotated = _rotate(tile, random_lanes(counter))
        gain = per_norm / energy.apply("sqrt")
        codes = [_code(abs(vector) * gain, bits) for vector in rotated]
        pairs = list(zip(rotated, codes, strict=True))
        overlap = total([abs(vector) * _level(code, bits) for vector, code in pairs])
        signed = [code | vector.view(np.uint32) >> 31 << bits - 1 for vector, code in pairs]
        usable = (top > 0) & (top < math.inf)
        pack([usable.select(code, 0) for code in signed], bits, payload)

        # Rounding the scale at random keeps it unbiased.
        noise = mix64(counter + 8 * GOLDEN_GAMMA % 2**64) >> 64 - _DROPPED
        scale = ((energy / overlap).view(np.uint32).astype(np.int64) + noise) >> _DROPPED
        scale += (exponent + bias - 127) << SCALE_MANTISSA
        scale = usable.select(scale, (top == 0).select(0, scale.full(not_finite)))
        payload.store(32 * bits, scale.astype(stored))

    @traced
    def decode(payload: Memory, counter: Vector, norm: Vector, levels: Vector) -> Tile:
        mask = 2 ** (bits - 1) - 1
        rotated = [
            _flip(_level(code & mask, bits), code, bits - 1) for code in unpack(payload, bits)
        ]
        tile = _unrotate(rotated, random_lanes(counter))

        # The scale may lie outside the dtype's range, so it is applied in two halves.
        scale = payload.load(32 * bits, 1, stored).astype(np.int64)
        exponent, one = (scale >> SCALE_MANTISSA) - bias, 2**SCALE_MANTISSA
        first = ((scale & one - 1) + one).astype(work) / one * _power_of_two(exponent >> 1, work)
        first = (scale == 0).select(0, (scale == not_finite).select(math.nan, first))
        second = _power_of_two(exponent - (exponent >> 1), work)
        return saturated([vector.astype(work) * first * second for vector in tile], dtype)

    return TileCode(encode, decode)
