"""Views of what users pass in, and results of the kind that they passed."""

import functools
import sys
from collections.abc import Collection
from typing import Any

import numpy as np

from thinwire._kernels import devices
from thinwire._kernels.dtypes import Array, Buffer, DType, to_numpy, to_tensor

_INSTEAD = {
    "DTensor": ".to_local() for this rank's part, or .full_tensor() for the whole",
    "AsyncCollectiveTensor": "the result of .wait()",
}


def is_tensor(x: object) -> bool:
    """Whether `x` is a torch tensor; none can exist before torch is imported."""
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_numpy(x: Any) -> Array:
    """`x` in native byte order, sharing its memory if that is on the CPU."""
    if type(x) is not np.ndarray:
        if is_tensor(x):
            return to_numpy(held(x))
        if isinstance(x, np.ma.MaskedArray):
            raise TypeError("masked arrays are not supported; pass x.filled(value)")
        x = np.asarray(x)
    return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))


def plain(tensor: Any) -> Any:
    """`tensor`, unless it is of a subclass that only stands for other tensors."""
    torch, kind = sys.modules["torch"], type(tensor)
    if kind is not torch.Tensor and (
        kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        or torch.nn.parameter.is_lazy(tensor)
    ):
        advice = _INSTEAD.get(kind.__name__, "the plain tensor that it stands for")
        raise TypeError(f"this {kind.__name__} holds no values of its own; pass {advice}")
    return tensor


def dense(tensor: Any) -> Any:
    """`tensor`, if it holds its values as an array does."""
    torch = sys.modules["torch"]
    if (tensor if type(tensor) is torch.Tensor else plain(tensor)).is_meta:
        raise TypeError("a meta tensor holds no values; pass one on a real device")
    if tensor.layout is not torch.strided:
        raise TypeError(f"expected a dense tensor, not one with layout {tensor.layout}")
    return tensor


def held(tensor: Any) -> Any:
    """A `dense` one, if it still has its memory. FSDP frees that of weights between their uses."""
    is_addressed = dense(tensor).is_cpu or tensor.is_cuda
    if (
        is_addressed
        and tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize
        and tensor.numel()
    ):
        raise TypeError("this tensor holds no values, as its memory has been freed")
    return tensor


def is_surely_held(address: int, storage_offset: int) -> bool:
    """Without memory, a tensor's address is just its offset, of items of at most 16 bytes."""
    return address > 16 * storage_offset


def stays(x: Any) -> bool:
    """Whether `x` is a tensor on a GPU that has kernels. A subclass may own no memory at all."""
    if type(x) is np.ndarray or not (is_tensor(x) and devices.has_kernels(x.device)):
        return False
    plain = sys.modules["torch"].Tensor
    return type(x) is plain or type(x.detach()) is plain


def as_buffer(x: Any) -> Buffer:
    """As `as_numpy`, but a tensor on a GPU that has kernels stays there."""
    if type(x) is np.ndarray:
        return as_numpy(x)
    if (view := host_view(x)) is not None:
        return view
    return _detached(held(x)).resolve_neg() if stays(x) else as_numpy(x)


def host_address(x: Any) -> int:
    """That of the first value of an ordinary tensor on the CPU. 0 for all else."""
    torch: Any = sys.modules.get("torch")
    if not (torch and type(x) is torch.Tensor and x.is_cpu) or x.is_neg():
        return 0
    try:
        address = x.data_ptr()
    except RuntimeError:  # such as a sparse one
        return 0
    return address if is_surely_held(address, x.storage_offset()) else 0


def flat_memory(x: Any) -> Array | int | None:
    """For a `Program`: a plain array, or a tensor's address, if in C order on the host."""
    if type(x) is np.ndarray:
        return x if x.flags.c_contiguous and x.dtype.isnative else None
    return address if (address := host_address(x)) and x.is_contiguous() else None


def output_memory(out: Any, shape: tuple[int, ...], dtype: DType) -> Array | int | None:
    """As `flat_memory`, if such a result may be written there. Call `finish_output` afterwards."""
    if type(out) is np.ndarray:
        return out if out.dtype is dtype and out.shape == shape and out.flags.carray else None
    address = flat_memory(out)
    return address if address and _of_torch(out.dtype) is dtype and out.shape == shape else None


def host_view(x: Any) -> Array | None:
    """The memory of an ordinary tensor on the CPU, by the shortest way. None for all else."""
    return to_numpy(x, False) if host_address(x) and not (x.requires_grad or x.is_conj()) else None


def _detached(tensor: Any) -> Any:
    is_detached = type(tensor) is sys.modules["torch"].Tensor and not tensor.requires_grad
    return tensor if is_detached else tensor.detach()


def dtype_of(buffer: Buffer) -> DType:
    return buffer.dtype if type(buffer) is np.ndarray else _of_torch(buffer.dtype)


def as_tensor(buffer: Buffer) -> Any:
    """A tensor that shares the buffer's memory."""
    return to_tensor(buffer) if isinstance(buffer, np.ndarray) else buffer


def like(result: Buffer, original: Any) -> Any:
    """`result` as the kind of array that `original` is, on its device."""
    if type(original) is np.ndarray or not is_tensor(original):
        return result
    return as_tensor(result) if original.is_cpu else as_tensor(result).to(original.device)


def as_dtype(dtype: Any) -> DType:
    """A NumPy dtype from a NumPy or torch dtype, or from a name."""
    if type(dtype).__module__ == "torch":
        return _of_torch(dtype)
    if isinstance(dtype, str) and len(dtype) > 3:  # case matters in short codes, such as "B"
        dtype = dtype.strip().lower()
    return np.dtype(dtype)


@functools.cache
def _of_torch(dtype: Any) -> DType:
    return np.dtype(str(dtype).removeprefix("torch."))


def check_dtype(dtype: DType, allowed: Collection[DType], what: str) -> None:
    """Refuse a dtype, naming it and the ones that `what` takes."""
    if dtype not in allowed:
        raise TypeError(f"{what} must be one of {', '.join(map(str, allowed))}, not {dtype}")


def _check_output(out: Any, shape: tuple[int, ...], dtype: DType) -> None:
    if isinstance(out, np.ndarray):
        given = out.dtype
    elif not is_tensor(out):
        raise TypeError(f"out must be a NumPy array or a torch tensor, not {type(out).__name__}")
    elif held(out).is_neg():
        raise ValueError("out is a negated view, which cannot be written to")
    else:
        given = _of_torch(out.dtype)
    if out.shape != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but the result has shape {shape}")
    if given is not dtype and given != dtype:
        raise TypeError(f"out has dtype {out.dtype}, but the result has dtype {dtype}")


def refuse_broadcast(shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
    if all(shape) and any(n > 1 and not s for n, s in zip(shape, strides, strict=True)):
        raise ValueError("out is broadcast: several of its elements share memory")


def output_view(out: Any, shape: tuple[int, ...], dtype: DType) -> Array:
    """A checked array to compute into; hand it to `finish_output` afterwards."""
    _check_output(out, shape, dtype)
    if isinstance(out, np.ndarray):
        view = as_numpy(out)
    else:
        view = to_numpy(out) if out.is_cpu else np.empty(shape, dtype)
    if not view.flags.writeable:
        raise ValueError("out is read-only")
    if 0 in (strides := view.strides):
        refuse_broadcast(shape, strides)
    return view


def output_buffer(out: Any, shape: tuple[int, ...], dtype: DType) -> Buffer:
    """As `output_view`, but for a GPU that has kernels, a tensor there."""
    if not stays(out):
        return output_view(out, shape, dtype)
    _check_output(out, shape, dtype)
    if 0 in (strides := out.stride()):
        refuse_broadcast(shape, strides)
    return _detached(out)


def finish_output(view: Buffer, out: Any) -> Any:
    """Return `out`, now holding what was written to its `output_view` or `output_buffer`."""
    if not isinstance(out, np.ndarray):
        if not (out.is_cpu or is_tensor(view)):
            out.detach().copy_(as_tensor(view))
        else:  # autograd cannot see a kernel's write
            sys.modules["torch"].autograd.graph.increment_version(out)
    return out
