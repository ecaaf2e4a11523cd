"""Keeping `torch.compile` out of thinwire's calls, without importing torch."""

import functools
import sys
from collections.abc import Callable


def uncompiled[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """A compiled caller breaks its graph here. Tracing into NumPy and Numba would raise."""
    disabled = None

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        nonlocal disabled
        if disabled is None:
            if "torch._dynamo" not in sys.modules:  # which takes seconds to load
                return function(*arguments, **options)
            disabled = sys.modules["torch"].compiler.disable(function)
        return disabled(*arguments, **options)

    return call
