"""Checking integer arguments and sums."""

import operator
from typing import Any

import numpy as np

from thinwire._kernels.dtypes import Array, Buffer, DType

INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)
INT64_MAX = 2**63 - 1


def whole_number(value: Any, name: str, least: int, most: int) -> int:
    """`value` as a Python integer, or an error that names it."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if not least <= number <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {number}")
    return number


def whole_numbers(values: Any, name: str) -> tuple[int, ...]:
    """One integer or several as a tuple of Python integers, or an error that names them."""
    try:
        several = type(values) is tuple or (np.iterable(values) and not isinstance(values, str))
        items = tuple(values) if several else (values,)
        if bool not in map(type, items):
            return tuple(map(operator.index, items))
    except TypeError:
        pass
    raise TypeError(f"{name} must be an integer or several integers, not {values!r}")


def could_wrap(integers: Array, terms: int) -> bool:
    """Whether a sum of `terms` of these might not fit in their dtype."""
    limits = np.iinfo(integers.dtype)
    least, most = int(integers.min(initial=0)), int(integers.max(initial=0))
    return least * terms < limits.min or most * terms > limits.max


def refuse_wrapped(sums: Buffer, float_sums: Buffer, dtype: DType) -> None:
    """Wrapping moves a sum by the whole range of its dtype, and rounding by far less."""
    wrapped = abs(float_sums - sums) > 2.0 ** (8 * dtype.itemsize - 1)
    if wrapped.any():
        raise OverflowError(
            f"a sum of about {float(float_sums[wrapped][0]):.3g} does not fit in {dtype}; "
            "convert the values to a dtype with more range"
        )
