"""Reading codecs from strings and dicts, BytePS's `compression_params` among them."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from thinwire.codecs.base import REGISTRY, Codec
from thinwire.codecs.cast import Cast, Uncompressed
from thinwire.codecs.settings import choice, flag, momentum_setting, number, plain_word
from thinwire.codecs.trickle import Trickle

# Ways for a hook to choose codecs itself.
type Mode = Literal["default", "auto"]

MODES: tuple[Mode, ...] = ("default", "auto")
_LONGEST = 1000
_OFF = ("none", "false", "no", "off", "0", "")
_OTHER_NAMES = {
    "1bit": "onebit",
    "dithering": "dither",
    "exact": "none",
    "uncompressed": "none",
    "powersgd": "lowrank",
}
_FLOAT_NAMES = ("fp16", "float16", "bf16", "bfloat16", "fp32", "float32")
# BytePS's names for settings, by codec.
_OTHER_KEYS = {"onebit": {"scaling": "scaled"}, "dither": {"k": "levels"}}
_COMMON_KEYS = ("ef", "momentum", "fp16")
# BytePS scripts pass these whatever the compressor, which ignores those it has no use for.
_BYTEPS_KEYS = ("k", "scaling", "partition", "normalize")
_NAME_AND_SETTINGS = re.compile(r"([^:(]*)(?::(.*)|\((.*)\))?", re.DOTALL)
# As `repr` writes them.
_WRAPPER = re.compile(
    r"error[ _-]?feedback\s*\((?P<fed_back>.*)\)"
    r"|nesterov\s*\((?P<inner>.*?)(,(\s*momentum\s*=)?(?P<momentum>[^,()=]*))?\)",
    re.IGNORECASE | re.DOTALL,
)


class Spelled(NamedTuple):
    """A codec, and what is to stand around it, innermost first: "ef", or a momentum or None."""

    codec: Codec
    wrappers: tuple[Literal["ef"] | float | None, ...] = ()


def read(spec: object) -> Spelled:
    """What a string or a dict says."""
    if isinstance(spec, str | Trickle):
        return _from_text(str(spec))
    if isinstance(spec, Mapping):
        settings = _by_plain_key(spec.items())
        if "name" in settings:
            return _build(settings.pop("name"), settings, is_byteps=False)
        if "compressor" not in settings and (stray := set(settings) - {"fp16"}):
            raise ValueError(
                f"settings {sorted(stray)} need a codec: add 'name', or 'compressor' as in BytePS, "
                f"with one of {', '.join(REGISTRY)}"
            )
        return _build(settings.pop("compressor", None) or "none", settings, is_byteps=True)
    hint = f"; call it, as in {spec.__name__}(...)" if isinstance(spec, type) else ""
    raise TypeError(f"expected a codec, a string or a dict, not {spec!r}{hint}")


def _from_text(text: str) -> Spelled:
    if len(text) > _LONGEST:
        raise ValueError(f"a codec string has at most {_LONGEST} characters, not {len(text)}")
    if wrapper := _WRAPPER.fullmatch(text.strip()):
        if wrapper["fed_back"] is not None:
            codec, inner = _from_text(wrapper["fed_back"])
            return Spelled(codec, (*inner, "ef"))
        (codec, inner), momentum = _from_text(wrapper["inner"]), wrapper["momentum"]
        is_given = plain_word(momentum) != "none"
        return Spelled(codec, (*inner, momentum_setting(momentum) if is_given else None))
    parts = _NAME_AND_SETTINGS.fullmatch(text.strip())
    if parts is None or "=" in parts[1]:
        raise ValueError(f"expected a codec such as 'rotated:bits=2', not {text!r}")
    return _build(parts[1], _settings_in(parts, lambda: _codec_class(parts[1])), is_byteps=False)


def read_trickle(spec: object) -> Trickle | None:
    """The Trickle that an object, a string or a dict names, if it names one."""
    if isinstance(spec, Trickle):
        return spec
    parts = _NAME_AND_SETTINGS.fullmatch(spec.strip()) if isinstance(spec, str) else None
    if parts and plain_word(parts[1]) == Trickle.name:
        settings = _settings_in(parts, lambda: Trickle)
    else:
        settings = _by_plain_key(spec.items()) if isinstance(spec, Mapping) else {}
        if plain_word(settings.pop("name", None)) != Trickle.name:
            return None
    valid = [field.name for field in dataclasses.fields(Trickle)]
    if unknown := sorted(settings.keys() - valid):
        raise ValueError(
            f"trickle has no setting {unknown[0]!r}; its settings are {', '.join(valid)}"
        )
    return Trickle(**{key: each for key, each in settings.items() if plain_word(each) != "none"})


def _settings_in(parts: re.Match[str], kind: Callable[[], Any]) -> dict[str, Any]:
    """The first may lack its name, and is then the first setting of that `kind`."""
    items = [item for item in (parts[2] or parts[3] or "").split(",") if item.strip()]
    pairs: list[tuple[str, str]] = []
    for item in items:
        key, equals, value = item.partition("=")
        if not equals and pairs:
            raise ValueError(f"expected name=value in {parts.string!r}, not {item.strip()!r}")
        pairs.append((key, value.strip()) if equals else (_first_setting(kind()), key.strip()))
    return _by_plain_key(pairs)


def _by_plain_key(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    settings = {}
    for key, value in pairs:
        if plain_word(key) in settings:
            raise ValueError(f"the setting {plain_word(key)!r} is given twice")
        settings[plain_word(key)] = value
    return settings


def _codec_class(name: object) -> type[Codec]:
    if plain_word(name) in MODES:
        raise ValueError(f"{name!r} is for register alone, and has no settings; name a codec here")
    if plain_word(name) == Trickle.name:
        raise ValueError("Trickle is a way to train, and for register alone; name a codec here")
    return REGISTRY[choice("the codec", _OTHER_NAMES.get(plain_word(name), name), REGISTRY)]


def _first_setting(kind: Any) -> str:
    fields = dataclasses.fields(kind)
    return next((field.name for field in fields if not field.kw_only), "value")


def _build(name: object, given: dict[str, Any], is_byteps: bool) -> Spelled:
    if plain_word(name) in _FLOAT_NAMES:
        name, given = "cast", {"dtype": name} | given
    cls = _codec_class(name)
    fields = {field.name: field for field in dataclasses.fields(cls)}
    other_keys = _OTHER_KEYS.get(cls.name, {})
    settings = _by_plain_key(
        (other_keys.get(key, key), value)
        for key, value in given.items()
        if plain_word(value) != "none"
    )
    for key in settings:
        if key not in (*fields, *_COMMON_KEYS, *(_BYTEPS_KEYS if is_byteps else ())):
            valid = ", ".join(sorted((*fields, *other_keys, *_COMMON_KEYS)))
            raise ValueError(f"{cls.name} has no setting {key!r}; its settings are {valid}")
    if is_byteps and "scaled" in fields:
        settings.setdefault("scaled", False)
    if is_byteps and "k" in fields and "k" in settings:
        k = number("k", settings["k"])
        if 1 <= k < math.inf:
            settings["k"] = int(k)  # BytePS truncates a count, and reads 1.0 as one
    half = flag("fp16", settings.get("fp16", False))
    if half and "dtype" in fields:
        settings.setdefault("dtype", "float16")
    for key, field in fields.items():
        if field.default is dataclasses.MISSING and key not in settings:
            spelled = {ours: theirs for theirs, ours in other_keys.items() if is_byteps}
            raise ValueError(f"{cls.name} needs the setting {spelled.get(key, key)!r}")
    built = cls(**{key: value for key, value in settings.items() if key in fields})
    codec = Cast("float16") if half and cls is Uncompressed else built
    return Spelled(codec, (*_feedback(settings.get("ef")), *_momentum(settings.get("momentum"))))


def _feedback(setting: object) -> list[Literal["ef"]]:
    if plain_word(setting) in _OFF:
        return []
    choice("ef", setting, ("vanilla", "true", "yes", "on", "1", "off"))
    return ["ef"]


def _momentum(setting: object) -> list[float | None]:
    if plain_word(setting) in _OFF:
        return []
    try:
        return [None if plain_word(setting) == "nesterov" else momentum_setting(setting)]
    except ValueError:
        raise ValueError(
            f"momentum must be 'nesterov' or a number from 0 to below 1, not {setting!r}"
        ) from None
