"""NumPy views of what users pass in, and results of the kind that they passed."""

import sys
from collections.abc import Collection
from typing import Any

import numpy as np

from thinwire._kernels.dtypes import BFLOAT16, Array, DType


def is_tensor(x: object) -> bool:
    """Whether `x` is a torch tensor; none can exist before torch is imported."""
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_numpy(x: Any) -> Array:
    """`x` in native byte order, sharing its memory if that is on the CPU."""
    if type(x) is not np.ndarray:
        if is_tensor(x):
            torch = sys.modules["torch"]
            if x.layout is not torch.strided:
                raise TypeError(f"expected a dense tensor, not one with layout {x.layout}")
            if x.dtype is torch.bfloat16:
                return x.detach().view(torch.int16).numpy(force=True).view(BFLOAT16)
            return x.numpy(force=True)
        if isinstance(x, np.ma.MaskedArray):
            raise TypeError("masked arrays are not supported; pass x.filled(value)")
        x = np.asarray(x)
    return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))


def as_tensor(array: Array) -> Any:
    """A CPU tensor that shares the array's memory."""
    torch = sys.modules["torch"]
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def like(result: Array, original: Any) -> Any:
    """`result` as the kind of array that `original` is, on its device."""
    if type(original) is np.ndarray or not is_tensor(original):
        return result
    return as_tensor(result) if original.is_cpu else as_tensor(result).to(original.device)


def as_dtype(dtype: Any) -> DType:
    """A NumPy dtype from a NumPy or torch dtype, or from a name."""
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    return np.dtype(dtype)


def check_dtype(dtype: DType, allowed: Collection[DType], what: str) -> None:
    """Refuse a dtype, naming it and the ones that `what` takes."""
    if dtype not in allowed:
        raise TypeError(f"{what} must be one of {', '.join(map(str, allowed))}, not {dtype}")


def output_view(out: Any, shape: tuple[int, ...], dtype: DType) -> Array:
    """A checked array to compute into; hand it to `finish_output` afterwards."""
    if not (isinstance(out, np.ndarray) or is_tensor(out)):
        raise TypeError(f"out must be a NumPy array or a torch tensor, not {type(out).__name__}")
    if tuple(out.shape) != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but the result has shape {shape}")
    if as_dtype(out.dtype) != dtype:
        raise TypeError(f"out has dtype {out.dtype}, but the result has dtype {dtype}")
    view = as_numpy(out) if isinstance(out, np.ndarray) or out.is_cpu else np.empty(shape, dtype)
    if not view.flags.writeable:
        raise ValueError("out is read-only")
    if view.size and any(n > 1 and not step for n, step in zip(shape, view.strides, strict=True)):
        raise ValueError("out is broadcast: several of its elements share memory")
    return view


def finish_output(view: Array, out: Any) -> Any:
    """Return `out`, now holding what was written to its `output_view`."""
    if is_tensor(out):
        if not out.is_cpu:
            out.detach().copy_(as_tensor(view))
        elif not out.is_inference():
            # Autograd cannot see a write through NumPy.
            sys.modules["torch"].autograd.graph.increment_version(out)
    return out
