"""How reduction kernels read vectors from strided memory, and write their results."""

import functools
import math
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba.core import cgutils

from thinwire._kernels.cpu.arrays.reduce_rules import Rule
from thinwire._kernels.cpu.shortcuts import replaced_if
from thinwire._kernels.cpu.simd import Vector, first_lanes, llvm_type
from thinwire._kernels.cpu.trace import CACHE_LINE, Memory, has_masked_loads
from thinwire._kernels.dtypes import FLOATS, INTEGERS, DType, unsigned, working

# `doubts` is a vector on the kernel's stack, into which it ORs the magnitudes that it watches.
DOUBT_LANES = 8
ALL_BITS = 2**64 - 1
_IGNORE_ZEROS = ("sum", "asum", "amax")  # and a partial load gives zeros


@dataclass(frozen=True)
class Reader:
    """Fills `lanes` accumulators from values that lie `step` elements apart.

    Each lane takes `group` neighbouring elements at once. A `step` of 0 stands for any stride in
    bytes, given at run time. `watch` asks for the magnitudes of integers to be noted in `doubts`.
    """

    rule: Rule
    lanes: int
    step: int
    group: int
    watch: bool

    @property
    def overhang(self) -> int:
        """1 if a whole vector reads on past its last lane, so that a row cannot end with one."""
        return int(self.step > self.group)

    def read(
        self, data: Memory, at: Vector, steps: Any, doubts: Memory, count: Vector | None = None
    ) -> Vector:
        """The accumulators for byte `at` onward; the identity in the lanes after `count`.

        `steps` are the bytes to the next lane, and to what is worth prefetching.
        """
        stride, ahead = steps
        for line in range(0, self.lanes * self.step * self.rule.source.itemsize, CACHE_LINE):
            data.prefetch(at + ahead + line)
        if self.step:
            members = self._deinterleave(data, at, count)
        else:
            members = [self._gather(data, at, stride, count)]
        if self.watch:
            for values in members:
                _note(doubts, abs(values).view(unsigned(values.dtype)))
        total = functools.reduce(self.rule.combine, map(self.rule.lift, members))
        if count is None or (self.step and self.rule.op in _IGNORE_ZEROS):
            return total
        return first_lanes(count, self.lanes).select(total, self.rule.identity(total))

    def _deinterleave(self, data: Memory, at: Vector, count: Vector | None) -> list[Vector]:
        length, dtype = self.lanes * self.step, self.rule.source
        present = None if count is None else (count - 1) * self.step + self.group
        if present is None or has_masked_loads(dtype):
            block = data.load(at, length, dtype, present)
        else:
            block = _first_of(data, at, length, dtype, present)
        return [block.shuffle(range(member, length, self.step)) for member in range(self.group)]

    def _gather(self, data: Memory, at: Vector, stride: Vector, count: Vector | None) -> Vector:
        # Scalar loads beat the gather instructions, which have no 8-bit or 16-bit forms either.
        vector = llvm_type(self.rule.source, self.lanes)(None)
        for lane in range(self.lanes):
            index = lane if count is None else (count - 1).minimum(lane)
            value = data.load(at + stride * index, 1, self.rule.source).value
            vector = at.builder.insert_element(vector, value, cgutils.int32_t(lane))
        return at.holding(vector, self.rule.source)

    def write(
        self,
        total: Vector,
        dtype: DType,
        out: Memory,
        at: Vector,
        doubts: Memory,
        count: Vector | None,
    ) -> None:
        """Store what `total` stands for. A result that is out of range sets all bits in `doubts`.

        That is an integer that `dtype` changes, or a product that is zero or not finite.
        """
        values = self.rule.finish(total)
        out.store(at, stored := values.astype(dtype), count)
        if dtype in INTEGERS and not np.can_cast(values.dtype, dtype):
            outside = (stored.astype(values.dtype) != values) | ((stored < 0) ^ (values < 0))
        elif dtype in FLOATS and self.rule.op == "prod":
            magnitudes = abs(stored.astype(working(dtype)))
            outside = ~((magnitudes > 0) & (magnitudes < math.inf))
        else:
            return
        if count is not None:
            outside &= first_lanes(count, values.lanes)
        with cgutils.if_unlikely(at.builder, outside.any().value):
            doubts.store(0, at.full(ALL_BITS, np.uint64))


def _first_of(data: Memory, at: Vector, lanes: int, dtype: DType, count: Vector) -> Vector:
    """A partial load of short elements, which is quicker as a whole one where the input goes on."""
    zeros = at.holding(llvm_type(dtype, lanes)(None), dtype)
    goes_on = at + lanes * dtype.itemsize <= at.holding(data.array.nitems)
    chosen = replaced_if(
        goes_on,
        [zeros],
        lambda: [first_lanes(count, lanes).select(data.load(at, lanes, dtype), zeros)],
    )
    return replaced_if(~goes_on, chosen, lambda: [data.load(at, lanes, dtype, count)])[0]


def _note(doubts: Memory, bits: Vector) -> None:
    bits = bits.fold(operator.or_, DOUBT_LANES).astype(np.uint64)
    doubts.store(0, doubts.load(0, DOUBT_LANES) | bits)
