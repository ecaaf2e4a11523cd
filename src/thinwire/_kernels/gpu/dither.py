"""The Dither codec on a block of tiles."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from thinwire._kernels.gpu.numbers import divided, flipped, saturated
from thinwire._kernels.gpu.tiles import pack, random_tile, unpack


@triton.jit
def encode(
    x: tensor,
    at: tensor,
    used: tensor,
    counter: tensor,
    norm: tensor,
    CODE: constexpr,
    ALIGN: constexpr,
) -> None:
    ratio = divided(tl.abs(x), norm).to(tl.float32)
    ratio = tl.minimum(tl.where(ratio > 0, ratio, 0), 1.0)
    if CODE.natural:
        steps = ratio * 2.0 ** (CODE.levels - 1)
        bits = steps.to(tl.int32, bitcast=True)
        below = tl.maximum((bits >> 23) - 126, 0)
        fraction = tl.where(steps < 1, steps, (bits & 0x7FFFFF).to(tl.float32) * 2.0**-23)
    else:
        steps = ratio * CODE.levels
        below = steps.to(tl.int32)
        fraction = steps - below.to(tl.float32)
    noise = (random_tile(counter) >> 8).to(tl.int32).to(tl.float32) * 2.0**-24
    step = below + (fraction > (noise if CODE.unbiased else 0.5)).to(tl.int32)
    codes = CODE.levels + tl.where(x < 0, -step, step)
    pack(codes.to(tl.uint32), at, used, True, CODE.bits, ALIGN)


@triton.jit
def decode(
    at: tensor, used: tensor, norm: tensor, levels: tensor, CODE: constexpr, ALIGN: constexpr
) -> tensor:
    step = unpack(at, used, CODE.bits, ALIGN).to(tl.int32) - levels
    if CODE.natural:
        power = (tl.abs(step) + (127 - levels) << 23).to(tl.float32, bitcast=True)
        level = tl.where(step == 0, 0, flipped(power, step < 0)).to(norm.dtype)
    else:
        level = divided(step.to(norm.dtype), levels.to(norm.dtype))
    return level * norm if CODE.dtype == norm.dtype else saturated(level * norm, CODE.dtype)
