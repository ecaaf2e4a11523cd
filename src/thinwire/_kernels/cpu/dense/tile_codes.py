"""The kernel code for each format of tile."""

import functools
from collections.abc import Callable

from thinwire._kernels.cpu.dense import cast, dither, minifloat, onebit
from thinwire._kernels.cpu.dense.rotated import Rotation
from thinwire._kernels.cpu.dense.rotated_decoder import decoder, mean_decoder
from thinwire._kernels.cpu.dense.rotated_encoder import encoder
from thinwire._kernels.cpu.dense.tiles import TileCode
from thinwire._kernels.dtypes import DType
from thinwire._kernels.formats import TileFormat, code_for


def _rotated(bits: int, masks_zeros: bool, dtype: DType) -> TileCode:
    rotation = Rotation(bits, masks_zeros, dtype)
    decode_mean = mean_decoder(rotation) if masks_zeros else None
    return TileCode(encoder(rotation), decoder(rotation), decode_mean, fails_whole=True)


_MAKERS: dict[str, Callable[..., TileCode]] = {
    "rotated": _rotated,
    "minifloat": minifloat.tile_code,
    "onebit": onebit.tile_code,
    "dither": dither.tile_code,
    "cast": cast.tile_code,
}


@functools.cache
def tile_code(tiles: TileFormat) -> TileCode:
    return code_for(tiles, _MAKERS, "CPU")
