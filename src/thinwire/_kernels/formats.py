"""What a codec asks of the kernels, in terms that every device shares."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from thinwire._kernels.dtypes import DType, working
from thinwire._kernels.layout import TILE
from thinwire._kernels.rotation import scale_type

# "mean" is the mean magnitude over the rows that are shown. "unit" is 1 for finite values.
type Norm = Literal["max", "mean", "l2", "unit"]

# What one segment of a sparse codec sends.
SHARE = np.dtype(
    [
        ("kept", np.int64),  # values
        ("low_bits", np.int64),  # per position; see cpu/sparse/elias_fano.py
        ("position_bytes", np.int64),
    ]
)

# Of a segment in `codecs/ternary.py`.
MAGNITUDE_BYTES, DIGITS_PER_BYTE = 2, 5


class TileFormat(NamedTuple):
    """How a dense codec, with its settings and for one dtype, stores a tile in `nbytes` bytes."""

    kind: Literal["rotated", "minifloat", "onebit", "dither", "cast"]
    settings: tuple[Any, ...]  # for that kind's kernel code
    nbytes: int
    norm_bytes: int = 0
    truncates: bool = False  # values are stored in order, so a short last tile takes fewer bytes


def code_for[Code](
    tiles: TileFormat, makers: Mapping[str, Callable[..., Code]], device: str
) -> Code:
    """What a device's maker for this kind of tile makes of its settings."""
    if tiles.kind not in makers:
        raise ValueError(
            f"the {device} has no kernel for {tiles.kind!r} tiles, only for {', '.join(makers)}"
        )
    return makers[tiles.kind](*tiles.settings)


class SparseFormat(NamedTuple):
    """How a sparse codec, with its settings and for one dtype, stores what it keeps."""

    draws: bool  # positions follow from the seed, and are not stored
    stored: DType
    scales: bool  # values are multiplied by count / kept


@functools.cache
def rotated(bits: int, dtype: DType, masks_zeros: bool = False) -> TileFormat:
    return TileFormat("rotated", (bits, masks_zeros, dtype), 32 * bits + scale_type(dtype).itemsize)


@functools.cache
def minifloat(bits: int, dtype: DType) -> TileFormat:
    """A tile's largest value gets the last exponent but one, as rounding may carry it further."""
    exponent_bits = {8: 5, 16: 6}[bits]
    settings = (bits, bits - 1 - exponent_bits, 2**exponent_bits - 3, dtype)
    return TileFormat("minifloat", settings, 32 * bits + 2)


@functools.cache
def onebit(dtype: DType) -> TileFormat:
    return TileFormat("onebit", (), TILE // 8, working(dtype).itemsize, truncates=True)


@functools.lru_cache(maxsize=256)
def dither(levels: int, natural: bool, unbiased: bool, dtype: DType) -> TileFormat:
    bits = (2 * levels).bit_length()
    settings = (levels, bits, natural, unbiased, dtype)
    return TileFormat("dither", settings, 32 * bits, working(dtype).itemsize)


@functools.lru_cache(maxsize=256)
def for_decoder(tiles: TileFormat) -> tuple[TileFormat, int]:
    """What a decoder is compiled for, and the `levels` that it is given when it runs.

    A sender can choose among thousands of levels, and must not cause a compilation with each.
    """
    if tiles.kind != "dither":
        return tiles, 0
    levels, bits, natural, _, dtype = tiles.settings
    return tiles._replace(settings=(0, bits, natural, False, dtype)), levels


@functools.cache
def cast(widest: DType | str, dtype: DType) -> TileFormat:
    stored = np.dtype(widest) if np.dtype(widest).itemsize < dtype.itemsize else dtype
    return TileFormat("cast", (stored, dtype), TILE * stored.itemsize, truncates=True)
