"""Refusing to be recorded in a CUDA graph."""

import sys
from typing import Any


def refuse_capture(place: Any, what: str) -> None:
    """Raise if work on the torch device `place` would be recorded now, and not run.

    Seeds and the swap of old and new state are decided on the host, which a replay leaves out.
    """
    if place.type == "cuda" and sys.modules["torch"].cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"{what} cannot be captured in a CUDA graph, as each replay would reuse one seed and "
            "stale state; run it outside the capture"
        )
