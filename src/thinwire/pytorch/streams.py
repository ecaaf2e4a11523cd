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
        """Work on the hook's stream, by default the first seen, in order with the current one."""
        if device.type != "cuda":
            return _STAY
        here = torch.cuda.current_stream(device.index)
        home = self._homes.setdefault(device, here)
        return _STAY if here == home else _move(here, home)

    def beside(self, device: torch.device) -> contextlib.AbstractContextManager[None]:
        """Work on a stream of the hook's own, after the current one's work so far.

        The current one goes on meanwhile, until `join`.
        """
        if device.type != "cuda":
            return self.on(device)
        if device not in self._homes:
            self._homes[device] = torch.cuda.Stream(device, priority=-1)  # the link waits for it
        home = self._homes[device]
        home.wait_stream(torch.cuda.current_stream(device.index))
        return torch.cuda.stream(home)

    def join(self) -> None:
        """Put the current streams behind all the hook's work."""
        for device, home in self._homes.items():
            torch.cuda.current_stream(device.index).wait_stream(home)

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
