"""Portable SIMD values. Each operation on a `Vector` emits one LLVM instruction or a few.

Arithmetic is IEEE, one rounding per operation, never fused or reordered, so results have the same
bits on every processor. `trace.py` turns functions over these values into Numba intrinsics.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.typing import DTypeLike

from thinwire._kernels.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    HALVES,
    DType,
    unsigned,
)

type Operand = Vector | float | tuple[float, ...]


def llvm_type(dtype: DType, lanes: int = 1) -> Any:
    """Half-precision floats are held as integers: they can be converted, but not computed on."""
    floats = {FLOAT32: ir.FloatType(), FLOAT64: ir.DoubleType()}
    element = floats.get(dtype) or ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def call_llvm(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    """Call one of LLVM's intrinsic functions."""
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _operator(integer: str, floating: str = "", unsigned: str = "", swap: bool = False) -> Any:
    def apply(self: "Vector", other: Operand) -> "Vector":
        left, right = self.align(other)
        name = {"f": floating, "u": unsigned or integer}.get(left.dtype.kind, integer)
        operands = (right.value, left.value) if swap else (left.value, right.value)
        return left.holding(getattr(self.builder, name)(*operands))

    return apply


def _comparison(symbol: str) -> Any:
    def apply(self: "Vector", other: Operand) -> "Vector":
        left, right = self.align(other)
        floating = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        name = {"f": floating, "i": "icmp_signed"}.get(left.dtype.kind, "icmp_unsigned")
        return left.holding(getattr(self.builder, name)(symbol, left.value, right.value), BOOL)

    return apply


@dataclass(frozen=True, eq=False)
class Vector:
    """Lanes of one dtype; a scalar has one lane.

    A scalar operand is repeated to fit, and takes the vector's dtype. So does a Python number, and
    a tuple gives a constant per lane.
    """

    builder: Any
    value: Any
    dtype: DType

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__ = _operator("sub", "fsub")
    __rsub__ = _operator("sub", "fsub", swap=True)
    __truediv__ = _operator("", "fdiv")
    __rtruediv__ = _operator("", "fdiv", swap=True)
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr", unsigned="lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")

    def __neg__(self) -> "Vector":
        return self.holding(self.builder.fneg(self.value)) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> "Vector":
        return self.holding(self.builder.not_(self.value))

    def __abs__(self) -> "Vector":
        if self.dtype.kind == "f":
            return self.apply("fabs")
        return (self < 0).select(-self, self) if self.dtype.kind == "i" else self

    def __bool__(self) -> bool:
        raise TypeError("a traced value is not known while tracing; use select()")

    @property
    def lanes(self) -> int:
        return getattr(self.value.type, "count", 1)

    @property
    def llvm_name(self) -> str:
        """How LLVM spells this type in the names of its intrinsics."""
        element = llvm_type(self.dtype).intrinsic_name
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def holding(self, value: Any, dtype: DTypeLike | None = None) -> "Vector":
        return Vector(self.builder, value, self.dtype if dtype is None else np.dtype(dtype))

    def full(self, fill: Operand, dtype: DTypeLike | None = None) -> "Vector":
        """`fill` with this vector's lanes, and by default its dtype."""
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        if isinstance(fill, Vector):
            return fill.astype(dtype).repeat(self.lanes)
        number = float if dtype.kind == "f" else int
        if isinstance(fill, tuple):
            constant = ir.Constant(llvm_type(dtype, len(fill)), [number(each) for each in fill])
            return self.holding(constant, dtype)
        scalar = self.holding(ir.Constant(llvm_type(dtype), number(fill)), dtype)
        return scalar.repeat(self.lanes)

    def align(self, other: Operand) -> tuple["Vector", "Vector"]:
        """This vector and `other`, with the same lanes and dtype."""
        if not isinstance(other, Vector):
            other = self.full(other)
        if self.lanes < other.lanes:
            return other.full(self), other
        if other.lanes > 1 and other.dtype != self.dtype:
            raise TypeError(f"convert first: {self.dtype} meets {other.dtype}")
        return self, self.full(other)

    def repeat(self, lanes: int) -> "Vector":
        """A scalar in each of `lanes` lanes."""
        if lanes == self.lanes:
            return self
        vector_type = llvm_type(self.dtype, lanes)
        if isinstance(self.value, ir.Constant):
            return self.holding(ir.Constant(vector_type, [self.value] * lanes))
        first = self.builder.insert_element(vector_type(None), self.value, cgutils.int32_t(0))
        return self.holding(first).shuffle([0] * lanes)

    def shuffle(self, indices: Iterable[int], other: "Vector | None" = None) -> "Vector":
        """Pick lanes from this vector followed by `other`."""
        picks = list(indices)
        if len(picks) == 1 and other is None:
            return self.holding(self.builder.extract_element(self.value, cgutils.int32_t(*picks)))
        mask = ir.Constant(ir.VectorType(cgutils.int32_t, len(picks)), picks)
        second = self if other is None else other
        return self.holding(self.builder.shuffle_vector(self.value, second.value, mask))

    def select(self, if_true: Operand, if_false: Operand) -> "Vector":
        """Choose by this boolean, lane by lane. At least one choice must be a `Vector`."""
        if isinstance(if_true, Vector):
            yes, no = if_true.align(if_false)
        else:
            assert isinstance(if_false, Vector)
            no, yes = if_false.align(if_true)
        yes, no = (choice.repeat(max(self.lanes, choice.lanes)) for choice in (yes, no))
        return yes.holding(self.builder.select(self.value, yes.value, no.value))

    def minimum(self, other: Operand) -> "Vector":
        """The lesser; `other` if either is NaN."""
        return (self < other).select(self, other)

    def maximum(self, other: Operand) -> "Vector":
        """The greater; `other` if either is NaN."""
        return (self > other).select(self, other)

    def apply(self, intrinsic: str, *others: Operand) -> "Vector":
        """A lane-wise LLVM intrinsic, such as "sqrt", "floor" or "ctpop"."""
        values = [self.value, *(self.full(other).value for other in others)]
        name = f"llvm.{intrinsic}.{self.llvm_name}"
        return self.holding(call_llvm(self.builder, name, self.value.type, *values))

    def fold(self, combine: Callable[["Vector", "Vector"], "Vector"], lanes: int = 1) -> "Vector":
        """Combine the lower half of the lanes with the upper half until `lanes` are left."""
        if (half := self.lanes // 2) < lanes:
            return self
        lower, upper = self.shuffle(range(half)), self.shuffle(range(half, 2 * half))
        return combine(lower, upper).fold(combine, lanes)

    def any(self) -> "Vector":
        """Whether any of these booleans is true."""
        bits = self.builder.bitcast(self.value, ir.IntType(self.lanes))
        return self.holding(self.builder.icmp_unsigned("!=", bits, bits.type(0)))

    def all(self) -> "Vector":
        return ~(~self).any()

    def view(self, dtype: DTypeLike) -> "Vector":
        """The same bits as another dtype. Booleans are one bit each, the first lane lowest."""
        dtype = np.dtype(dtype)
        lanes = self.lanes * llvm_bits(self.dtype) // llvm_bits(dtype)
        return self.holding(self.builder.bitcast(self.value, llvm_type(dtype, lanes)), dtype)

    def astype(self, dtype: DTypeLike) -> "Vector":
        """Convert as C does. A float must be in range to become an integer."""
        source, target = self.dtype, np.dtype(dtype)
        if source == target:
            return self
        if source in HALVES:
            return self._from_half().astype(target)
        if target in HALVES:
            return self._to_float32_rounding_to_odd()._to_half(target)
        wider = llvm_bits(target) > llvm_bits(source)
        if source in FLOATS and target in FLOATS:
            name = "fpext" if wider else "fptrunc"
        elif source in FLOATS:
            name = "fptosi" if target.kind == "i" else "fptoui"
        elif target in FLOATS:
            name = "sitofp" if source.kind == "i" else "uitofp"
        else:
            name = ("sext" if source.kind == "i" else "zext") if wider else "trunc"
        convert = getattr(self.builder, name)
        return self.holding(convert(self.value, llvm_type(target, self.lanes)), target)

    def _half_type(self) -> Any:
        return ir.HalfType() if self.lanes == 1 else ir.VectorType(ir.HalfType(), self.lanes)

    def _from_half(self) -> "Vector":
        if self.dtype == BFLOAT16:
            return (self.view(np.uint16).astype(np.uint32) << 16).view(FLOAT32)
        half = self.builder.bitcast(self.value, self._half_type())
        return self.holding(self.builder.fpext(half, llvm_type(FLOAT32, self.lanes)), FLOAT32)

    def _to_half(self, target: DType) -> "Vector":
        if target == FLOAT16:
            half = self.builder.fptrunc(self.value, self._half_type())
            return self.holding(self.builder.bitcast(half, llvm_type(target, self.lanes)), target)
        bits = self.view(np.uint32)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return (self != self).select(0x7FC0, nearest_even).astype(np.uint16).view(target)

    def _to_float32_rounding_to_odd(self) -> "Vector":
        """Rounding to odd first makes a second, coarser rounding come out as a single one."""
        if self.dtype == FLOAT32:
            return self
        bits, dropped = self.astype(FLOAT64).view(unsigned(FLOAT64)), (1 << 29) - 1
        return ((bits | ((bits & dropped) + dropped)) & ~dropped).view(FLOAT64).astype(FLOAT32)


def first_lanes(count: Vector, lanes: int) -> Vector:
    """True in the first `count` of `lanes` lanes."""
    return count.minimum(lanes).maximum(0).astype(np.int32) > tuple(range(lanes))


def llvm_bits(dtype: DType) -> int:
    return 1 if dtype == BOOL else 8 * dtype.itemsize


def fold(vectors: Iterable[Vector], combine: Callable[[Vector, Vector], Vector]) -> Vector:
    """Combine the first half of a power-of-two count of vectors with the second, down to one."""
    rest = list(vectors)
    while half := len(rest) // 2:
        rest = list(map(combine, rest[:half], rest[half:]))
    return rest[0]
