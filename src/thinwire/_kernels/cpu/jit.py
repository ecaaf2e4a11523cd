"""Compiling kernels, with a disk cache that is safe when ranks start together.

A kernel that varies by dtype or setting is a closure, made by a `functools.cache`d function, so
only the variants that are called get compiled.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
import xxhash
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numpy.typing import DTypeLike

from thinwire._kernels.dtypes import stored_as
from thinwire.private_names import require_private

require_private(
    numba.core,
    "caching.FunctionCache._index_key",
    "caching.FunctionCache._load_overload",
    "cgutils._StructProxy._getvalue",
    "cpu.CPUTargetOptions._nrt",
)

type Kernel = Callable[..., Any]

# Kernels never allocate, so they need no reference counts, which cost an atomic each.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

# A child forked during another thread's compilation would inherit the lock for good.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


def reads(dtype: DTypeLike, ndim: int = 1, layout: str = "C") -> Any:
    """The type of an array that a kernel only reads; writable arrays match it too."""
    return writes(dtype, ndim, layout).copy(readonly=True)


def writes(dtype: DTypeLike, ndim: int = 1, layout: str = "C") -> Any:
    """The type of an array that a kernel writes."""
    return numba.types.Array(numba.from_dtype(stored_as(np.dtype(dtype))), ndim, layout)


def kernel(
    *argument_types: Any, is_instant: bool = False
) -> Callable[[Callable[..., Any]], Kernel]:
    """Compile a function now, for exactly these types, or load it from the disk cache.

    An instant one keeps the GIL, which a busy thread would take milliseconds to give back.
    """

    def compile_(function: Callable[..., Any]) -> Kernel:
        options = _OPTIONS | {"nogil": not is_instant}
        dispatcher = numba.njit(**options)(_named_uniquely(function, argument_types))
        require_private(dispatcher, "_cache")
        with global_compiler_lock, contextlib.ExitStack() as held:
            # Numba raises RuntimeError when it finds no writable folder; compiling still works.
            with contextlib.suppress(RuntimeError, OSError):
                dispatcher._cache = _VariantCache(dispatcher.py_func)
                held.enter_context(dispatcher._cache.turn())
            dispatcher.compile(argument_types)
        dispatcher.disable_compile()
        return dispatcher

    return compile_


def unchecked(compiled: Any) -> Kernel:
    """A kernel that no longer looks at its arguments' types."""
    return compiled.get_overload(*compiled.signatures)


def inline(function: Callable[..., Any]) -> Kernel:
    """Mark a scalar helper that only kernels call."""
    options = {"forceinline": True, "no_cpython_wrapper": True, **_OPTIONS}
    return numba.njit(**options)(_named_uniquely(function, ()))


def processor() -> tuple[str, str, str]:
    """The system, the name and the features, such as "+avx2", that kernels are compiled for."""
    return cpu_target.target_context.codegen().magic_tuple()


def has_avx512() -> bool:
    return "+avx512f" in processor()[-1]


class _VariantCache(FunctionCache):
    """One file per variant, so that racing processes can only write the same thing."""

    def turn(self) -> contextlib.AbstractContextManager[Any]:
        """Lets one rank compile while the others wait to load the result; they need not."""
        require_private(self, "_cache_file._index_path")
        index = Path(self._cache_file._index_path)
        if index.exists():
            return contextlib.nullcontext()
        import filelock  # slow to import, and rarely needed

        return filelock.FileLock(index.with_suffix(".lock"), timeout=20)

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba would first import all that it can compile, SciPy included: a third of a second.
        return self._load_overload(signature, context)

    def _index_key(self, signature: Any, codegen: Any) -> str:
        # The default key pickles the closure, and that differs between processes.
        return str(signature)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk must not stop training
            super().save_overload(signature, compiled)


def _named_uniquely(function: Callable[..., Any], argument_types: Any) -> Callable[..., Any]:
    """Numba names cache files and machine-code symbols after `__qualname__`."""
    identity = f"{_build()} {argument_types} {_describe(function)}"
    function.__qualname__ = f"{function.__name__}_{xxhash.xxh3_64_hexdigest(identity.encode())}"
    return function


def _describe(value: Any) -> str:
    """Spell out a closure and all that it captures, the same in every process."""
    value = getattr(value, "py_func", value)
    if isinstance(value, FunctionType):
        captured = tuple(cell.cell_contents for cell in value.__closure__ or ())
        return f"{value.__module__}.{value.__qualname__}{_describe(captured)}"
    if isinstance(value, tuple):
        return f"({','.join(map(_describe, value))})"
    return repr(value)


@functools.cache
def _build() -> str:
    """All else that machine code depends on. Numba itself watches just the kernel's own file."""
    here = Path(__file__).parent
    sources = b"".join(
        map(Path.read_bytes, sorted([*here.rglob("*.py"), *here.parent.glob("*.py")]))
    )
    return f"{xxhash.xxh3_64_hexdigest(sources)} {processor()} {numba.config.BOUNDSCHECK}"
