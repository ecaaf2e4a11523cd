"""Decoding a tile of Rotated or Masked, or the mean of masked tiles that share a rotation."""

import math
from collections.abc import Sequence

import numpy as np

from thinwire._kernels.cpu.dense.hadamard import Rows, flips, transform
from thinwire._kernels.cpu.dense.rotated import Rotation
from thinwire._kernels.cpu.dense.tiles import (
    LANES,
    Tile,
    any_bit,
    code_at,
    load_words,
    power_of_two,
    random_lanes,
    saturated,
)
from thinwire._kernels.cpu.jit import Kernel, inline
from thinwire._kernels.cpu.shortcuts import replaced_if
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, stack_array, traced
from thinwire._kernels.dtypes import FLOAT32, Array, working
from thinwire._kernels.layout import TILE
from thinwire._kernels.rotation import SCALE_MANTISSA, SKEWS, moderate_exponents, scale_type

type _Words = Sequence[Vector]

_ONE = 2**SCALE_MANTISSA


def _load_scale(rotation: Rotation, payload: Memory) -> Vector:
    return payload.load(32 * rotation.bits, 1, scale_type(rotation.dtype)).astype(np.int64)


def _levels(rotation: Rotation, payload: Memory, factor: Vector | int = 1) -> Rows:
    bits, words = rotation.bits, load_words(payload, rotation.bits)
    is_masked = _flag(rotation, payload)
    return lambda row: rotation.signed_level(code_at(words, row, bits), is_masked, factor)


def _flag(rotation: Rotation, payload: Memory) -> Vector:
    return (_load_scale(rotation, payload) & rotation.masks_zeros).astype(np.uint32)


def _marks(rotation: Rotation, payload: Memory) -> _Words:
    """Packed codes, whose lowest bits are set where values are zero."""
    return [word & -_flag(rotation, payload) for word in load_words(payload, rotation.bits)]


def _unrotate(
    rotation: Rotation, levels: Rows, scale: Vector, marks: _Words, counter: Vector
) -> Tile:
    """Rotate back and scale. Only marks or an extreme scale need more than one product."""
    bits, masks_zeros, dtype = rotation
    work, moderate, signs = working(dtype), moderate_exponents(bits, dtype), random_lanes(counter)
    exponent = (scale >> SCALE_MANTISSA) - rotation.bias
    is_moderate = (exponent >= moderate.start) & (exponent < moderate.stop)
    part = is_moderate.select(exponent, exponent >> 1)
    first = ((scale & _ONE - 1 - masks_zeros) + _ONE).astype(work) / _ONE * power_of_two(part, work)
    first = (scale == 0).select(0, (scale == rotation.not_finite).select(math.nan, first))
    needs_more = ~is_moderate | any_bit(marks)

    def finish(four: Tile, places: range) -> Tile:
        # A marked value of a tile that was not finite is NaN too, as `first` then is.
        second, pairs = power_of_two(exponent - part, work), zip(four, places, strict=True)
        four = [(code_at(marks, i, bits) & 1 != 0).select(first * 0, x) for x, i in pairs]
        return saturated([vector * second for vector in four], dtype)

    def rescale(four: Tile, places: range) -> Tile:
        four = [vector.astype(work) * first for vector in flips(signs, 0)(four, places)]
        return replaced_if(needs_more, four, lambda: finish(four, places))

    tile = transform(levels, flips(signs, LANES))
    return transform(tile.__getitem__, rescale, across=SKEWS)


def decoder(rotation: Rotation) -> Kernel:
    @traced
    def decode(payload: Memory, counter: Vector, norm: Vector, levels: Vector) -> Tile:
        scale, marks = _load_scale(rotation, payload), _marks(rotation, payload)
        return _unrotate(rotation, _levels(rotation, payload), scale, marks, counter)

    return decode


def mean_decoder(rotation: Rotation) -> Kernel:
    """The rotation is linear, so the sources' levels are added up and rotated back just once.

    They are counted in the power of two of the largest scale, so that no sum overflows.
    """
    new_sums = stack_array(FLOAT32, TILE)

    @traced
    def load_scale(payload: Memory) -> Vector:
        return _load_scale(rotation, payload)

    def terms(payload: Memory, top: Vector, share: Vector) -> tuple[Rows, _Words]:
        """A source's part of the levels, and its marks. A tile of zeros marks every value."""
        scale = _load_scale(rotation, payload)
        # Scales are floats with a wider exponent, so subtracting divides by a power of two.
        relative = ((scale & -2) - (top & -_ONE) + 127 * _ONE).maximum(0) << 23 - SCALE_MANTISSA
        factor = (scale == 0).select(0, relative).astype(np.uint32).view(FLOAT32) * share
        marks = [word | -(scale == 0).astype(np.uint32) for word in _marks(rotation, payload)]
        return _levels(rotation, payload, factor), marks

    def added(
        sums: Memory, marks: _Words, payload: Memory, top: Vector, share: Vector
    ) -> tuple[Rows, _Words]:
        levels, more = terms(payload, top, share)
        shared = [old & new for old, new in zip(marks, more, strict=True)]
        return lambda row: sums.load(row * LANES, LANES) + levels(row), shared

    def store(sums: Memory, levels: Rows, marks: _Words) -> _Words:
        for row in range(LANES):
            sums.store(row * LANES, levels(row))
        return marks

    @traced
    def add_first(sums: Memory, payload: Memory, top: Vector, share: Vector) -> _Words:
        return store(sums, *terms(payload, top, share))

    @traced
    def add(sums: Memory, marks: _Words, payload: Memory, top: Vector, share: Vector) -> _Words:
        return store(sums, *added(sums, marks, payload, top, share))

    @traced
    def add_last(
        sums: Memory, marks: _Words, payload: Memory, top: Vector, share: Vector, counter: Vector
    ) -> Tile:
        """The last sums go straight into the rotation."""
        levels, marks = added(sums, marks, payload, top, share)
        unit = (top == rotation.not_finite).select(top, top & -_ONE)
        return _unrotate(rotation, levels, unit, marks, counter)

    @inline
    def decode_mean(payloads: Array, at: int, sources: Array, weight: float, counter: int) -> Tile:
        sums, last = new_sums(), len(sources) - 1
        top = max(load_scale(payloads[0, at:]), load_scale(payloads[last, at:]))
        for i in range(1, last):
            top = max(top, load_scale(payloads[i, at:]))
        marks = add_first(sums, payloads[0, at:], top, sources[0].weight / weight)
        for i in range(1, last):
            marks = add(sums, marks, payloads[i, at:], top, sources[i].weight / weight)
        return add_last(
            sums, marks, payloads[last, at:], top, sources[last].weight / weight, counter
        )

    return decode_mean
