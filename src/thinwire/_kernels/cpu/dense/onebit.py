"""A tile stored as its signs."""

import numpy as np

from thinwire._kernels.cpu.dense.tiles import LANES, Tile, TileCode
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, traced
from thinwire._kernels.dtypes import BOOL


@traced
def _encode(tile: Tile, payload: Memory, counter: Vector, norm: Vector) -> None:
    for i, vector in enumerate(tile):
        payload.store(2 * i, (vector < 0).view(np.uint16))


@traced
def _decode(payload: Memory, counter: Vector, norm: Vector, levels: Vector) -> Tile:
    signs = [payload.load(2 * i, 1, np.uint16).view(BOOL) for i in range(LANES)]
    return [negative.select(-norm, norm) for negative in signs]


def tile_code() -> TileCode:
    return TileCode(_encode, _decode)
