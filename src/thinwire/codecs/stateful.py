"""Error feedback and momentum, which wrap any codec."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from thinwire._kernels.dtypes import Array
from thinwire.codecs.base import Codec
from thinwire.codecs.factors import Factors
from thinwire.codecs.recipe import Recipe, Step
from thinwire.codecs.settings import number
from thinwire.codecs.state import State

_STATE_VERSION = 1


@dataclass
class _Tracked:
    what: str  # describes the tensor, to catch one key used for two
    state: State


def _load_tracked(what: object, state: object) -> _Tracked:
    return _Tracked(str(what), State.load(state))


class Stateful:
    """A codec with state, which `encode` and `Group.mean` keep here under their `key`.

    A hook keeps its own state, per parameter, and leaves this object unchanged.
    """

    def __init__(self, codec: Any, feedback: bool, momentum: bool) -> None:
        inner = self.inner = self._parse(codec)
        wrapped = recipe_of(inner)
        if (feedback and wrapped.feedback) or (momentum and wrapped.momentum):
            raise ValueError(f"{inner!r} already includes {type(self).__name__}")
        self.base: Codec = inner.base if isinstance(inner, Stateful) else inner
        self.momentum: float | None = inner.momentum if isinstance(inner, Stateful) else None
        feedback |= wrapped.feedback
        used = self.base.under_feedback() if feedback else self.base
        self.recipe = Recipe(used, feedback, momentum or wrapped.momentum)
        self._tracked: dict[str, _Tracked] = {}

    def _parse(self, codec: Any) -> "Codec | Stateful":
        from thinwire.codecs.parse import codec as parse  # which builds these classes in turn

        if isinstance(parsed := parse(codec), LowRank):
            raise ValueError(
                f"{parsed!r} has its own feedback, and leaves momentum to the optimizer; "
                f"use it without {type(self).__name__}"
            )
        return parsed

    def __str__(self) -> str:
        extras = ["ef=vanilla"] * self.recipe.feedback
        extras += [f"momentum={'nesterov' if self.momentum is None else self.momentum}"] * (
            self.recipe.momentum
        )
        return f"{self.base}{',' if ':' in str(self.base) else ':'}{','.join(extras)}"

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
        if self.recipe.momentum and self.momentum is None:
            raise ValueError("without an optimizer to take it from, give the momentum as a number")
        tracked = self._tracked.setdefault(key, _Tracked(what, State()))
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
        entries = sorted(self._tracked[str(key)].state.entries("residual").items())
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


class ErrorFeedback(Stateful):
    """Add what `codec` failed to send last time to what it is given this time.

    What is decoded plus the new residual equals the input plus the old residual. The residual is
    at least float32, and a step that is not finite leaves it untouched (arXiv 1901.09847).
    """

    def __init__(self, codec: Any) -> None:
        super().__init__(codec, feedback=True, momentum=False)

    def __repr__(self) -> str:
        return f"ErrorFeedback({self.inner!r})"


class Nesterov(Stateful):
    """Apply Nesterov momentum before compressing: set m = mu * m + g, and send g + mu * m.

    The optimizer must then have no momentum of its own. With `momentum=None`, `register` takes
    the value from the optimizer and switches it off there. Momentum always precedes feedback.
    """

    def __init__(self, codec: Any, momentum: float | None = None) -> None:
        super().__init__(codec, feedback=False, momentum=True)
        self.momentum = None
        if momentum is not None:
            if not 0 <= (parsed := number("momentum", momentum)) < 1:
                raise ValueError(f"momentum must be at least 0 and below 1, not {momentum!r}")
            self.momentum = float(parsed)

    def __repr__(self) -> str:
        return f"Nesterov({self.inner!r}, momentum={self.momentum})"


class LowRank(Stateful):
    """PowerSGD (arXiv 1905.13727): send each matrix as two factors of rank `rank`, up to 128.

    What the factors miss is fed back, and a mean starts from the factors of the step before.
    Unlike in the paper, the factors travel in `Rotated(bits)`. So do vectors, and matrices whose
    factors would not be under half their size.
    """

    def __init__(self, rank: int, bits: int = 4, *, seed: int | None = None) -> None:
        self._factors = Factors(rank, bits, seed=seed)
        super().__init__(self._factors, feedback=True, momentum=False)

    def _parse(self, codec: Any) -> Codec:
        return self._factors

    def __str__(self) -> str:
        return str(self._factors)

    def __repr__(self) -> str:
        return f"LowRank(rank={self._factors.rank}, bits={self._factors.bits})"


def recipe_of(codec: Codec | Stateful) -> Recipe:
    return codec.recipe if isinstance(codec, Stateful) else Recipe(codec)
