"""Exact sums and maxima over ranks.

Little data rides in the opening frame, and every rank folds it. A large array is cut into shares:
each rank folds one and sends the result to all. Either way all ranks get the same bits.
"""

import functools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from thinwire._kernels.dtypes import COMPLEXES, FLOAT64, REALS, Array, DType
from thinwire.arrays.copying import flattened
from thinwire.arrays.integers import INT64, INT64_MAX, could_wrap, refuse_wrapped, whole_number
from thinwire.arrays.interop import as_numpy, check_dtype, is_tensor, like
from thinwire.collectives.agreement import DIGEST_BYTES, FailTogether, Terms, frame_bytes, framed
from thinwire.collectives.shares import DIRECT_BYTES, Lending, combine
from thinwire.collectives.transport import Transport

_NUMBERS = frozenset((int, float, bool, np.int64, np.float64))
_FOLDED_AT_ONCE = 1 << 15  # elements; the wide accumulator stays in the cache


# Plain numbers bypass NumPy, whose calls would take longer than a round in shared memory.
_NUMBER = struct.Struct("<?dq")  # is it a float; as a float; as an integer
_PAIR = struct.Struct("<dd")
_RATIO_TERMS = Terms({"call": "ratio", "dtype": FLOAT64, "shape": ()})


class _Plan(NamedTuple):
    terms: Terms
    ufunc: np.ufunc
    accumulator: DType
    result: DType
    can_wrap: bool = False


@functools.lru_cache(256)
def _plan(call: str, dtype: DType, shape: tuple[int, ...]) -> _Plan:
    check_dtype(dtype, REALS if call == "max" else REALS + COMPLEXES, "the dtype of x")
    # A ratio's two operands are stacked along the first axis.
    terms = Terms({"call": call, "dtype": dtype, "shape": shape[1:] if call == "ratio" else shape})
    if call == "max":
        return _Plan(terms, np.maximum, dtype, dtype)
    if dtype.kind in "biu":
        wide = dtype if dtype == np.uint64 else INT64
        return _Plan(terms, np.add, wide, wide, can_wrap=dtype.itemsize == 8)
    return _Plan(terms, np.add, np.promote_types(dtype, FLOAT64), dtype)


def _larger(a: float, b: float) -> float:
    return b if b > a or b != b else a  # NaN wins


_NUMBER_PLANS: dict[str, tuple[Terms, Callable[[Any, Any], Any]]] = {
    call: (Terms({"call": call, "dtype": "a plain number", "shape": ()}), fold)
    for call, fold in (("sum", operator.add), ("max", _larger))
}


def aggregate(transport: Transport, call: str, x: Any) -> Any:
    """The element-wise "sum" or "max" of `x` over ranks, as the kind of thing that `x` is."""
    if type(x) in _NUMBERS:
        number = _aggregate_number(transport, call, x)
        return np.asarray(number)[()] if isinstance(x, np.generic) else number
    with FailTogether(transport):
        array = as_numpy(x)
        plan = _plan(call, array.dtype, array.shape)
    result = _aggregate_array(transport, plan, array)
    return result[()] if isinstance(x, np.generic) else like(result, x)


def ratio(transport: Transport, dividend: Any, divisor: Any) -> Any:
    """The sum of the dividends over the sum of the divisors, or NaN unless that is positive."""
    with FailTogether(transport):
        if type(dividend) in _NUMBERS and type(divisor) in _NUMBERS:
            pair: Any = float(dividend), float(divisor)
        else:
            operands = as_numpy(dividend), as_numpy(divisor)
            for operand, name in zip(operands, ("dividend", "divisor"), strict=True):
                check_dtype(operand.dtype, REALS, f"the dtype of {name}")
            pair = np.array(np.broadcast_arrays(*operands), FLOAT64)
    if type(pair) is tuple:
        return _ratio_of_numbers(transport, *pair)
    original = dividend if is_tensor(dividend) else divisor
    if pair.ndim == 1:
        quotient = _ratio_of_numbers(transport, *pair)
        return like(np.array(quotient), original) if is_tensor(original) else quotient
    sums = _aggregate_array(transport, _plan("ratio", FLOAT64, pair.shape), pair)
    with np.errstate(all="ignore"):
        return like(np.where(sums[1] > 0, sums[0] / sums[1], np.nan), original)


def _ratio_of_numbers(transport: Transport, dividend: float, divisor: float) -> float:
    frames = _RATIO_TERMS.agree(transport, _PAIR.pack(dividend, divisor))
    above = below = 0.0
    for dividend, divisor in framed(_PAIR, frame_bytes(transport)).iter_unpack(frames):
        above, below = above + dividend, below + divisor
    return above / below if below > 0 else math.nan


def _aggregate_number(transport: Transport, call: str, x: Any) -> float:
    """Integers and floats mix here, as a rank with no data tends to have a plain 0."""
    if isinstance(x, float):
        data = _NUMBER.pack(True, x, 0)
    else:
        with FailTogether(transport):
            data = _NUMBER.pack(False, x, whole_number(x, "x", -INT64_MAX - 1, INT64_MAX))
    terms, fold = _NUMBER_PLANS[call]
    frames = framed(_NUMBER, frame_bytes(transport)).iter_unpack(terms.agree(transport, data))
    is_float, floats, integers = zip(*frames, strict=True)
    return functools.reduce(fold, floats if True in is_float else integers)


@np.errstate(all="ignore")  # a warning that is set to raise would strand the peers
def _aggregate_array(transport: Transport, plan: _Plan, array: Array) -> Array:
    if DIGEST_BYTES + array.nbytes <= (length := frame_bytes(transport)):
        joined = plan.terms.agree(transport, array.tobytes())
        offset, step = DIGEST_BYTES, length
    elif array.nbytes * transport.size <= DIRECT_BYTES:
        plan.terms.agree(transport)
        joined = transport.gather(array.tobytes())
        offset, step = 0, array.nbytes
    else:
        result = _aggregate_in_shares(transport, plan, flat := flattened(array))
        if plan.can_wrap and any(transport.gather(bytes([could_wrap(flat, transport.size)]))):
            rough = _plan("sum", FLOAT64, flat.shape)
            float_sums = _aggregate_in_shares(transport, rough, flat.astype(FLOAT64))
            refuse_wrapped(result, float_sums, result.dtype)
        return result.reshape(array.shape)
    shape, strides = (transport.size, array.size), (step, array.itemsize)
    parts = np.ndarray(shape, array.dtype, joined, offset, strides)
    folded = plan.ufunc.reduce(parts, 0, plan.accumulator)
    if plan.can_wrap:
        refuse_wrapped(folded, np.add.reduce(parts, 0, FLOAT64), folded.dtype)
    return folded.astype(plan.result, copy=False).reshape(array.shape)


def _aggregate_in_shares(transport: Transport, plan: _Plan, flat: Array) -> Array:
    def fold(parts: Sequence[Array], out: Array) -> None:
        if len(parts) == 2:  # one addition rounds once, however wide it is
            plan.ufunc(*parts, out=out, dtype=plan.result)
            return
        for start in range(0, len(out), _FOLDED_AT_ONCE):
            block = slice(start, start + _FOLDED_AT_ONCE)
            total = parts[0][block].astype(plan.accumulator)
            for part in parts[1:]:
                plan.ufunc(total, part[block], out=total)
            out[block] = total

    with Lending(transport, flat, result := np.empty(len(flat), plan.result)):
        plan.terms.agree(transport)
        combine(transport, flat, result, fold)
    return result
