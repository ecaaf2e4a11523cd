"""Mutated packets of whole models: each gives a model, or `DecodeError` and no change to `out`."""

import copy

from support.models import assert_same, leaves, nested, opened, sealed

import thinwire as tw
from fuzz.packets import MAX_VALUES, damage, with_length_and_checksum

_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2,
    40,
    2**31,
    2**64,
    0.5,
    "",
    "tensor",
    "number",
    "float64",
    "bool",
]
_VALUES += [
    "dict",
    "ordered",
    "list",
    "\n\x1b[2J\ud800",
    "{}",
    [],
    {},
    [0],
    [[]],
    [40, 50],
    [1] * 65,
]


def _without_numbers(step):
    return {name: each for name, each in nested(step).items() if name != "numbers"}


def _change_outline(node, draw):
    at = draw.randrange(len(node))
    if isinstance(node[at], list) and node[at] and draw.random() < 0.85:
        _change_outline(node[at], draw)
    elif draw.random() < 0.2:
        node[at : at + 1] = [node[at]] * draw.choice((0, 2))
    else:
        node[at] = copy.deepcopy(draw.choice(_VALUES))


def models(quick):
    codecs = ["exact", "topk:k=0.1"] + ([] if quick else ["rotated:bits=4", "onebit"])
    originals = [
        opened(bytes(tw.encode(_without_numbers(1), codec, 0, base=base)))
        for codec in codecs
        for base in (None, _without_numbers(0))
    ]

    def try_case(draw):
        outline, index, payload, *rest = copy.deepcopy(draw.choice(originals))
        index, payload = bytearray(index), bytearray(payload)
        part = draw.choice(("outline", "index", "payload", "payload", "frame"))
        for _ in range(draw.randint(1, 3)):
            if part == "outline" and outline:
                _change_outline(outline, draw)
            elif part in ("index", "payload"):
                damage(index if part == "index" else payload, draw, resizes=False)
        stored = sealed(outline, bytes(index), bytes(payload), *rest)
        if part == "frame":
            damage(body := bytearray(stored[:-8]), draw, resizes=True)
            stored = with_length_and_checksum(body)
        base = _without_numbers(0)
        try:
            result = tw.decode(stored, base=base, max_values=MAX_VALUES)
        except tw.DecodeError as error:
            assert str(error).isprintable(), "a sender must not be able to forge lines in a log"  # noqa: PT017
            assert_same(base, _without_numbers(0))
            return f"{part}: refused"
        if part == "payload":  # in place it must give the same
            assert_same(tw.decode(stored, base, base=base), result)
        assert all(hasattr(each, "real") for _, each in leaves(result))
        return f"{part}: decoded"

    return try_case
