"""Exact division by multiplying with a reciprocal (Granlund and Montgomery, 1994)."""

import numpy as np
from llvmlite import ir

from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.dtypes import unsigned


def reciprocal(divisor: int, bits: int = 64) -> tuple[int, int]:
    """The multiplier and shift that divide every number below `2 ** (bits - 1)` by `divisor`."""
    shift = (divisor - 1).bit_length()
    return -(-(1 << (bits - 1 + shift)) // divisor), shift


def multiply_high(left: Vector, right: Vector) -> Vector:
    """The upper half of the product of unsigned 32-bit or 64-bit lanes."""
    left, right = left.align(right)
    if left.dtype == np.uint32:
        return (left.astype(np.uint64) * right.astype(np.uint64) >> 32).astype(np.uint32)
    if left.lanes == 1:
        builder, wide = left.builder, ir.IntType(128)
        product = builder.mul(builder.zext(left.value, wide), builder.zext(right.value, wide))
        return left.holding(builder.trunc(builder.lshr(product, wide(64)), left.value.type))
    # Vector units widen only 32-bit products.
    half = 0xFFFFFFFF
    first = (left >> 32) * (right & half) + ((left & half) * (right & half) >> 32)
    second = (left & half) * (right >> 32) + (first & half)
    return (left >> 32) * (right >> 32) + (first >> 32) + (second >> 32)


def quotient(number: Vector, multiplier: Vector, shift: Vector) -> Vector:
    """`number // divisor` for unsigned lanes whose top bit is clear."""
    return multiply_high(number << 1, multiplier) >> shift


def remainder(number: Vector, divisor: Vector, multiplier: Vector, shift: Vector) -> Vector:
    """`number % divisor` as Python gives it, for signed or unsigned lanes."""
    bits = number.view(unsigned(number.dtype))
    if number.dtype.kind == "u":
        rest = bits - (quotient(bits >> 1, multiplier, shift) << 1) * divisor
        return (rest < divisor).select(rest, rest - divisor)
    # Below zero, n // d is ~(~n // d).
    sign = (number >> (8 * number.dtype.itemsize - 1)).view(bits.dtype)
    return bits - (quotient(bits ^ sign, multiplier, shift) ^ sign) * divisor
