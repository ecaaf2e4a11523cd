"""The kernel code for each format of tile."""

import functools
from collections.abc import Callable

from thinwire._kernels.cpu.dense import cast, dither, minifloat, onebit, rotated
from thinwire._kernels.cpu.dense.tiles import TileCode
from thinwire._kernels.formats import TileFormat, code_for

_MAKERS: dict[str, Callable[..., TileCode]] = {
    "rotated": rotated.tile_code,
    "minifloat": minifloat.tile_code,
    "onebit": onebit.tile_code,
    "dither": dither.tile_code,
    "cast": cast.tile_code,
}


@functools.cache
def tile_code(tiles: TileFormat) -> TileCode:
    return code_for(tiles, _MAKERS, "CPU")
