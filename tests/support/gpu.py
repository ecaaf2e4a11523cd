"""Running the GPU path: on a GPU, or on CPU tensors under Triton's interpreter."""

import contextlib
import dataclasses
import functools
import importlib.util
import os
from unittest import mock

import numpy as np
import pytest

from thinwire._kernels import devices
from thinwire.arrays import interop

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
PLACE = "cpu" if INTERPRETED else "cuda"

MARKS = [
    pytest.mark.triton,
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is only for Linux"),
    # The interpreter computes with NumPy, on infinities and masked lanes too.
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


@contextlib.contextmanager
def gpu_path():
    """Tensors on `PLACE` take the GPU path. NumPy arrays still take the CPU's."""
    with contextlib.ExitStack() as stack:
        if INTERPRETED:
            stack.enter_context(mock.patch.object(devices, "has_kernels", return_value=True))
            stack.enter_context(mock.patch.object(interop, "host_address", return_value=0))
            _check_accesses(stack)
            _skip_needless_work(stack)
        yield


def _check_accesses(stack):
    """Fail on what a GPU would trap and the interpreter allows: a stray or unaligned address."""
    from triton.runtime import interpreter

    spans = []

    def on_launch(self, *arguments, **options):
        tensors = [each for each in arguments if hasattr(each, "data_ptr")]
        spans[:] = [(each.data_ptr(), each.data_ptr() + each.nbytes) for each in tensors]

    def check(pointers, mask):
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        mask.data = mask.data.astype(bool)  # Triton 3.9 may hold it in integers, and refuse those
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        assert not (used % size).any(), "unaligned access"
        inside = [(low <= used) & (used + size <= high) for low, high in spans]
        assert np.logical_or.reduce(inside).all(), "access outside the kernel's arguments"

    def before(owner, name, look):
        original = getattr(owner, name)

        def call(*arguments, **options):
            look(*arguments, **options)
            return original(*arguments, **options)

        stack.enter_context(mock.patch.object(owner, name, call))

    builder = interpreter.InterpreterBuilder
    before(interpreter.GridExecutor, "__call__", on_launch)
    before(builder, "create_masked_load", lambda _, at, mask, *rest: check(at, mask))
    before(builder, "create_masked_store", lambda _, at, x, mask, *rest: check(at, mask))
    before(builder, "create_atomic_rmw", lambda _, op, at, x, mask, *rest: check(at, mask))


def _skip_needless_work(stack):
    """More than half of the interpreter's time goes to two things that have no effect."""
    from triton.runtime import interpreter

    # It builds a test for overflow at each integer operation, which only debug mode reads.
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    stack.enter_context(mock.patch.object(builder, "options", options))

    # It adapts the language anew at each call of a helper. Once per module and launch is enough.
    adapt, launch = functools.cache(interpreter._patch_lang), interpreter.GridExecutor.__call__
    examples = {}

    def adapt_once(function):
        return adapt(examples.setdefault(function.__module__, function))

    def launch_afresh(*arguments, **keywords):
        adapt.cache_clear()
        return launch(*arguments, **keywords)

    stack.enter_context(mock.patch.object(interpreter, "_patch_lang", adapt_once))
    stack.enter_context(mock.patch.object(interpreter.GridExecutor, "__call__", launch_afresh))


def on_gpu(array):
    import torch  # noqa: F401 - interop never imports it

    return interop.as_tensor(np.array(array, order="C")).to(PLACE)


def assert_same_values(tensor, expected):
    """The same bits, except that a NaN is as good as any other."""
    actual = interop.as_numpy(tensor)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits, is_nan = f"u{expected.itemsize}", expected != expected
    np.testing.assert_array_equal(actual != actual, is_nan)
    np.testing.assert_array_equal(actual.view(bits)[~is_nan], expected.view(bits)[~is_nan])
