"""What dense codecs have in common.

A program holds a block of tiles with the axes (row, thread). A thread has one column of one tile,
so work across rows stays in its registers. What belongs to a column or a tile has a value per
thread. With more axes, each release of Triton would spread them over the threads differently.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from thinwire._kernels.gpu.kernel import BLOCK, THREADS, TILES
from thinwire._kernels.gpu.numbers import GOLDEN_GAMMA, bits_of, load, mix64, read, unsigned, write


@triton.jit
def axes() -> tuple[tensor, tensor, tensor]:
    """The numbers of the rows, and of each thread's tile and column."""
    thread = tl.arange(0, THREADS)
    return tl.arange(0, 16)[:, None], thread // 16, thread % 16


@triton.jit
def places(first: tensor, STEP: constexpr = 1) -> tensor:
    """Where a block's values lie. The rows come last, and so become offsets in the instructions."""
    row, tile, column = axes()
    return (first + (256 * tile + column) * STEP)[None, :] + row * (16 * STEP)


@triton.jit
def among(count: tensor) -> tensor:
    """Which of a block's values are among its first `count`."""
    row, tile, column = axes()
    return 16 * row < (count - 256 * tile - column)[None, :]


@triton.jit
def load_block(first: tensor, count: tensor) -> tensor:
    """`count` values, and then zeros. A full block is spared the comparisons."""
    return load(places(first), True) if count == BLOCK else load(places(first), among(count))


@triton.jit
def store_block(first: tensor, x: tensor, count: tensor) -> None:
    if count == BLOCK:
        tl.store(places(first), x)
    else:
        tl.store(places(first), x, among(count))


@triton.jit
def transposed(x: tensor) -> tensor:
    return x.reshape(16, TILES, 16).permute(2, 1, 0).reshape(16, THREADS)


@triton.jit
def _halves(x: tensor) -> tuple[tensor, tensor]:
    return x.reshape(2, x.shape[0] // 2, THREADS).permute(1, 2, 0).split()


@triton.jit
def column_sum(x: tensor) -> tensor:
    """In the wire format's order."""
    for _ in tl.static_range(4):
        first, second = _halves(x)
        x = first + second
    return x.reshape(THREADS)


@triton.jit
def row_bits(flags: tensor) -> tensor:
    """A bit for each flag of a block, in order: the first 16 for the first thread, and so on."""
    return column_sum(transposed(flags).to(tl.int32) << axes()[0])


@triton.jit
def column_top(x: tensor) -> tensor:
    """The largest magnitude, or NaN."""
    x = tl.abs(x)
    for _ in tl.static_range(4):
        first, second = _halves(x)
        x = tl.maximum(first, second, tl.PropagateNan.ALL)
    return x.reshape(THREADS)


@triton.jit
def tile_top(columns: tensor) -> tensor:
    """The largest of `column_top`. Compared as integers, which puts NaN above infinity."""
    bits = tl.max(bits_of(columns).reshape(TILES, 16), 1, keep_dims=True)
    return bits.broadcast_to(TILES, 16).reshape(THREADS).to(columns.dtype, bitcast=True)


@triton.jit
def total(x: tensor) -> tensor:
    """Each tile's sum, in the wire format's order. A sum of two has only one."""
    x = column_sum(x)
    # Every column keeps a copy. Otherwise the compiler gives each thread all 16 columns.
    for step in tl.static_range(4):
        halves = x.reshape(TILES << step, 2, 8 >> step)
        x = tl.sum(halves, 1, keep_dims=True).broadcast_to(halves.shape)
    return x.reshape(THREADS)


@triton.jit
def random_lanes(counter: tensor) -> tensor:
    """A random uint32 for each column."""
    column = axes()[2].to(tl.uint64)
    return (mix64(counter + (column >> 1) * GOLDEN_GAMMA) >> (column & 1) * 32).to(tl.uint32)


@triton.jit
def random_tile(counter: tensor) -> tensor:
    """A uint32 per value: each row multiplies its column's draw by the next power of an odd one."""
    row = axes()[0]
    multiplier = tl.full(row.shape, 1, tl.uint32)
    for bit in tl.static_range(4):
        multiplier = tl.where(
            row >> bit & 1 != 0, multiplier * (0x9E3779B1 ** (1 << bit) % 2**32), multiplier
        )
    return random_lanes(counter)[None, :] * multiplier


@triton.jit
def power_of_two(exponent: tensor, DTYPE: constexpr) -> tensor:
    """Limited to the normal numbers of `DTYPE`."""
    BIAS: constexpr = DTYPE.exponent_bias
    biased = tl.minimum(tl.maximum(exponent, 1 - BIAS), BIAS) + BIAS
    return (biased.to(unsigned(DTYPE)) << DTYPE.fp_mantissa_width).to(DTYPE, bitcast=True)


@triton.jit
def _shifted(bits: tensor, by: tensor) -> tensor:
    """Left for positive counts and right for negative ones. Each register's is a constant."""
    count = (tl.abs(by) & 31).to(tl.uint32)
    return tl.where(tl.abs(by) < 32, tl.where(by < 0, bits >> count, bits << count), 0)


@triton.jit
def pack(
    codes: tensor, at: tensor, used: tensor, kept: tensor, BITS: constexpr, ALIGN: constexpr
) -> None:
    """Store each used tile's uint32 codes, or zeros unless `kept`. Each column fills its words."""
    row, _, column = axes()
    for word in tl.static_range((BITS + 1) // 2):
        bits = tl.where(kept, column_sum(_shifted(codes, row * BITS - 32 * word)), 0)
        if word < BITS // 2:
            write(at + 4 * column + 64 * word, bits, used, ALIGN)
        else:
            write(at + 2 * column + 64 * word, bits.to(tl.uint16), used, ALIGN)


@triton.jit
def unpack(at: tensor, used: tensor, BITS: constexpr, ALIGN: constexpr) -> tensor:
    """Undo `pack`."""
    row, _, column = axes()
    codes = tl.zeros([16, THREADS], tl.uint32)
    for word in tl.static_range((BITS + 1) // 2):
        if word < BITS // 2:
            bits = read(at + 4 * column + 64 * word, used, tl.uint32, ALIGN)
        else:
            bits = read(at + 2 * column + 64 * word, used, tl.uint16, ALIGN).to(tl.uint32)
        codes |= _shifted(bits[None, :], 32 * word - row * BITS)
    return codes & (1 << BITS) - 1
