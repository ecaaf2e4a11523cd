"""The codecs with state, and building any codec from its spelling."""

from collections.abc import Mapping
from typing import Any

from thinwire.codecs import parse
from thinwire.codecs.base import Codec
from thinwire.codecs.factors import Factors
from thinwire.codecs.low_rank import FactorFeedback
from thinwire.codecs.onebit import OneBit
from thinwire.codecs.recipe import Recipe, Transform
from thinwire.codecs.settings import choice, momentum_setting, plain_word
from thinwire.codecs.stateful import Stateful
from thinwire.codecs.transforms import Feedback, Momentum
from thinwire.codecs.trickle import Trickle
from thinwire.codecs.weight_decay import DecayMomentum

type CodecLike = Codec | Stateful | Trickle | str | Mapping[str, Any]


def codec(spec: CodecLike) -> Codec | Stateful:
    """Build a codec from a string such as "topk:k=0.01,ef=vanilla", or from a dict.

    A dict holds the same settings and the codec's "name", or is BytePS's `compression_params`.
    Letter case and spacing do not matter. A codec object is returned as it is.
    """
    if isinstance(spec, Codec | Stateful):
        return spec
    base, wrappers = parse.read(spec)
    built = LowRank.completing(base)
    for wrapper in wrappers:
        built = ErrorFeedback(built) if wrapper == "ef" else Nesterov(built, wrapper)
    return built


def codec_or_mode(spec: CodecLike | None) -> Codec | Stateful | Trickle | parse.Mode:
    """What `register` accepts."""
    if spec is None:
        return "default"
    if isinstance(spec, str) and plain_word(spec) in parse.MODES:
        return choice("the codec", spec, parse.MODES)
    return parse.read_trickle(spec) or LowRank.completing(codec(spec))


class _Wrapper(Stateful):
    """Adds one transform to a codec, which may have another."""

    def __init__(self, spec: Any, added: Transform) -> None:
        self.inner = inner = codec(spec)
        self._added: set[Transform] = {added}
        if isinstance(inner, _Wrapper):
            if added in inner._added:
                raise ValueError(f"{inner!r} already includes {type(self).__name__}")
            self._added |= inner._added
            self.momentum, inner = inner.momentum, inner.base
        if isinstance(inner, Stateful):
            raise ValueError(
                f"{inner!r} has its own feedback, and leaves momentum to the optimizer; "
                f"use it without {type(self).__name__}"
            )
        self.base: Codec = inner
        self.applies_momentum = Momentum() in self._added
        transforms: list[Transform] = [
            each for each in (Momentum(), Feedback()) if each in self._added
        ]
        if self.applies_momentum and isinstance(inner, OneBit):
            transforms.append(DecayMomentum())
        used = inner.under_feedback() if Feedback() in self._added else inner
        super().__init__(Recipe(used, tuple(transforms)))

    def __str__(self) -> str:
        extras = ["ef=vanilla"] if Feedback() in self._added else []
        if self.applies_momentum:
            extras.append(f"momentum={'nesterov' if self.momentum is None else self.momentum}")
        return f"{self.base}{',' if ':' in str(self.base) else ':'}{','.join(extras)}"


class ErrorFeedback(_Wrapper):
    """Add what `codec` failed to send last time to what it is given this time.

    What is decoded plus the new residual equals the input plus the old residual. The residual is
    at least float32, and a step that is not finite leaves it untouched (arXiv 1901.09847).
    """

    def __init__(self, codec: Any) -> None:
        super().__init__(codec, Feedback())

    def __repr__(self) -> str:
        return f"ErrorFeedback({self.inner!r})"


class Nesterov(_Wrapper):
    """Apply Nesterov momentum before compressing: set m = mu * m + g, and send g + mu * m.

    The optimizer must then have no momentum of its own. With `momentum=None`, `register` takes
    the value from the optimizer and switches it off there. Momentum always precedes feedback.
    """

    def __init__(self, codec: Any, momentum: float | None = None) -> None:
        super().__init__(codec, Momentum())
        self.momentum = None if momentum is None else momentum_setting(momentum)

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
        super().__init__(Recipe(self._factors, (FactorFeedback(self._factors),)))

    @classmethod
    def completing(cls, codec: Codec | Stateful) -> Codec | Stateful:
        """A packet names just the factors, and training needs their state too."""
        return cls(codec.rank, codec.bits, seed=codec.seed) if isinstance(codec, Factors) else codec

    def __str__(self) -> str:
        return str(self._factors)

    def __repr__(self) -> str:
        return f"LowRank(rank={self._factors.rank}, bits={self._factors.bits})"
