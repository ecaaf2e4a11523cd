"""A tile stored as signed steps on a ladder of levels between zero and the segment's norm."""

import numpy as np

from thinwire._kernels.cpu.dense.tiles import (
    Tile,
    TileCode,
    pack,
    random_tile,
    saturated,
    store_words,
    unpack,
)
from thinwire._kernels.cpu.shortcuts import tabulated
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, traced
from thinwire._kernels.dtypes import FLOAT32, DType, working


def _linear_step(ratio: Vector, noise: Vector, levels: int) -> Vector:
    steps = ratio * levels
    below = steps.astype(np.int32)
    return below + (steps - below.astype(FLOAT32) > noise).astype(np.int32)


def _natural_step(ratio: Vector, noise: Vector, levels: int) -> Vector:
    # From the lowest level up, a float's exponent is the step and its mantissa the way to the next.
    steps = ratio * 2.0 ** (levels - 1)
    bits = steps.view(np.int32)
    below = ((bits >> 23) - 126).maximum(0)
    fraction = (steps < 1).select(steps, (bits & 0x7FFFFF).astype(FLOAT32) * 2.0**-23)
    return below + (fraction > noise).astype(np.int32)


def tile_code(levels: int, bits: int, natural: bool, unbiased: bool, dtype: DType) -> TileCode:
    work = working(dtype)

    @traced
    def encode(tile: Tile, payload: Memory, counter: Vector, norm: Vector) -> None:
        codes = []
        for vector, draws in zip(tile, random_tile(counter), strict=True):
            noise = (draws >> 8).view(np.int32).astype(FLOAT32) * 2.0**-24
            # A zero or NaN norm gives step 0.
            ratio = (abs(vector) / norm).astype(FLOAT32).maximum(0).minimum(1)
            find_step = _natural_step if natural else _linear_step
            step = find_step(ratio, noise if unbiased else noise.full(0.5), levels)
            codes.append((vector < 0).select(levels - step, levels + step).view(np.uint32))
        store_words(payload, pack(codes, bits), bits)

    @traced
    def decode(payload: Memory, counter: Vector, norm: Vector, levels: Vector) -> Tile:
        def value_of(code: Vector) -> Vector:
            step = (code & 2**bits - 1).view(np.int32) - levels
            if natural:
                power = (abs(step) + (127 - levels) << 23).view(FLOAT32)
                level = (step == 0).select(0, (step < 0).select(-power, power)).astype(work)
            else:
                level = step.astype(work) / levels
            # An L2 norm may not fit.
            return level * norm if dtype == work else saturated([level * norm], dtype)[0]

        return [tabulated(value_of, code, bits) for code in unpack(payload, bits)]

    return TileCode(encode, decode)
