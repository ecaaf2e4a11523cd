"""Codecs that are given as a string or dict on every call."""

import functools
from typing import Any

from thinwire.codecs import wrappers
from thinwire.codecs.base import Codec
from thinwire.codecs.stateful import Stateful
from thinwire.codecs.wrappers import CodecLike

_PLAIN = frozenset((str, int, float, bool, type(None)))


@functools.lru_cache(maxsize=256)
def _reusable(text: str | None, settings: tuple[tuple[str, Any, type], ...] = ()) -> Any:
    """The codec that a string or a dict's settings name, unless it changes from call to call."""
    codec = wrappers.codec({key: value for key, value, _ in settings} if text is None else text)
    return None if carries_on(codec) else codec


def parsed(spec: CodecLike) -> Codec | Stateful:
    """As `wrappers.codec`, but a spelling that names a reusable codec is read only once."""
    known = None
    if isinstance(spec, (Stateful, Codec)):
        return spec
    if type(spec) is str:
        known = _reusable(spec)
    elif type(spec) is dict and _PLAIN.issuperset(types := [*map(type, spec.values())]):
        # 1, 1.0 and True are equal as keys, but not as settings.
        known = _reusable(None, tuple(zip(spec, spec.values(), types, strict=True)))
    return known or wrappers.codec(spec)


def carries_on(codec: Codec | Stateful) -> bool:
    """Whether each call continues from the last: from its state, or from its place after a seed."""
    return isinstance(codec, Stateful) or (codec.is_random and codec.seed is not None)
