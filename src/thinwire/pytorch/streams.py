"""Keeping a hook's work on one CUDA stream.

Autograd calls a hook on the stream of the forward pass, and a model may use several. A call also
continues the exchanges of earlier calls, whose buffers another stream could read too early, or
hand back to the allocator too soon.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_STAY = contextlib.nullcontext()


class OneStream:
    def __init__(self) -> None:
        self._homes: dict[torch.device, Any] = {}

    def on(self, device: torch.device) -> contextlib.AbstractContextManager[None]:
        """Work on the first stream that was seen, in order with the current one's work."""
        here = torch.cuda.current_stream(device.index) if device.type == "cuda" else None
        home = self._homes.setdefault(device, here)
        return _STAY if here is None or here == home else _move(here, home)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """As `on`, for all devices seen so far: for work on the hook's state between its calls."""
        with contextlib.ExitStack() as stack:
            for device in self._homes:
                stack.enter_context(self.on(device))
            yield


@contextlib.contextmanager
def _move(here: Any, home: Any) -> Iterator[None]:
    home.wait_stream(here)
    try:
        with torch.cuda.stream(home):
            yield
    finally:
        here.wait_stream(home)
