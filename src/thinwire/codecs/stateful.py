"""What codecs with state share: keeping it for each key, and saving it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from thinwire._kernels.dtypes import Array
from thinwire.codecs.base import Codec
from thinwire.codecs.recipe import Recipe
from thinwire.codecs.state import RESIDUAL, State, Step, read_saved

_STATE_VERSION = 1


@dataclass
class _Tracked:
    what: str  # describes the tensor, to catch one key used for two
    state: State


def _load_tracked(what: object, state: object) -> _Tracked:
    return _Tracked(str(what), State(read_saved(state)))


class Stateful:
    """A codec with state, which `encode` and `Group.mean` keep here under their `key`.

    A hook keeps its own state, per parameter, and leaves this object unchanged.
    """

    applies_momentum = False
    momentum: float | None = None  # without a value, it is the optimizer's

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._tracked: dict[str, _Tracked] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stateful) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def require_key(self, key: object) -> None:
        """Nothing else tells two tensors of one shape apart, and they would share their state."""
        if key is None:
            raise TypeError(
                f"{self!r} keeps state for each tensor, so it needs key=, such as the tensor's name"
            )

    def begin_step(self, key: str, what: str) -> Step:
        """The next step for the tensor under `key`, which must still be `what` it was."""
        if self.applies_momentum and self.momentum is None:
            raise ValueError("without an optimizer to take it from, give the momentum as a number")
        tracked = self._tracked.get(key) or self._tracked.setdefault(key, _Tracked(what, State()))
        if tracked.what != what:
            raise ValueError(
                f"the state under key {key!r} is for {tracked.what}, not {what}; "
                "give each tensor its own key="
            )
        return Step(tracked.state, self.momentum or 0.0)

    def residual(self, key: object) -> Array:
        """What `encode` has not yet sent of the tensor under `key`, as a flat copy."""
        if str(key) not in self._tracked:
            raise KeyError(f"nothing was encoded under key {key!r}; known: {list(self._tracked)}")
        entries = sorted(self._tracked[str(key)].state.entries(RESIDUAL).items())
        return np.concatenate([entry.values for _, entry in entries] or [np.zeros(0, np.float32)])

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, as plain containers and NumPy arrays."""
        tensors = {
            key: {"what": tracked.what, "state": tracked.state.save()}
            for key, tracked in self._tracked.items()
        }
        return {"version": _STATE_VERSION, "codec": str(self), "tensors": tensors}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Continue from `state_dict`."""
        try:
            saved = {**saved}  # refuses all but mappings
            for name, expected in (("version", _STATE_VERSION), ("codec", str(self))):
                if repr(saved[name]) != repr(expected):
                    raise ValueError(f"the state has {name} {saved[name]}, not {expected}")
            self._tracked = {key: _load_tracked(**entry) for key, entry in saved["tensors"].items()}
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError(f"this is not a codec's state_dict: {error!r}") from error


def recipe_of(codec: Codec | Stateful) -> Recipe:
    return codec.recipe if isinstance(codec, Stateful) else Recipe(codec)
