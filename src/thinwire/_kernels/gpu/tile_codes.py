"""The kernel code for each format of tile. Signs and plain floats need no module of their own."""

import functools
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from thinwire._kernels.dtypes import DType
from thinwire._kernels.formats import TileFormat
from thinwire._kernels.gpu import dither, rotated
from thinwire._kernels.gpu.launch import OFFSET, POSITION, TENSOR, TILES, triton_type
from thinwire._kernels.gpu.numbers import (
    flipped,
    random_counter,
    read,
    rounded,
    widened,
    working,
    write,
)
from thinwire._kernels.gpu.tiles import axes
from thinwire._kernels.rotation import quantiser, scale_type


@dataclass(frozen=True)
class TileCode:
    """A `TileFormat` as constants for the compiler."""

    kind: str
    dtype: Any
    nbytes: int
    norm_bytes: int
    stored: Any = None  # the type of plain values, or of Rotated's scale
    bits: int = 0
    levels: int = 0
    natural: bool = False
    unbiased: bool = False
    per_norm: float = 1.0
    to_code: tuple[tuple[float, ...], ...] = ()
    to_level: tuple[tuple[float, ...], ...] = ()


@functools.cache
def tile_code(tiles: TileFormat, dtype: DType) -> TileCode:
    settings: dict[str, Any] = {}
    if tiles.kind == "cast":
        settings = {"stored": triton_type(tiles.settings[0])}
    elif tiles.kind == "dither":
        settings = dict(
            zip(("levels", "bits", "natural", "unbiased"), tiles.settings, strict=False)
        )
    elif tiles.kind == "rotated":
        settings = {"bits": tiles.settings[0], "stored": triton_type(scale_type(dtype))}
        if settings["bits"] > 1:
            settings["per_norm"], *lines = quantiser(settings["bits"])
            settings["to_code"], settings["to_level"] = (tuple(map(tuple, each)) for each in lines)
    return TileCode(tiles.kind, triton_type(dtype), tiles.nbytes, tiles.norm_bytes, **settings)


@triton.jit
def _locate(
    payload: tensor, segment: tensor, begin: tensor, seed: tensor, CODE: constexpr, ALIGN: constexpr
) -> tuple[tensor, tensor, tensor]:
    """The bytes and the random counter of each tile from `begin` on, and the segment's norm."""
    own, tile = payload + tl.load(segment + OFFSET), axes()[1]
    at = own + CODE.norm_bytes + (begin >> 8) * CODE.nbytes + tile * CODE.nbytes
    position = tl.load(segment + POSITION) + begin + 256 * tile
    counter = random_counter(seed, tl.load(segment + TENSOR), position)
    return at, counter, read(own, CODE.norm_bytes > 0, working(CODE.dtype), ALIGN)


@triton.jit
def encode(
    x: tensor,
    payload: tensor,
    segment: tensor,
    begin: tensor,
    count: tensor,
    seed: tensor,
    CODE: constexpr,
    ALIGN: constexpr,
) -> None:
    """Store a block, which holds `count` of the segment's values from `begin` on."""
    row, tile, column = axes()
    at, counter, norm = _locate(payload, segment, begin, seed, CODE, ALIGN)
    left = count - 256 * tile
    if CODE.kind == "rotated":
        rotated.encode(x, at, left > 0, counter, CODE, ALIGN)
    elif CODE.kind == "dither":
        dither.encode(x, at, left > 0, counter, norm, CODE, ALIGN)
    elif CODE.kind == "onebit":
        signs = tl.sum(((x < 0).to(tl.int32) << (column & 7)).reshape(16, TILES, 2, 8), 3)
        byte = 2 * row + tl.arange(0, 2)[None, None, :]
        tl.store(at + byte, signs.to(tl.uint8), 8 * byte < left)
    else:
        index = 16 * row + column
        write(at + index * (CODE.nbytes // 256), rounded(x, CODE.stored), index < left, ALIGN)


@triton.jit
def decode(
    payload: tensor,
    segment: tensor,
    begin: tensor,
    count: tensor,
    seed: tensor,
    levels: tensor,
    CODE: constexpr,
    ALIGN: constexpr,
) -> tensor:
    """Undo `encode`, to the working type."""
    row, tile, column = axes()
    at, counter, norm = _locate(payload, segment, begin, seed, CODE, ALIGN)
    left = count - 256 * tile
    if CODE.kind == "rotated":
        return rotated.decode(at, left > 0, counter, CODE, ALIGN)
    elif CODE.kind == "dither":
        return dither.decode(at, left > 0, norm, levels, CODE, ALIGN)
    elif CODE.kind == "onebit":
        byte = 2 * row + (column >> 3)
        return flipped(norm, tl.load(at + byte, 8 * byte < left, 0).to(tl.int32) >> (column & 7))
    else:
        index = 16 * row + column
        stored = read(at + index * (CODE.nbytes // 256), index < left, CODE.stored, ALIGN)
        return widened(stored).to(working(CODE.dtype))
