"""Compiling and starting kernels."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from triton.compiler import make_backend

from thinwire._kernels.dtypes import DType
from thinwire._kernels.layout import TILE

# A program handles a block of this many tiles, with a thread for each column of each.
TILES = tl.constexpr(8)
BLOCK = tl.constexpr(TILES.value * TILE)
THREADS = tl.constexpr(TILES.value * 16)

# These would fuse multiplications with additions, or flush tiny values, and so change the bits.
_INEXACT = ("enable_fp_fusion", "enable_reflect_ftz")


class Kernel:
    """A decorator for a kernel, whose `constexpr` parameters come last. Integers need a type.

    Only those parameters and the tensors' dtypes select a variant, so one look-up finds it.
    Triton's own dispatch takes longer than encoding several million values.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters.values()
        variables = [each.name for each in parameters if each.annotation is not tl.constexpr]
        self._function = triton.jit(function, do_not_specialize=variables)
        self._variables = len(variables)
        self._compiled: dict[tuple[object, ...], Any] = {}

    def __call__(
        self, programs: int, *arguments: Any, layers: int = 1, threads: int = THREADS.value
    ) -> None:
        """Queue `programs` by `layers` on the current stream of the first argument's GPU."""
        if not programs:
            return
        grid, gpu, split = (programs, layers, 1), arguments[0].get_device(), self._variables
        dtypes = [getattr(each, "dtype", None) for each in arguments[:split]]
        variant = (gpu, threads, *dtypes, *arguments[split:])
        compiled = self._compiled.get(variant)
        if compiled is not None and gpu == torch.cuda.current_device():
            compiled[grid](*arguments)
        else:
            with torch.cuda.device(gpu):
                self._compiled[variant] = self._function[grid](*arguments, **_options(threads))


def _options(threads: int) -> dict[str, Any]:
    """Each backend and release of Triton refuses the options that it lacks."""
    if triton.knobs.runtime.interpret:
        return {}
    target = triton.runtime.driver.active.get_current_target()
    known = vars(make_backend(target).parse_options({}))
    exact = {name: False for name in _INEXACT if name in known}
    return {"num_warps": max(threads // target.warp_size, 1), "num_stages": 2, **exact}


@functools.cache
def torch_type(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


@functools.cache
def triton_type(dtype: DType) -> Any:
    return getattr(tl, dtype.name)
