"""Rotated and Masked on one tile: what the encoder and the decoder agree on."""

import functools
from typing import NamedTuple

import numpy as np

from thinwire._kernels.cpu.dense.hadamard import flip
from thinwire._kernels.cpu.shortcuts import TABLE_BITS, tabulated
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.dtypes import FLOAT32, DType
from thinwire._kernels.rotation import SCALE_MANTISSA, quantiser, scale_type


class Rotation(NamedTuple):
    """With `masks_zeros`, a scale's lowest bit says whether its codes' lowest bits mark zeros."""

    bits: int
    masks_zeros: bool
    dtype: DType

    @property
    def not_finite(self) -> int:
        """The scale of a tile that was not finite. No other is as large."""
        return int(np.iinfo(scale_type(self.dtype)).max)

    @property
    def bias(self) -> int:
        """Of a scale's exponent."""
        return self.not_finite >> SCALE_MANTISSA + 1

    def nearest_code(self, magnitude: Vector) -> Vector:
        if self.bits == 1:
            return magnitude.full(0, np.uint32)
        lines = [magnitude * slope + offset for slope, offset in quantiser(self.bits).to_code]
        nearest = functools.reduce(Vector.minimum, lines)
        return nearest.minimum(2 ** (self.bits - 1) - 1).astype(np.int32).view(np.uint32)

    def level(self, code: Vector, is_masked: Vector, factor: Vector | int = 1) -> Vector:
        """A code's magnitude, times `factor`."""
        return tabulated(lambda each: self._level(each, is_masked) * factor, code, self.bits - 1)

    def signed_level(self, code: Vector, is_masked: Vector, factor: Vector | int = 1) -> Vector:
        top = self.bits - 1
        if self.bits > TABLE_BITS:
            return flip(self.level(code, is_masked, factor), code, top)
        return tabulated(
            lambda each: flip(self._level(each, is_masked) * factor, each, top), code, self.bits
        )

    def _level(self, code: Vector, is_masked: Vector) -> Vector:
        """In a masked tile, two neighbouring codes share the level midway between theirs."""
        if self.bits == 1:
            return code.full(1, FLOAT32)
        x = (code & 2 ** (self.bits - 1) - 1 - is_masked).view(np.int32).astype(FLOAT32)
        midway = code.full(is_masked) != 0
        lines = [
            x * slope + midway.select(x.full(offset + slope / 2), offset)
            for slope, offset in quantiser(self.bits).to_level
        ]
        return functools.reduce(Vector.maximum, lines)
