"""Model sizes, times and link speeds, as people type and read them.

No library of units fits: here `B` is a billion or a byte, and `1gb` must be refused, not guessed.
"""

import functools
import re
import unicodedata
from collections.abc import Mapping

_QUANTITY = re.compile(r"\+?([\d.][\d.,_ ]*?(?:[eE][+-]?\d+)?) ?([^\W\d_].*)?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,_ ])\d{3}(\1\d{3})*(\.\d+)?")

_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_WORDS = {"kilo": "k", "mega": "m", "giga": "g", "tera": "t"}
_COUNTS = _PREFIXES | {"b": 1e9, "bn": 1e9, "thousand": 1e3, "million": 1e6, "billion": 1e9}
_COUNTS["trillion"] = 1e12
_SECONDS = {
    name: seconds
    for names, seconds in (
        ("us μs usec microsecond", 1e-6),
        ("ms msec millisecond", 1e-3),
        ("s sec second", 1.0),
        ("min minute", 60.0),
    )
    for name in names.split()
}
_LINK = re.compile(
    rf"(?P<prefix>{'|'.join(_WORDS)}|[kmgt]?)(?P<binary>(?<=[kmgt])i)? ?"
    r"(?P<unit>bits?|bytes?|be?)(?P<rate>ps| ?(?:/|per) ?s(?:ec(?:ond)?)?)?",
    re.IGNORECASE,
)


def parameter_count(text: str) -> int:
    """Read `1.3B`, `350M`, `7 billion`, `1.2e9` or `124,439,808`."""
    number, unit = _split(text, "350M or 1.3B")
    name = re.sub(r" ?param(eter)?s?$", "", unit.lower())
    if re.fullmatch(r"[kmgt]i?b(ytes?)?", name):
        raise ValueError(f"{text!r} is a size in bytes; give the number of parameters, as in 350M")
    if not name and number < 1000:
        raise ValueError(f"{text!r} has no unit; write {number:g}M or {number:g}B, say")
    number *= _look_up(name, _COUNTS, text, "350M or 1.3B")
    return round(_within(number, 1e3, 1e15, text, "a thousand to 1000T parameters"))


def count(text: str) -> int:
    """Read `768`, `50k` or `50,257`."""
    number, unit = _split(text, "768 or 50k")
    number *= _look_up(unit.lower(), _COUNTS, text, "768 or 50k")
    return round(_within(number, 1, 1e15, text, "1 to 1000T"))


def seconds(text: str) -> float:
    """Read `250ms`, `1.2 s`, or a progress bar's `1.2s/it` or `4 it/s`."""
    number, unit = _split(text, "250ms or 1.2s")
    name = re.sub(r" ?(/|\bper\b) ?", "/", unit.lower())
    if not name:
        raise ValueError(f"{text!r} has no unit; write {number:g}ms or {number:g}s")
    if re.fullmatch(r"(it|steps?)/s(ec(ond)?)?", name):
        time = 1 / number
    else:
        name = re.sub(r"/(it|step)$|(?<=[cdne])s\b", "", name)
        time = number * _look_up(name, _SECONDS, text, "250ms or 1.2s")
    return _within(time, 1e-6, 1e6, text, "a microsecond to a million seconds")


def round_trip(text: str) -> float:
    """Read `50ms`, or `0`."""
    if re.fullmatch(r"0+([.,]0*)? ?([m\u00b5\u03bcu]?s)?", text.strip().lower()):
        return 0.0
    return _within(seconds(text), 0, 60, text, "0 to 60 seconds")


def bits_per_second(text: str) -> float:
    """Read `1Gbit`, `100 Mbps`, `10GbE` or `125MB/s`."""
    number, unit = _split(text, "1Gbit, 100 Mbps or 125MB/s")
    if unit.lower().removesuffix("/s") in _PREFIXES:
        raise _ambiguous(text, number, unit.upper().removesuffix("/S") or "M")
    if not (match := _LINK.fullmatch(unit)):
        raise ValueError(f"cannot read {text!r}; write it like 1Gbit, 100 Mbps or 125MB/s")
    prefix = match["prefix"].lower()[:1]
    if (bits := _bits_in(match)) is None:
        raise _ambiguous(text, number, prefix.upper())
    scale = 1024 ** list(_PREFIXES).index(prefix) if match["binary"] else _PREFIXES[prefix]
    return _within(number * scale * bits, 1e3, 1e15, text, "1 kbit/s to 1000 Tbit/s")


def _bits_in(link: re.Match[str]) -> int | None:
    """The case of a lone `b` tells bits from bytes only if the writer minded case."""
    unit, rate = link["unit"], link["rate"] or ""
    if len(unit) > 1:
        return 8 if unit.lower().startswith("byte") else 1
    if unit == "b":
        return 1 if rate == "ps" or (rate and not link["prefix"].islower()) else None
    return 8 if rate.islower() else None


def _ambiguous(text: str, number: float, prefix: str) -> ValueError:
    options = f"{number:g}{prefix}bit or {number:g}{prefix}B/s"
    return ValueError(f"{text!r} could be bits or bytes; write {options}")


def _split(text: str, examples: str) -> tuple[float, str]:
    """The number, which is positive, and the unit."""
    tidy = " ".join(unicodedata.normalize("NFKC", text).split())
    if not (match := _QUANTITY.fullmatch(tidy)):
        raise ValueError(f"cannot read {text!r}; write a positive amount like {examples}")
    digits, unit = match[1], match[2] or ""
    if unit and re.fullmatch(r"[1-9]\d{0,2},\d{3}", digits):
        options = f"{digits.replace(',', '')} or {digits.replace(',', '.')}"
        raise ValueError(f"the comma in {text!r} is ambiguous; write {options}")
    if grouped := _GROUPED.fullmatch(digits):
        digits = digits.replace(grouped[1], "")
    try:
        number = float(digits.replace(",", "."))
    except ValueError:
        raise ValueError(f"cannot read {text!r}; write it like {examples}") from None
    if not number:
        raise ValueError(f"{text!r} must be more than zero")
    return number, unit


def _look_up(name: str, units: Mapping[str, float], text: str, examples: str) -> float:
    if name not in units:
        raise ValueError(f"cannot read the unit of {text!r}; write it like {examples}")
    return units[name]


def _within(value: float, least: float, most: float, text: str, limits: str) -> float:
    if not least <= value <= most:
        raise ValueError(f"{text!r} is outside the range of {limits}")
    return value


def show(value: float, units: Mapping[str, float]) -> str:
    """Three digits in the largest of `units` that fits; they are in rising order."""
    rounded = float(f"{value:.3g}")
    fitting = [name for name, size in units.items() if size <= rounded] or list(units)[:1]
    return f"{rounded / units[fitting[-1]]:g}{fitting[-1]}"


show_count = functools.partial(show, units={"k": 1e3, "M": 1e6, "B": 1e9, "T": 1e12})
show_time = functools.partial(show, units={" ms": 1e-3, " s": 1})
show_bytes = functools.partial(show, units={" kB": 1e3, " MB": 1e6, " GB": 1e9, " TB": 1e12})
show_speed = functools.partial(show, units={" kbit/s": 1e3, " Mbit/s": 1e6, " Gbit/s": 1e9})
