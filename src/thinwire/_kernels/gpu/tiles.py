"""What dense codecs have in common.

A program holds a block of tiles with the axes (row, tile, column). A thread has one column of one
tile, so work across rows stays in its registers. What belongs to a column has the shape
(1, tile, column), and what belongs to a tile (1, tile, 1).
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from thinwire._kernels.gpu.launch import TILES
from thinwire._kernels.gpu.numbers import GOLDEN_GAMMA, bits_of, mix64, read, write


@triton.jit
def axes() -> tuple[tensor, tensor, tensor]:
    """The numbers of the rows, the tiles and the columns."""
    sixteen = tl.arange(0, 16)
    return sixteen[:, None, None], tl.arange(0, TILES)[None, :, None], sixteen[None, None, :]


@triton.jit
def largest_magnitude(x: tensor) -> tensor:
    """Each tile's. Compared as integers, which puts NaN above infinity."""
    bits = bits_of(x) << 1 >> 1
    return tl.max(tl.max(bits, 0, keep_dims=True), 2, keep_dims=True).to(x.dtype, bitcast=True)


@triton.jit
def total(x: tensor) -> tensor:
    """Each tile's sum, for each column, in the wire format's order. A sum of two has only one."""
    for step in tl.static_range(4):
        x = tl.sum(x.reshape(2, 8 >> step, TILES, 16), 0)
    # Every column keeps a copy. Otherwise the compiler gives each thread all 16 columns.
    for step in tl.static_range(4):
        halves = x.reshape(TILES << step, 2, 8 >> step)
        x = tl.sum(halves, 1, keep_dims=True).broadcast_to(halves.shape)
    return x.reshape(1, TILES, 16)


@triton.jit
def random_lanes(counter: tensor) -> tensor:
    """A random uint32 for each column."""
    column = tl.arange(0, 16).to(tl.uint64)[None, None, :]
    return (mix64(counter + (column >> 1) * GOLDEN_GAMMA) >> (column & 1) * 32).to(tl.uint32)


@triton.jit
def _shifted(bits: tensor, by: tensor) -> tensor:
    """Left for positive counts and right for negative ones. Each register's is a constant."""
    count = (tl.abs(by) & 31).to(tl.uint32)
    return tl.where(tl.abs(by) < 32, tl.where(by < 0, bits >> count, bits << count), 0)


@triton.jit
def pack(codes: tensor, at: tensor, used: tensor, BITS: constexpr, ALIGN: constexpr) -> None:
    """Store each used tile's uint32 codes. Each column fills its own words, from bit 0."""
    row, _, column = axes()
    for word in tl.static_range((BITS + 1) // 2):
        bits = tl.sum(_shifted(codes, row * BITS - 32 * word), 0, keep_dims=True)
        if word < BITS // 2:
            write(at + 64 * word + 4 * column, bits, used, ALIGN)
        else:
            write(at + 64 * word + 2 * column, bits.to(tl.uint16), used, ALIGN)


@triton.jit
def unpack(at: tensor, used: tensor, BITS: constexpr, ALIGN: constexpr) -> tensor:
    """Undo `pack`."""
    row, _, column = axes()
    codes = tl.zeros([16, TILES, 16], tl.uint32)
    for word in tl.static_range((BITS + 1) // 2):
        if word < BITS // 2:
            bits = read(at + 64 * word + 4 * column, used, tl.uint32, ALIGN)
        else:
            bits = read(at + 64 * word + 2 * column, used, tl.uint16, ALIGN).to(tl.uint32)
        codes |= _shifted(bits, 32 * word - row * BITS)
    return codes & (1 << BITS) - 1
