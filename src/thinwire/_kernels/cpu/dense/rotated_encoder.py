"""Encoding a tile of Rotated or Masked: rotate, round, and store a scale that removes the bias."""

import math

import numpy as np

from thinwire._kernels.cpu.dense.hadamard import FAR, flip, flips, transform
from thinwire._kernels.cpu.dense.rotated import Rotation
from thinwire._kernels.cpu.dense.tiles import (
    LANES,
    Tile,
    any_bit,
    pack,
    power_of_two,
    random_lanes,
    reduced,
    store_words,
    total,
)
from thinwire._kernels.cpu.jit import Kernel
from thinwire._kernels.cpu.mixing import GOLDEN_GAMMA, mix64
from thinwire._kernels.cpu.shortcuts import replaced_if
from thinwire._kernels.cpu.simd import Vector, fold
from thinwire._kernels.cpu.trace import Memory, traced
from thinwire._kernels.dtypes import FLOAT32, unsigned
from thinwire._kernels.rotation import SCALE_MANTISSA, SKEWS, quantiser, scale_type

_DROPPED = 23 - SCALE_MANTISSA
# If a tile's squares lie within this factor of 1 and of their sum, no step leaves the normal
# numbers. Bringing the tile near 1 would then change no bit of its payload.
_PLAIN_RANGE = 2.0**100


def _squares(tile: Tile, shrink: Vector) -> tuple[Vector, Vector]:
    """Their sum, which begins with vectors that are far apart, and the least of them."""
    sums, least = [], []
    for first in range(FAR):
        squares = [x * x for x in ((row * shrink).astype(FLOAT32) for row in tile[first::FAR])]
        sums.append(fold(squares, Vector.__add__))
        least.append(fold([square.view(np.int32) for square in squares], Vector.minimum))
    return total(sums), fold(least, Vector.minimum).fold(Vector.minimum).view(FLOAT32)


def _measure(rotation: Rotation, tile: Tile) -> list[Vector]:
    """An exponent, the factor that undoes it, the energy then left, a flag of zeros, and marks."""
    one = tile[0].shuffle([0]).full(1)
    energy, least = _squares(tile, one)
    is_plain = (energy < _PLAIN_RANGE) & (least * _PLAIN_RANGE > energy.maximum(1))
    no_marks = pack([tile[0].full(0, np.uint32)] * LANES, rotation.bits)

    def with_zeros_or_extremes() -> list[Vector]:
        # A power of two brings any tile near 1 exactly, so that no square overflows or vanishes.
        top, limits = reduced("amax", tile), np.finfo(one.dtype)
        biased = (top.view(unsigned(one.dtype)) >> limits.nmant).astype(np.int64)
        exponent = (biased - limits.maxexp + 1).minimum(-limits.minexp)
        shrink = power_of_two(-exponent, one.dtype)
        marks = no_marks
        if rotation.masks_zeros:
            marks = pack([(vector == 0).astype(np.uint32) for vector in tile], rotation.bits)
        is_masked = any_bit(marks).astype(np.uint32)
        return [exponent, shrink, _squares(tile, shrink)[0], is_masked, *marks]

    plain = [one.full(0, np.int64), one, energy, one.full(0, np.uint32), *no_marks]
    return replaced_if(~is_plain, plain, with_zeros_or_extremes)


def encoder(rotation: Rotation) -> Kernel:
    bits, masks_zeros, dtype = rotation
    per_norm = quantiser(bits).per_norm if bits > 1 else 1.0

    @traced
    def encode(tile: Tile, payload: Memory, counter: Vector, norm: Vector) -> None:
        signs = random_lanes(counter)
        exponent, shrink, energy, is_masked, *marks = _measure(rotation, tile)
        gain, usable = per_norm / energy.apply("sqrt"), (energy > 0) & (energy < math.inf)
        overlaps: list[Vector] = []

        def prepared(row: int) -> Vector:
            return flip((tile[row] * shrink).astype(FLOAT32), signs, row)

        def quantise(four: Tile, places: range) -> Tile:
            codes, products = [], []
            for vector in four:
                code = rotation.nearest_code(abs(vector) * gain)
                products.append(abs(vector) * rotation.level(code, is_masked))
                codes.append(code | vector.view(np.uint32) >> 31 << bits - 1)
            overlaps.append(fold(products, Vector.__add__))
            return codes

        mixed = transform(prepared, flips(signs, LANES), down=SKEWS)
        words = pack(transform(mixed.__getitem__, quantise), bits)
        if masks_zeros:
            parts = zip(words, pack([is_masked] * LANES, bits), marks, strict=True)
            words = [word & ~lowest_bits | mark for word, lowest_bits, mark in parts]
        store_words(payload, [word & -usable.astype(np.uint32) for word in words], bits)

        # Rounding the scale at random keeps it unbiased.
        noise = mix64(counter + 8 * GOLDEN_GAMMA % 2**64) >> 64 - _DROPPED - masks_zeros
        scale = ((energy / total(overlaps)).view(np.uint32).astype(np.int64) + noise) >> _DROPPED
        if masks_zeros:
            scale = scale & -2 | is_masked
        scale += (exponent + rotation.bias - 127) << SCALE_MANTISSA
        scale = usable.select(scale, (energy == 0).select(0, scale.full(rotation.not_finite)))
        payload.store(32 * bits, scale.astype(scale_type(dtype)))

    return encode
