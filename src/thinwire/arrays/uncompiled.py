"""Keeping `torch.compile` out of thinwire's calls, without importing torch."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def uncompiled(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """A compiled caller breaks its graph here. Tracing into NumPy and Numba would raise."""

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        if (compiler := sys.modules.get("torch.compiler")) and compiler.is_compiling():
            return compiler.disable(function)(*arguments, **options)
        return function(*arguments, **options)

    # The compiler gives up on code that it has seen in many variants, and traces its callees.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return call
