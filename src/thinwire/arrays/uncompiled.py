"""Keeping `torch.compile` out of thinwire's calls, without importing torch."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def uncompiled(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """A compiled caller breaks its graph here. Tracing into NumPy and Numba would raise."""
    disabled = None

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        nonlocal disabled
        if disabled is None:
            if "torch._dynamo" not in sys.modules:  # which takes seconds to load
                return function(*arguments, **options)
            disabled = sys.modules["torch"].compiler.disable(function)
        return disabled(*arguments, **options)

    return call
