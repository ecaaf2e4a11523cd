"""Keeping a hook's work on one CUDA stream.

Autograd calls a hook on the stream of the forward pass, and a model may use several. A call also
continues the exchanges of earlier calls, whose buffers another stream could read too early, or
hand back to the allocator too soon.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


class OneStream:
    def __init__(self) -> None:
        self._homes: dict[torch.device, Any] = {}

    @contextlib.contextmanager
    def on(self, device: torch.device) -> Iterator[None]:
        """Work on the first stream that was seen, in order with the current one's work."""
        here = torch.cuda.current_stream(device.index) if device.type == "cuda" else None
        home = self._homes.setdefault(device, here)
        if here is None or here == home:
            yield
            return
        home.wait_stream(here)
        try:
            with torch.cuda.stream(home):
                yield
        finally:
            here.wait_stream(home)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """As `on`, for all devices seen so far: for work on the hook's state between its calls."""
        with contextlib.ExitStack() as stack:
            for device in self._homes:
                stack.enter_context(self.on(device))
            yield
