"""A tile stored as plain floats."""

import functools

from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.tiles import Tile, TileCode, load_tile, store_tile
from thinwire._kernels.cpu.trace import Memory, traced
from thinwire._kernels.dtypes import DType, working
from thinwire._kernels.layout import TILE


@functools.cache
def tile_code(stored: DType, dtype: DType) -> TileCode:
    @traced
    def encode(tile: Tile, payload: Memory, counter: Vector, norm: Vector) -> None:
        store_tile(payload, [vector.astype(stored) for vector in tile])

    @traced
    def decode(payload: Memory, counter: Vector, norm: Vector) -> Tile:
        return [vector.astype(working(dtype)) for vector in load_tile(payload, stored)]

    return TileCode(encode, decode, TILE * stored.itemsize, truncates=True)
