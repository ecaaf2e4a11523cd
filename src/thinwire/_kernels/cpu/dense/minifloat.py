"""A tile stored as short floats, whose exponents count down from that of its largest value."""

import math

import numpy as np

from thinwire._kernels.cpu.dense.tiles import (
    Tile,
    TileCode,
    pack,
    power_of_two,
    random_tile,
    reduced,
    saturated,
    store_words,
    unpack,
)
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, traced
from thinwire._kernels.dtypes import FLOAT32, DType, unsigned, working

_ONE, _BINADE = 127 << 23, 1 << 23  # as a float32's bits


def _scaled(tile: Tile, exponent: Vector, work: DType) -> Tile:
    """The power of two may lie outside the dtype's range, so it is applied in two halves."""
    first, second = (power_of_two(e, work) for e in (exponent >> 1, exponent - (exponent >> 1)))
    return [vector.astype(work) * first * second for vector in tile]


def tile_code(bits: int, mantissa: int, top_exponent: int, dtype: DType) -> TileCode:
    work, dropped = working(dtype), 23 - mantissa
    limits = np.finfo(work)
    offset, not_finite = limits.maxexp - 1 + top_exponent, 2 * limits.maxexp - 1

    @traced
    def encode(tile: Tile, payload: Memory, counter: Vector, norm: Vector) -> None:
        exponent = (reduced("amax", tile).view(unsigned(work)) >> limits.nmant).astype(np.int64)
        exponent &= not_finite  # a NaN may have a sign
        codes = []
        for x, noise in zip(
            _scaled(tile, offset - exponent, work), random_tile(counter), strict=True
        ):
            # A float's bits are a code already. Below 1 the levels are evenly spaced.
            size = abs(x).astype(FLOAT32)
            fine = (size < 1).select((size + 1).view(np.uint32), size.view(np.uint32) + _BINADE)
            code = (fine - _ONE + (noise >> 32 - dropped)) >> dropped
            signed = (x < 0).select(code | 1 << bits - 1, code)
            codes.append((exponent < not_finite).select(signed, 0))
        store_words(payload, pack(codes, bits), bits)
        payload.store(32 * bits, exponent.astype(np.uint16))

    @traced
    def decode(payload: Memory, counter: Vector, norm: Vector, levels: Vector) -> Tile:
        exponent, tile = payload.load(32 * bits, 1, np.uint16).astype(np.int64), []
        for code in unpack(payload, bits):
            fine = ((code & 2 ** (bits - 1) - 1) << dropped) + _ONE
            is_low = fine < _ONE + _BINADE
            size = is_low.select(fine.view(FLOAT32) - 1, (fine - _BINADE).view(FLOAT32))
            size = (exponent < not_finite).select(size, math.nan)
            tile.append((size.view(np.uint32) | code >> bits - 1 << 31).view(FLOAT32))
        return saturated(_scaled(tile, exponent - offset, work), dtype)

    return TileCode(encode, decode, fails_whole=True)
