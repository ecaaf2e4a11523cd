"""The factor by which mixed precision has multiplied the gradients."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.amp import GradScaler

from thinwire._kernels import devices
from thinwire._kernels.dtypes import Buffer
from thinwire.private_names import private
from thinwire.pytorch.optimizers import Optimizers

# Models whose gradients were exchanged as unscaled, and that no optimizer has updated since.
# Each has whether some scaler has been at work meanwhile.
_taken_as_unscaled: weakref.WeakKeyDictionary[Optimizers, bool] = weakref.WeakKeyDictionary()
_FORGOTTEN = (
    "a GradScaler is in use, and feedback and momentum must follow its scale: pass it to register "
    "as scaler=, or scaler=False if it belongs to another model"
)


class LossScale:
    """`scaler` is anything with `get_scale`, False for none, or None if nobody has said."""

    def __init__(self, scaler: Any, parameters: Sequence[torch.Tensor]) -> None:
        if scaler and not hasattr(scaler, "get_scale"):
            raise TypeError(f"scaler must be a GradScaler, not {type(scaler).__name__}")
        self._scaler, self._optimizers = scaler, Optimizers(None, parameters)
        self.varies, self._has_optimizer = bool(scaler), False
        self._has_tensor = isinstance(scaler, GradScaler) and scaler.is_enabled()
        if self._has_tensor:
            private(scaler, "_scale")
        if scaler is None:
            self._optimizers.after_step(self._stepped)

    def now(self) -> Buffer | float:
        if self._scaler is None:
            # Where the optimizer holds copies of the weights, any scaler may be this model's.
            if _taken_as_unscaled.setdefault(self._optimizers, False) and not self._has_optimizer:
                raise ValueError(_FORGOTTEN)
            for kind in _with_subclasses(GradScaler):
                _add_checks(kind)
        # `get_scale` would wait for the GPU. A copy, as the scaler updates its own in place.
        scale = self._scaler._scale if self._has_tensor else None
        if scale is not None and devices.has_kernels(scale.device):
            return scale.double()
        return self._scaler.get_scale() if self._scaler else 1.0

    def _stepped(self, _: object) -> None:
        self._has_optimizer = True
        _taken_as_unscaled.pop(self._optimizers, None)


def _with_subclasses(kind: type[GradScaler]) -> list[type]:
    return [kind, *(each for child in kind.__subclasses__() for each in _with_subclasses(child))]


@functools.cache
def _add_checks(kind: type) -> None:
    """A gradient does not show its scale, and scalers have no hooks, so wrap their methods."""
    for name in vars(kind).keys() & {"step", "unscale_"}:
        setattr(kind, name, _checked(getattr(kind, name)))


def _checked(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        for each in list(_taken_as_unscaled) if scaler.is_enabled() else ():
            _taken_as_unscaled[each] = True
            if each.updates(optimizer):
                raise ValueError(_FORGOTTEN)
        return method(scaler, optimizer, *args, **kwargs)

    return call
