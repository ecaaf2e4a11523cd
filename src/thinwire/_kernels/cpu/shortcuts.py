"""Ways for traced code to do less work for the same bits."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from thinwire._kernels.cpu.jit import processor
from thinwire._kernels.cpu.simd import Vector, call_llvm

TABLE_BITS = 3
_ENTRIES = 2**TABLE_BITS


def replaced_if(
    condition: Vector, usual: Sequence[Vector], replacements: Callable[[], Sequence[Vector]]
) -> list[Vector]:
    """A branch on a scalar. Unlike `select`, it computes the replacements only if it needs them."""
    builder, skipping = condition.builder, condition.builder.block
    with builder.if_then(condition.value):
        others, replacing = replacements(), builder.block
    merged = []
    for old, new in zip(usual, others, strict=True):
        phi = builder.phi(old.value.type)
        phi.add_incoming(old.value, skipping)
        phi.add_incoming(new.value, replacing)
        merged.append(old.holding(phi))
    return merged


def tabulated(function: Callable[[Vector], Vector], codes: Vector, bits: int) -> Vector:
    """`function(codes)`, from 16 uint32 to float32, where it reads only each code's lowest `bits`.

    With few enough bits, AVX2 holds all the results in a register and looks up eight at once.
    """
    if bits > TABLE_BITS or "+avx2" not in processor()[-1]:
        return function(codes)
    table = function(codes.full(tuple(range(_ENTRIES)), np.uint32))
    look_up = functools.partial(call_llvm, codes.builder, "llvm.x86.avx2.permps", table.value.type)
    halves = [codes.shuffle(range(first, first + _ENTRIES)) for first in (0, _ENTRIES)]
    low, high = (table.holding(look_up(table.value, half.value)) for half in halves)
    return low.shuffle(range(codes.lanes), high)
