"""Mutated codec strings and dicts: each gives a codec that packets can name, or `ValueError`."""

import dataclasses
import re

import numpy as np
from support.codecs import ERROR_BOUNDS

import thinwire as tw
from thinwire.codecs import wire
from thinwire.codecs.stateful import recipe_of

_SPELLINGS = [str(codec) for codec in ERROR_BOUNDS] + [
    "topk:k=1%,ef=vanilla,momentum=0.9,fp16=true",
    "randomk(k=8, unbiased=no, seed=3, dtype=bf16)",
    "1-bit:scaling=false,momentum=nesterov",
    "dithering:4",
    "Nesterov(ErrorFeedback(OneBit(scaled=True)), momentum=0.9)",
]
_WORDS = sorted({word for text in _SPELLINGS for word in re.findall(r"[a-z]\w*", text)})
_VALUES = sorted({value for text in _SPELLINGS for value in re.findall(r"=(\w+)", text)})
_EXTREMES = [
    *("-1", "1.0", "-0.0", "nan", "inf", "1e400", "5e-324", "0.9999999999999999", "1e-320%"),
    *("1_0", "0x10", "\N{SUPERSCRIPT TWO}", "\N{ARABIC-INDIC DIGIT THREE}", "9" * 400, "true"),
]
_MARKS = [*":=,()%.-_ '\"\n\0\\{}", "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}", "\ud800"]
_OBJECTS = [None, True, 10**400, 1j, b"4", [], [4], {}, np.ones(2), np.float16(2), float, object()]


def _any_value(draw):
    whole = draw.choice((draw.getrandbits(draw.randint(1, 16)), 2 ** draw.randint(0, 65)))
    fraction = draw.random() ** draw.choice((1, 4, 40))
    numbers = (whole, whole - 1, fraction, draw.choice(_EXTREMES))
    return str(draw.choice((draw.choice(numbers), draw.choice(_VALUES))))


def stored_form(codec):
    """The codec that a packet names: state leaves no trace there."""
    return recipe_of(codec).codec


def with_another_setting(codec, draw):
    """A string for `codec` with one setting changed, perhaps to something that it refuses."""
    settings = {field.name: getattr(codec, field.name) for field in dataclasses.fields(codec)}
    settings[draw.choice(list(settings))] = _any_value(draw)
    return f"{codec.name}:{','.join(f'{key}={value}' for key, value in settings.items())}"


def _mutated_text(text, draw):
    parts = re.findall(r"[\w.]+|.", text)
    for _ in range(draw.randint(0, 2)):
        at = draw.randint(0, len(parts))
        new = draw.choice(_WORDS), draw.choice(_MARKS), _any_value(draw), ""
        parts[at : at + draw.randint(0, 1)] = [draw.choice(new) * draw.choice((1, 1, 1, 2, 300))]
    return "".join(parts)


def _as_dict(text, draw):
    spec = {draw.choice(("name", "compressor")): re.split("[:(]", text)[0]}
    spec |= re.findall(r"(\w+)=([^,)]*)", text)
    keys = (draw.choice(list(spec)), draw.choice(_WORDS), draw.choice((None, 4, b"k")))
    return spec | {draw.choice(keys): draw.choice((draw.choice(_OBJECTS), _any_value(draw)))}


def codec_strings(quick):
    codecs = list(ERROR_BOUNDS)

    def try_case(draw):
        texts = draw.choice(_SPELLINGS), with_another_setting(draw.choice(codecs), draw)
        spec = (_as_dict if draw.random() < 0.2 else _mutated_text)(draw.choice(texts), draw)
        try:
            codec = tw.codec(spec)
        except ValueError:
            return "refused"
        assert tw.codec(str(codec)) == codec, spec
        stored = stored_form(codec)
        packet = wire.blank(stored, np.dtype(np.float32), (3, 100), 0)
        assert wire.read(bytes(packet), None, checks=False).codec == stored, spec
        return "accepted"

    return try_case
