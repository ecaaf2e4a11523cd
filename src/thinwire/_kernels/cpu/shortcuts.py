"""Ways for traced code to do less work for the same bits."""

from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir

from thinwire._kernels.cpu.jit import has_avx512, processor
from thinwire._kernels.cpu.simd import Vector, call_llvm
from thinwire._kernels.dtypes import FLOAT32

TABLE_BITS = 4 if has_avx512() else 3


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


def looped(
    start: Vector,
    stop: Vector,
    step: int,
    state: Sequence[Vector],
    advance: Callable[[Vector, Sequence[Vector]], Sequence[Vector]],
) -> Sequence[Vector]:
    """`state = advance(i, state)` for each i in the range, in a loop that stays as it is.

    LLVM would unroll a kernel's own loop, which for a few turns takes longer to set up than to run.
    """
    builder, entry = start.builder, start.builder.block
    head, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(head)
    builder.position_at_end(head)
    index, *current = phis = [
        each.holding(builder.phi(each.value.type)) for each in (start, *state)
    ]
    builder.cbranch((index < stop).value, body, end)
    builder.position_at_end(body)
    following = [*advance(index, current)]
    for phi, first, later in zip(
        phis, (start, *state), (_opaque(index + step), *following), strict=True
    ):
        phi.value.add_incoming(first.value, entry)
        phi.value.add_incoming(later.value, builder.block)
    builder.branch(head)
    builder.position_at_end(end)
    return current


def _opaque(number: Vector) -> Vector:
    """The same integer, of which the optimiser knows nothing."""
    kind = ir.FunctionType(number.value.type, [number.value.type])
    return number.holding(number.builder.asm(kind, "", "=r,0", [number.value], side_effect=False))


def tabulated(function: Callable[[Vector], Vector], codes: Vector, bits: int) -> Vector:
    """`function(codes)`, from 16 uint32 to floats, where it reads only each code's lowest `bits`.

    With few enough bits, registers hold all the results, and an instruction looks up many at once.
    """
    if bits > TABLE_BITS or "+avx2" not in processor()[-1]:
        return function(codes)
    table = function(codes.full(tuple(range(2**TABLE_BITS)), np.uint32))

    def look_up(name: str, *operands: Vector) -> Vector:
        values = [each.value for each in operands]
        return table.holding(call_llvm(codes.builder, f"llvm.x86.{name}", values[0].type, *values))

    if table.dtype == FLOAT32 and has_avx512():
        return look_up("avx512.permvar.sf.512", table, codes)
    if table.dtype == FLOAT32:
        low, high = (look_up("avx2.permps", table, half) for half in _halves(codes))
    elif has_avx512():
        (first, last), wide = _halves(table), _halves(codes.astype(np.uint64))
        low, high = (look_up("avx512.vpermi2var.pd.512", first, half, last) for half in wide)
    else:
        return function(codes)
    return low.shuffle(range(codes.lanes), high)


def _halves(vector: Vector) -> list[Vector]:
    return [vector.shuffle(range(first, first + 8)) for first in (0, 8)]
