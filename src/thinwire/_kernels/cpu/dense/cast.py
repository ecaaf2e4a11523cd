"""A tile stored as plain floats."""

from thinwire._kernels.cpu.dense.tiles import Tile, TileCode, load_tile, store_tile
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, traced
from thinwire._kernels.dtypes import DType, working


def tile_code(stored: DType, dtype: DType) -> TileCode:
    @traced
    def encode(tile: Tile, payload: Memory, counter: Vector, norm: Vector) -> None:
        store_tile(payload, [vector.astype(stored) for vector in tile])

    @traced
    def decode(payload: Memory, counter: Vector, norm: Vector, levels: Vector) -> Tile:
        return [vector.astype(working(dtype)) for vector in load_tile(payload, stored)]

    return TileCode(encode, decode)
