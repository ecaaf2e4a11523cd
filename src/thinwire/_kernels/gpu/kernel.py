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
from thinwire.private_names import require_private

if torch.backends.cuda.is_built():  # other builds only interpret or compile kernels
    require_private(torch._C, "_cuda_getDevice", "_cuda_getCurrentRawStream")

# A program handles a block of this many tiles, with a thread for each column of each.
TILES = tl.constexpr(8)
BLOCK = tl.constexpr(TILES.value * TILE)
THREADS = tl.constexpr(TILES.value * 16)
MOST_REGISTERS = 255  # that a thread can have


class Kernel:
    """A decorator for a kernel. Its parameters are tensors, then typed integers, then `constexpr`s.

    Only the last and the tensors' dtypes select a variant, so one look-up finds it. Triton's own
    dispatch, and its check of each pointer, take longer than encoding several million values.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        kinds = {n: p.annotation for n, p in inspect.signature(function).parameters.items()}
        variables = [name for name, kind in kinds.items() if kind is not tl.constexpr]
        self._function = triton.jit(function, do_not_specialize=variables)
        self._tensors = sum(kind is tl.tensor for kind in kinds.values())
        self._variables = len(variables)
        self._compiled: dict[tuple[object, ...], Any] = {}

    def __call__(
        self,
        programs: int,
        *arguments: Any,
        layers: int = 1,
        threads: int = THREADS.value,
        registers: int | None = None,
    ) -> None:
        """Queue `programs` by `layers` on the current stream of the first argument's GPU.

        Unless told how many `registers` a thread may have, the assembler at times spills a few.
        """
        if not programs:
            return
        tensors, gpu = arguments[: self._tensors], arguments[0].get_device()
        dtypes = [None if each is None else each.dtype for each in tensors]
        variant = (gpu, threads, registers, *dtypes, *arguments[self._variables :])
        compiled = self._compiled.get(variant)
        if compiled is None or gpu != torch._C._cuda_getDevice():
            with torch.cuda.device(gpu):
                start = self._function[programs, layers]
                self._compiled[variant] = start(*arguments, **_options(threads, registers))
            return
        compiled.run(
            *(programs, layers, 1, torch._C._cuda_getCurrentRawStream(gpu)),
            *(compiled.function, compiled.packed_metadata, None, None, None),  # no profiler's hooks
            *[None if each is None else each.data_ptr() for each in tensors],
            *arguments[self._tensors :],
        )


def _options(threads: int, registers: int | None) -> dict[str, Any]:
    if triton.knobs.runtime.interpret:
        return {}
    target = triton.runtime.driver.active.get_current_target()
    wanted = {
        "num_warps": threads // target.warp_size,
        "maxnreg": registers,
        # Prefetching through shared memory made the projections up to 7 times slower on an H100.
        "num_stages": 1,
        # These would fuse multiplications with additions, or flush tiny values, and change bits.
        "enable_fp_fusion": False,
        "enable_reflect_ftz": False,
    }
    # Each backend and release of Triton refuses the options that it lacks.
    known = vars(make_backend(target).parse_options({"enable_fp_fusion": False}))
    return {name: value for name, value in wanted.items() if name in known}


@functools.cache
def torch_type(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


@functools.cache
def triton_type(dtype: DType) -> Any:
    return getattr(tl, dtype.name)
