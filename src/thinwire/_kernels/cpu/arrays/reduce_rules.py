"""The arithmetic of each reduction, for any kernel to use inside its own `@traced` functions.

rule = rule_for("asum", x_dtype)
total = rule.identity(vector)
total = rule.combine(total, rule.lift(vector))    # as often as needed
result = rule.finish(total.fold(rule.combine))
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.dtypes import FLOAT16, FLOAT32, FLOAT64, FLOATS, HALVES, DType, unsigned

# Each operation, and the one that combines its partial results. They differ in taking magnitudes.
COMBINED_BY = {
    "sum": "sum",
    "prod": "prod",
    "max": "max",
    "min": "min",
    "asum": "sum",
    "amax": "max",
    "amin": "min",
}
_SIGN, _EXPONENT = -(2**63), 0x7FF << 52  # of a float64


@dataclass(frozen=True)
class Rule(ABC):
    """How values of dtype `source` are reduced while they are held as dtype `accumulator`."""

    op: str
    source: DType
    accumulator: DType

    @property
    def takes_magnitudes(self) -> bool:
        return self.op != COMBINED_BY[self.op]

    @property
    def sums_converted_floats(self) -> bool:
        converts = self.source in (FLOAT16, FLOAT32) and self.accumulator != self.source
        return converts and COMBINED_BY[self.op] == "sum"

    @property
    def max_terms(self) -> int:
        """How many values an accumulator may see: short integers are summed in 32 bits."""
        narrow = self.accumulator.itemsize < self.finished.itemsize
        return 1 << (31 - 8 * self.source.itemsize if narrow else 62)

    @property
    @abstractmethod
    def finished(self) -> DType:
        """The dtype that `finish` gives."""

    @abstractmethod
    def identity(self, like: Vector) -> Vector:
        """An accumulator that has seen nothing, with the lanes of `like`."""

    @abstractmethod
    def lift(self, values: Vector) -> Vector:
        """An accumulator that has seen one value per lane."""

    @abstractmethod
    def combine(self, left: Vector, right: Vector) -> Vector:
        """An accumulator that has seen what both of these have."""

    def finish(self, total: Vector) -> Vector:
        """The number that an accumulator stands for."""
        return total.astype(self.finished)

    def _magnitudes(self, values: Vector) -> Vector:
        if not self.takes_magnitudes:
            return values
        # Read as unsigned, the most negative integer has a magnitude too.
        return abs(values) if values.dtype in FLOATS else abs(values).view(unsigned(values.dtype))


class _Total(Rule):
    """Sums and products. Integer ones are right modulo 2**64."""

    @property
    def finished(self) -> DType:
        return self.accumulator if self.accumulator in FLOATS else np.dtype(np.int64)

    def identity(self, like: Vector) -> Vector:
        return like.full(1 if self.op == "prod" else 0, self.accumulator)

    def lift(self, values: Vector) -> Vector:
        if self.source in HALVES:
            values = values.astype(FLOAT32)
        if self.takes_magnitudes and self.source == FLOAT32:
            # Converting straight from memory is faster, but LLVM would move an `abs` before that.
            halves = values.astype(FLOAT64).view(np.uint32)
            return (halves & (2**32 - 1, 2**31 - 1) * values.lanes).view(FLOAT64)
        return self._magnitudes(values).astype(self.accumulator)

    def combine(self, left: Vector, right: Vector) -> Vector:
        if self.op != "prod":
            return left + right
        return flushed(left * right) if self.accumulator in FLOATS else left * right


def flushed(product: Vector) -> Vector:
    """A subnormal product has lost digits. As a zero it stays in sight, and is made again."""
    bits = product.view(np.int64)
    return (bits & _EXPONENT == 0).select(bits & _SIGN, bits).view(FLOAT64)


class _IntegerExtreme(Rule):
    @property
    def finished(self) -> DType:
        return self.accumulator

    @property
    def seeks_largest(self) -> bool:
        return COMBINED_BY[self.op] == "max"

    def identity(self, like: Vector) -> Vector:
        limits = np.iinfo(self.accumulator)
        return like.full(limits.min if self.seeks_largest else limits.max, self.accumulator)

    def lift(self, values: Vector) -> Vector:
        return self._magnitudes(values)

    def combine(self, left: Vector, right: Vector) -> Vector:
        return left.maximum(right) if self.seeks_largest else left.minimum(right)


class _FloatExtreme(_IntegerExtreme):
    """Compares integers that sort as the floats do, so halves need no conversion.

    NaNs lie beyond both infinities. Shifting the keys until the losing infinity is the last integer
    wraps the NaNs behind it round to the winning end, and so every NaN wins.
    """

    @property
    def finished(self) -> DType:
        return self.source

    @property
    def _shift(self) -> int:
        nans_per_sign = (1 << ml_dtypes.finfo(self.source).nmant) - 1
        return -nans_per_sign if self.seeks_largest else nans_per_sign

    def lift(self, values: Vector) -> Vector:
        bits, all_but_sign = values.view(self.accumulator), np.iinfo(self.accumulator).max
        if self.op == "amax":
            return bits & all_but_sign
        return (bits & all_but_sign if self.op == "amin" else _in_order(bits)) + self._shift

    def finish(self, total: Vector) -> Vector:
        if self.op == "amax":
            return total.maximum(0).view(self.source)
        bits = total - self._shift
        return (bits if self.op == "amin" else _in_order(bits)).view(self.source)


def _in_order(bits: Vector) -> Vector:
    """Sign and magnitude to two's complement order, or back."""
    return bits ^ ((bits >> (8 * bits.dtype.itemsize - 1)) & np.iinfo(bits.dtype).max)


def rule_for(op: str, source: DType, result: DType = FLOAT64) -> Rule:
    """The rule that reduces `source` values, precisely enough for a `result` of that dtype."""
    if COMBINED_BY[op] == "sum" and source in HALVES and result in HALVES:
        return _Total(op, source, FLOAT32)
    if COMBINED_BY[op] in ("sum", "prod"):
        integer = np.int32 if source.itemsize <= 2 and op != "prod" else np.int64
        return _Total(op, source, FLOAT64 if result in FLOATS else np.dtype(integer))
    if source in FLOATS:
        return _FloatExtreme(op, source, np.dtype(f"i{source.itemsize}"))
    return _IntegerExtreme(op, source, source if op == COMBINED_BY[op] else unsigned(source))
