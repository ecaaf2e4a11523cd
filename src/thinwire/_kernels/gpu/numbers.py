"""Arithmetic, conversions and memory access with the CPU's exact results.

Triton's `-x` is `0 - x`, its float32 `/` and `sqrt` are approximate, and its comparisons narrow a
Python float to float32. These helpers stand in for them.
"""

import math
from typing import Any

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from thinwire._kernels.cpu import mixing

GOLDEN_GAMMA = tl.constexpr(mixing.GOLDEN_GAMMA)
INFINITY = tl.constexpr(math.inf)
# There `div_rn` takes tiny values for zero. A float64 quotient rounds to the exact float32 one.
_DIVISION_FLUSHES = tl.constexpr(triton.__version__.startswith("3.5."))


@triton.constexpr_function
def unsigned(dtype: Any) -> Any:
    return tl.core.get_int_dtype(dtype.primitive_bitwidth, signed=False)


@triton.constexpr_function
def unsigned_of(nbytes: int) -> Any:
    return tl.core.get_int_dtype(8 * nbytes, signed=False)


@triton.constexpr_function
def _least(a: int, b: int) -> int:
    """In Triton 3.5, `min` gives no constant."""
    return min(a, b)


@triton.constexpr_function
def working(dtype: Any) -> Any:
    return tl.float32 if dtype.primitive_bitwidth <= 16 or dtype.is_fp32() else tl.float64


@triton.constexpr_function
def largest(dtype: Any) -> float:
    """The largest finite value; for a 64-bit integer type, the largest that is also a float."""
    if dtype.is_floating():
        return math.ldexp(2 - 2.0**-dtype.fp_mantissa_width, dtype.exponent_bias)
    top = dtype.get_int_max_value()
    return float(top) if dtype.primitive_bitwidth < 64 else math.nextafter(top, 0)


@triton.constexpr_function
def nan_bits(dtype: Any) -> int:
    return (1 << dtype.primitive_bitwidth - 1) - (1 << dtype.fp_mantissa_width - 1)


@triton.jit
def bits_of(x: tensor) -> tensor:
    return x.to(unsigned(x.dtype), bitcast=True)


@triton.jit
def nan(DTYPE: constexpr) -> tensor:
    return tl.full([], nan_bits(DTYPE), unsigned(DTYPE)).to(DTYPE, bitcast=True)


@triton.jit
def flipped(x: tensor, bits: tensor) -> tensor:
    """`x`, negated where the lowest bit of `bits` is set."""
    BITS: constexpr = unsigned(x.dtype)
    sign = bits.to(BITS) << x.dtype.primitive_bitwidth - 1
    return (x.to(BITS, bitcast=True) ^ sign).to(x.dtype, bitcast=True)


@triton.jit
def negated(x: tensor, where: tensor) -> tensor:
    return tl.where(where, x * -1.0, x)


@triton.jit
def divided(x: tensor, y: tensor) -> tensor:
    if x.dtype == tl.float32 and not _DIVISION_FLUSHES:
        return tl.div_rn(x, y.to(tl.float32))
    else:
        return (x.to(tl.float64) / y.to(x.dtype).to(tl.float64)).to(x.dtype)


@triton.jit
def is_finite(x: tensor) -> tensor:
    return tl.abs(x) < INFINITY


@triton.jit
def any_true(flags: tensor) -> tensor:
    return tl.max(flags.to(tl.int32)) != 0


@triton.jit
def is_nonzero(x: tensor) -> tensor:
    return bits_of(x) << 1 != 0 if x.dtype.is_floating() else x != 0


@triton.jit
def widened(x: tensor) -> tensor:
    """`x` in the type that it is computed in."""
    if x.dtype == tl.bfloat16:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(working(x.dtype))


@triton.jit
def saturated(x: tensor, DTYPE: constexpr) -> tensor:
    """Limit `x` to the finite range of `DTYPE`. NaN stays."""
    top = tl.full([], largest(DTYPE), x.dtype)
    return tl.maximum(tl.minimum(x, top, tl.PropagateNan.ALL), -top, tl.PropagateNan.ALL)


@triton.jit
def kept_finite(before: tensor, after: tensor, DTYPE: constexpr) -> tensor:
    """`after`, in the range of `DTYPE` wherever what it was made from is finite."""
    return tl.where(is_finite(before), saturated(after, DTYPE), after)


@triton.jit
def rounded(x: tensor, DTYPE: constexpr) -> tensor:
    """The nearest values of `DTYPE` to float32 or float64 ones. Integers saturate."""
    if DTYPE.is_int():
        return _nearest_integer(x, DTYPE)
    elif DTYPE.primitive_bitwidth > 16:
        return x.to(DTYPE)
    else:
        return _nearest_half(x, DTYPE)


@triton.jit
def _nearest_integer(x: tensor, DTYPE: constexpr) -> tensor:
    whole = tl.full([], 2.0**x.dtype.fp_mantissa_width, x.dtype)  # no fractions from here up
    x = tl.where(tl.abs(x) < whole, flipped(tl.abs(x) + whole - whole, x < 0), x)
    low = tl.full([], DTYPE.get_int_min_value() * 1.0, x.dtype)
    return tl.minimum(tl.where(x > low, x, low), tl.full([], largest(DTYPE), x.dtype)).to(DTYPE)


@triton.jit
def _nearest_half(x: tensor, DTYPE: constexpr) -> tensor:
    if x.dtype == tl.float64:
        # Rounding to odd first makes the second rounding come out as a single one.
        wide = bits_of(x)
        odd = (wide | (wide & 0x1FFFFFFF) + 0x1FFFFFFF) >> 29 << 29
        x = odd.to(tl.float64, bitcast=True).to(tl.float32)
    if tl.float16 == DTYPE:
        return x.to(tl.float16)
    else:
        bits = bits_of(x)
        nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return tl.where(x == x, nearest_even, 0x7FC0).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def load(at: tensor, mask: tensor) -> tensor:
    """Values, with zeros where `mask` is false."""
    DTYPE: constexpr = at.dtype.element_ty
    return tl.load(at.to(tl.pointer_type(unsigned(DTYPE))), mask, 0).to(DTYPE, bitcast=True)


@triton.jit
def read(at: tensor, mask: tensor, DTYPE: constexpr, ALIGN: constexpr) -> tensor:
    """Values from the bytes of a payload, where addresses are only multiples of `ALIGN`."""
    SIZE: constexpr = DTYPE.primitive_bitwidth // 8
    STEP: constexpr = _least(SIZE, ALIGN)
    BITS: constexpr = unsigned(DTYPE)
    parts = at.to(tl.pointer_type(unsigned_of(STEP)))
    bits = tl.load(parts, mask, 0).to(BITS)
    for i in tl.static_range(1, SIZE // STEP):
        bits |= tl.load(parts + i, mask, 0).to(BITS) << 8 * STEP * i
    return bits.to(DTYPE, bitcast=True)


@triton.jit
def write(at: tensor, x: tensor, mask: tensor, ALIGN: constexpr) -> None:
    """Undo `read`."""
    SIZE: constexpr = x.dtype.primitive_bitwidth // 8
    STEP: constexpr = _least(SIZE, ALIGN)
    parts, bits = at.to(tl.pointer_type(unsigned_of(STEP))), bits_of(x)
    for i in tl.static_range(SIZE // STEP):
        tl.store(parts + i, (bits >> 8 * STEP * i).to(unsigned_of(STEP)), mask)


@triton.jit
def mix64(bits: tensor) -> tensor:
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@triton.jit
def random_counter(seed: tensor, number: tensor, position: tensor) -> tensor:
    """The SplitMix64 state that belongs to one position of the tensor with this number."""
    stream = mix64(mix64(seed.to(tl.uint64) + GOLDEN_GAMMA) + number.to(tl.uint64))
    return stream + position.to(tl.uint64) * GOLDEN_GAMMA
