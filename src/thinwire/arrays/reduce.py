"""`tw.reduce`: checking a call, and the cases that kernels alone do not settle."""

import functools
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import finfo
from numpy.lib.array_utils import normalize_axis_tuple

from thinwire._kernels.cpu.arrays.reduce_rules import COMBINED_BY
from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import FLOAT64, FLOATS, INTEGERS, Array, Buffer, DType, to_tensor
from thinwire.arrays import interop
from thinwire.arrays.integers import INT64, whole_numbers
from thinwire.arrays.long_products import row_products
from thinwire.arrays.reduce_layout import Reduction, reduction, result_shape
from thinwire.arrays.uncompiled import uncompiled

Axes = int | Iterable[int] | None


class _Request(NamedTuple):
    """Checked arguments, in one spelling."""

    op: str
    axes: tuple[int, ...]
    keepdims: bool
    dtype: DType
    shape: tuple[int, ...]


@uncompiled
def reduce(
    x: Any, op: str, axis: Axes = None, keepdims: bool = False, dtype: Any = None, out: Any = None
) -> Any:
    """Reduce a NumPy array or a tensor of any strides, and return the same kind.

    Args:
        x: Integers or floats, bfloat16 included.
        op: "sum", "prod", "max" or "min"; or "asum", "amax" or "amin", which take magnitudes.
        axis: An axis or several; None for all.
        keepdims: Keep each reduced axis, with length 1.
        dtype: Of the result. The default is the dtype of `out`, or else of `x`.
        out: Receives the result. It may be strided, and may overlap `x`.

    Floats accumulate wider or in a tree, in an order that does not depend on the thread
    count, and NaN propagates. Integer results are exact, or raise OverflowError. Reducing no
    elements gives the operation's identity. Gradients flow through the result.

    >>> reduce(np.array([[1, -2], [-3, 4]]), "asum", axis=0)
    array([4, 6])
    """
    if axis is not None and type(axis) is not int:
        axis = whole_numbers(axis, "axis")
    if dtype is None and out is not None:
        dtype = getattr(out, "dtype", None)
    is_tensor = type(x) is not np.ndarray and interop.is_tensor(x)
    memory: Any
    if is_tensor and (memory := interop.host_address(x)) and not x.requires_grad:
        array, strides = x, x.stride()
    elif is_tensor and _needs_torch(x):
        return _reduce_with_torch(interop.plain(x), op, axis, keepdims, dtype, out)
    else:
        array = x if type(x) is np.ndarray and x.dtype.isnative else interop.as_numpy(x)
        memory, strides = array, array.strides
    try:
        request, plan = _prepare(op, axis, keepdims, dtype, array.dtype, array.shape, strides)
    except TypeError:
        # The cache complains of an unhashable argument before any check can name it.
        _check(op, axis, keepdims, dtype, interop.dtype_of(array), array.shape)
        raise
    view = None if out is None else interop.output_view(out, request.shape, request.dtype)
    if plan is None:
        result = np.full(request.shape, _identity(request.op, request.dtype), request.dtype)
    elif view is not None and request.op != "prod" and _can_write_directly(plan, array, view):
        plan.program.run(memory, view)
        return interop.finish_output(view, out)
    else:
        result, doubtful = plan.run(memory)
        if doubtful:
            settle = _mend_products if request.dtype in FLOATS else _check_overflow
            settle(interop.as_numpy(array), request, result)
    if view is not None:
        view[...] = result
        return interop.finish_output(view, out)
    if is_tensor:
        return to_tensor(result) if array is x else interop.like(result, x)
    return result if request.shape else result[()]


def _check(
    op: Any, axis: Any, keepdims: Any, dtype: Any, source: DType, shape: tuple[int, ...]
) -> _Request:
    name = op.strip().lower() if isinstance(op, str) else None
    if name not in COMBINED_BY:
        error = TypeError if name is None else ValueError
        raise error(f"op must be one of {', '.join(map(repr, COMBINED_BY))}, not {op!r}")
    interop.check_dtype(source, FLOATS + INTEGERS, "the dtype of x")
    result = source if dtype is None else interop.as_dtype(dtype).newbyteorder("=")
    if source in FLOATS:
        interop.check_dtype(result, FLOATS, f"the result dtype for {source} input")
    interop.check_dtype(result, FLOATS + INTEGERS, "the result dtype")
    axes = normalize_axis_tuple(
        range(len(shape)) if axis is None else axis, len(shape), allow_duplicate=True
    )
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis {axis} names an axis twice")
    if not isinstance(keepdims, int | np.bool_):
        raise TypeError(f"keepdims must be True or False, not {keepdims!r}")
    return _Request(name, axes, bool(keepdims), result, result_shape(shape, axes, bool(keepdims)))


@functools.lru_cache(maxsize=1024)
def _prepare(
    op: Any, axis: Any, keepdims: Any, dtype: Any, source: Any, shape: Any, strides: Any
) -> tuple[_Request, Reduction | None]:
    """All that a call needs besides the data of an array or tensor. An empty one has no plan."""
    if not isinstance(source, np.dtype):
        source, shape = interop.as_dtype(source), tuple(shape)
        strides = tuple(each * source.itemsize for each in strides)
    request = _check(op, axis, keepdims, dtype, source, shape)
    if 0 in shape:
        return request, None
    layout = (shape, strides, request.axes, request.keepdims)
    return request, reduction(request.op, source, request.dtype, *layout)


def _can_write_directly(plan: Reduction, x: Buffer, out: Array) -> bool:
    # An integer result may yet be refused, and a failed call must change nothing.
    in_order = plan.arrangement is None and out.flags.c_contiguous and out.flags.aligned
    return in_order and out.dtype in FLOATS and not np.may_share_memory(interop.as_numpy(x), out)


def _reduced_again(x: Array, request: _Request, op: str, dtype: DType) -> Array:
    _, plan = _prepare(op, request.axes, request.keepdims, dtype, x.dtype, x.shape, x.strides)
    assert plan is not None
    return plan.run(x)[0]


def _mend_products(x: Array, request: _Request, result: Array) -> None:
    """One lane may have overflowed or vanished, where the others would have made up for it."""
    again = functools.partial(_reduced_again, x, request, dtype=FLOAT64)
    suspects, zeros = np.asarray(~np.isfinite(result)), result == 0
    if suspects.any():
        suspects &= again("amax") > 1
    if zeros.any():
        # No product exceeds that of as many of its mean magnitude.
        terms, least = x.size // result.size, float(finfo(result.dtype).smallest_subnormal)
        zeros &= again("asum") / terms > least ** (1 / terms) * 0.25 ** (1 / terms)
    if zeros.any():
        suspects |= zeros & (again("amin") > 0)
    if count := np.count_nonzero(suspects):
        kept = [axis for axis in range(x.ndim) if axis not in request.axes]
        rows = x.transpose(*kept, *request.axes)[suspects.reshape([x.shape[i] for i in kept])]
        result[suspects] = row_products(rows.reshape(count, -1), result.dtype)


def _identity(op: str, dtype: DType) -> float:
    is_float = dtype in FLOATS
    low, high = (-np.inf, np.inf) if is_float else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return {"prod": 1, "max": low, "min": high, "amin": high}.get(op, 0)


def _check_overflow(x: Array, request: _Request, result: Array) -> None:
    """Raise unless the integers in `result`, which are right modulo their range, are exact."""
    wide = result if result.itemsize == 8 else _reduced_again(x, request, request.op, INT64)
    _refuse_inexact(wide != result, wide, _reduced_again(x, request, request.op, FLOAT64), request)


def _refuse_inexact(narrowed: Buffer, wide: Buffer, estimate: Buffer, request: _Request) -> None:
    """A 64-bit result is exact or off by a multiple of 2**64, which even a rough estimate shows."""
    wrong = narrowed | (abs(estimate - wide) > 2.0**63)
    if wrong.any():
        raise OverflowError(
            f"the {request.op} is about {estimate[wrong][0]:.6g}, which does not fit in"
            f" {request.dtype}; pass a dtype that holds it"
        )


def _is_tracked(x: Any) -> bool:
    return x.requires_grad and sys.modules["torch"].is_grad_enabled()


def _needs_torch(x: Any) -> bool:
    if x.is_floating_point():
        return not x.is_cpu or _is_tracked(x)
    return interop.stays(x) and x.numel() > 0


def _reduce_with_torch(x: Any, op: str, axis: Any, keepdims: bool, dtype: Any, out: Any) -> Any:
    """PyTorch's own operations keep values on their device, and record the gradient."""
    torch = sys.modules["torch"]
    request = _check(op, axis, keepdims, dtype, interop.as_dtype(x.dtype), tuple(x.shape))
    if out is not None and _is_tracked(x):
        raise ValueError("out cannot record the gradient of x; pass x.detach() or drop out")
    view = None if out is None else interop.output_buffer(out, request.shape, request.dtype)
    reducer = _reduce_floats if x.is_floating_point() else _reduce_integers
    result = reducer(x, request, getattr(torch, request.dtype.name)).reshape(request.shape)
    if x.is_cpu and _is_tracked(x):
        # Asking for a gradient should not change the value.
        result.data.copy_(reduce(x.detach(), op, axis, keepdims, dtype))
    if view is None:
        return result
    view[...] = device_of(view).put(result)
    return interop.finish_output(view, out)


def _reduce_floats(x: Any, request: _Request, result_dtype: Any) -> Any:
    torch, combine = sys.modules["torch"], COMBINED_BY[request.op]
    wider = torch.promote_types(x.dtype, result_dtype)
    if combine == "prod":
        wider = torch.promote_types(wider, torch.float32)
    return _combined(x if request.op == combine else x.abs(), request, wider).to(result_dtype)


def _reduce_integers(x: Any, request: _Request, result_dtype: Any) -> Any:
    """In int64, which is right modulo 2**64, and in float64, which shows whether that is exact."""
    torch, combine = sys.modules["torch"], COMBINED_BY[request.op]
    estimate = _reduce_floats(interop.as_buffer(x).double(), request, torch.float64)
    if request.dtype in FLOATS:
        return estimate.to(result_dtype)
    takes_magnitudes = request.op != combine and x.is_signed()
    terms = x.long().abs() if takes_magnitudes else x.long()
    if combine in ("max", "min") and (takes_magnitudes or not x.is_signed()):
        # With their top bits flipped, unsigned numbers compare as signed ones.
        wide = _combined(terms ^ -(2**63), request, torch.int64) ^ -(2**63)
    else:
        wide = _combined(terms, request, torch.int64)
    result = wide.to(result_dtype)
    _refuse_inexact(result.long() != wide, result.double(), estimate, request)
    return result


def _combined(terms: Any, request: _Request, accumulator: Any) -> Any:
    axes = (*request.axes, terms.ndim)  # to PyTorch, no axes would mean all of them
    combine, terms = COMBINED_BY[request.op], terms.unsqueeze(-1)
    if combine == "prod":
        terms = terms.movedim(axes, tuple(range(len(axes)))).flatten(0, len(axes) - 1)
        return terms.prod(0, dtype=accumulator)
    if combine == "sum":
        return terms.sum(axes, dtype=accumulator)
    if terms.numel():
        return terms.amax(axes) if combine == "max" else terms.amin(axes)
    return terms.sum(axes) + _identity(request.op, request.dtype)
