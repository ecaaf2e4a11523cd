"""The kernel code for each format of tile. Signs and plain floats need no module of their own."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from thinwire._kernels.dtypes import DType
from thinwire._kernels.formats import TileFormat, code_for
from thinwire._kernels.gpu import dither, minifloat, rotated
from thinwire._kernels.gpu.kernel import BLOCK, THREADS, triton_type
from thinwire._kernels.gpu.numbers import (
    negated,
    random_counter,
    read,
    rounded,
    widened,
    working,
    write,
)
from thinwire._kernels.gpu.tables import OFFSET, POSITION, TENSOR
from thinwire._kernels.gpu.tiles import among, axes, places, row_bits, transposed
from thinwire._kernels.rotation import moderate_exponents, quantiser, scale_type


@dataclass(frozen=True, eq=False)  # hashing the fields would slow each launch
class TileCode:
    """A `TileFormat` as constants for the compiler."""

    kind: str
    dtype: Any
    nbytes: int
    norm_bytes: int
    stored: Any = None  # the type of plain values, or of Rotated's scale
    bits: int = 0
    masks_zeros: int = 0
    mantissa: int = 0
    top_exponent: int = 0
    levels: int = 0
    natural: bool = False
    unbiased: bool = False
    moderate: tuple[int, ...] = ()  # the start and the stop of `moderate_exponents`
    per_norm: float = 1.0
    to_code: tuple[tuple[float, ...], ...] = ()
    to_level: tuple[tuple[float, ...], ...] = ()


def _rotated_fields(bits: int, masks_zeros: bool, dtype: DType) -> dict[str, Any]:
    moderate = moderate_exponents(bits, dtype)
    fields = {
        "bits": bits,
        "masks_zeros": int(masks_zeros),
        "stored": triton_type(scale_type(dtype)),
        "moderate": (moderate.start, moderate.stop),
    }
    if bits == 1:
        return fields
    per_norm, *lines = quantiser(bits)
    to_code, to_level = (tuple(map(tuple, each)) for each in lines)
    return {**fields, "per_norm": per_norm, "to_code": to_code, "to_level": to_level}


def _leading_fields(*names: str) -> Callable[..., dict[str, Any]]:
    return lambda *settings: dict(zip(names, settings, strict=False))


# The fields of `TileCode` that each kind's settings give.
_FIELDS: dict[str, Callable[..., dict[str, Any]]] = {
    "rotated": _rotated_fields,
    "minifloat": _leading_fields("bits", "mantissa", "top_exponent"),
    "onebit": _leading_fields(),
    "dither": _leading_fields("levels", "bits", "natural", "unbiased"),
    "cast": lambda stored, dtype: {"stored": triton_type(stored)},
}


@functools.cache
def tile_code(tiles: TileFormat, dtype: DType) -> TileCode:
    fields = code_for(tiles, _FIELDS, "GPU")
    return TileCode(tiles.kind, triton_type(dtype), tiles.nbytes, tiles.norm_bytes, **fields)


@triton.jit
def _locate(
    payload: tensor, segment: tensor, begin: tensor, seed: tensor, CODE: constexpr, ALIGN: constexpr
) -> tuple[tensor, tensor, tensor]:
    """The bytes of the block from `begin` on, each tile's random counter, and the norm."""
    own, tile = payload + tl.load(segment + OFFSET), axes()[1]
    at = own + CODE.norm_bytes + (begin >> 8) * CODE.nbytes
    position = tl.load(segment + POSITION) + begin + 256 * tile
    counter = random_counter(seed, tl.load(segment + TENSOR), position)
    return at, counter, read(own, CODE.norm_bytes > 0, working(CODE.dtype), ALIGN)


@triton.jit
def _plain_values(first: tensor, count: tensor, CODE: constexpr) -> tuple[tensor, tensor]:
    """Their bytes, and which exist. Flat, as Triton sees no order in addresses that skip."""
    return places(first, CODE.nbytes // 256).reshape(BLOCK), among(count).reshape(BLOCK)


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
    _, tile, column = axes()
    first, counter, norm = _locate(payload, segment, begin, seed, CODE, ALIGN)
    at, left = first + tile * CODE.nbytes, count - 256 * tile
    if CODE.kind == "rotated":
        rotated.encode(x, at, left > 0, counter, CODE, ALIGN)
    elif CODE.kind == "minifloat":
        minifloat.encode(x, at, left > 0, counter, CODE, ALIGN)
    elif CODE.kind == "dither":
        dither.encode(x, at, left > 0, counter, norm, CODE, ALIGN)
    elif CODE.kind == "onebit":
        signs = row_bits(x < 0)
        for byte in tl.static_range(2):
            exists = 16 * column + 8 * byte < left
            tl.store(at + 2 * column + byte, (signs >> 8 * byte).to(tl.uint8), exists)
    else:
        tl.static_assert(CODE.kind == "cast")
        at, exists = _plain_values(first, count, CODE)
        write(at, rounded(x, CODE.stored).reshape(BLOCK), exists, ALIGN)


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
    first, counter, norm = _locate(payload, segment, begin, seed, CODE, ALIGN)
    at, left = first + tile * CODE.nbytes, count - 256 * tile
    if CODE.kind == "rotated":
        return rotated.decode(at, left > 0, counter, CODE, ALIGN)
    elif CODE.kind == "minifloat":
        return minifloat.decode(at, left > 0, CODE, ALIGN)
    elif CODE.kind == "dither":
        return dither.decode(at, left > 0, norm, levels, CODE, ALIGN)
    elif CODE.kind == "onebit":
        signs = tl.zeros([THREADS], tl.int32)
        for byte in tl.static_range(2):
            exists = 16 * column + 8 * byte < left
            signs |= tl.load(at + 2 * column + byte, exists, 0).to(tl.int32) << 8 * byte
        return transposed(negated(norm, signs[None, :] & 1 << row != 0))
    else:
        tl.static_assert(CODE.kind == "cast")
        at, exists = _plain_values(first, count, CODE)
        stored = read(at, exists, CODE.stored, ALIGN).reshape(16, THREADS)
        return widened(stored).to(working(CODE.dtype))


@triton.jit
def decode_mean(
    payloads: tensor,
    segment: tensor,
    begin: tensor,
    count: tensor,
    seed: tensor,
    shares: tensor,
    sources: tensor,
    stride: tensor,
    CODE: constexpr,
    ALIGN: constexpr,
) -> tensor:
    """The weighted mean of payloads that lie `stride` apart and share a seed."""
    tile = axes()[1]
    first, counter, _ = _locate(payloads, segment, begin, seed, CODE, ALIGN)
    at, used = first + tile * CODE.nbytes, count - 256 * tile > 0
    return rotated.decode_mean(at, used, counter, shares, sources, stride, CODE, ALIGN)
