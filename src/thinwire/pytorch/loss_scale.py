"""The factor by which mixed precision has multiplied the gradients."""

import gc
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from torch.amp import GradScaler

from thinwire._kernels import devices
from thinwire._kernels.dtypes import Buffer


class LossScale:
    """`scaler` is anything with `get_scale`, False for none, or None if nobody has said."""

    def __init__(self, scaler: Any) -> None:
        if scaler and not hasattr(scaler, "get_scale"):
            raise TypeError(f"scaler must be a GradScaler, not {type(scaler).__name__}")
        self._scaler = scaler
        self._others: weakref.WeakSet[GradScaler] = weakref.WeakSet()
        self._census: tuple[int, int] | None = None

    @property
    def varies(self) -> bool:
        return bool(self._scaler)

    def now(self) -> Buffer | float:
        if self._scaler is None:
            self._refuse_unknown_scaler()
        # `get_scale` would wait for the GPU. A copy, as the scaler updates its own in place.
        scale = getattr(self._scaler, "_scale", None)
        if scale is not None and devices.has_kernels(scale.device):
            return scale.double()
        return self._scaler.get_scale() if self._scaler else 1.0

    def _refuse_unknown_scaler(self) -> None:
        """Nothing in a gradient shows that it is scaled, so look for a scaler in use."""
        if self._census != self._take_census():
            self._others.update(o for o in gc.get_objects() if issubclass(type(o), GradScaler))
            self._census = self._take_census()
        # A disabled scaler lacks the attribute.
        if any(getattr(each, "_scale", None) is not None for each in self._others):
            raise ValueError(
                "a GradScaler is in use, and feedback and momentum must follow its scale: pass it "
                "to register as scaler=, or scaler=False if it belongs to another model"
            )

    def _take_census(self) -> tuple[int, int]:
        """Changes with each new scaler, which refers to its class. A search is far slower."""
        return sum(map(sys.getrefcount, _family(GradScaler))), len(self._others)


def _family(cls: type[GradScaler]) -> Iterator[type]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _family(subclass)
