"""Checking codec settings, which arrive as Python values or as typed text."""

import numbers
import re
from collections.abc import Collection

import numpy as np

_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


def plain_word(text: object) -> str:
    """`text` without the differences of case, spacing and punctuation that people type."""
    return re.sub(r"[\s_'\"-]", "", str(text)).lower()


def number(name: str, value: object) -> int | float:
    if isinstance(value, str):
        try:
            return int(value) if value.strip().isdecimal() else float(value)
        except ValueError:
            pass
    elif isinstance(value, numbers.Real) and not isinstance(value, bool | np.bool_):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise ValueError(f"{name} must be a number, not {value!r}")


def whole_setting(name: str, value: object, lowest: int, highest: int) -> int:
    parsed = number(name, value)
    if not lowest <= parsed <= highest or parsed != int(parsed):
        raise ValueError(f"{name} must be a whole number from {lowest} to {highest}, not {value!r}")
    return int(parsed)


def momentum_setting(value: object) -> float:
    if not 0 <= (parsed := number("momentum", value)) < 1:
        raise ValueError(f"momentum must be at least 0 and below 1, not {value!r}")
    return float(parsed)


def flag(name: str, value: object) -> bool:
    return _FLAGS[choice(name, value, _FLAGS)]


def choice[Choice: str](name: str, value: object, choices: Collection[Choice]) -> Choice:
    for option in choices:
        if plain_word(option) == plain_word(value):
            return option
    raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def float_name(name: str, value: object) -> str:
    """The name of a float type, given as a NumPy or torch dtype or in one of its spellings."""
    spellings = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32"}
    word = plain_word(getattr(value, "__name__", value)).removeprefix("torch.")
    return choice(name, spellings.get(word, word), ("float16", "bfloat16", "float32"))
