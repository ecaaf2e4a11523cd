"""Whole models for tests, and a slow reader of their packets, written from docs/wire-format.md."""

import json
import struct
import zlib
from collections.abc import Mapping

import ml_dtypes
import numpy as np
import xxhash
from support.codecs import normal
from support.specification import GAMMA, MASK, mix


def nested(step=0):
    """One of everything, from exact arithmetic. Each `step` changes it a little."""
    matrix = (np.arange(40 * 50) ** 2 * 7919 % 201 / 64 - 1.5).reshape(40, 50)
    moved = matrix + step * (np.arange(2000) % 97 == 0).reshape(40, 50) / 64
    weight = moved.astype(np.float32)
    return {
        "layer": {"weight": weight, "variance": abs(moved[0]).astype(np.float16), 7: None},
        "half": moved.astype(ml_dtypes.bfloat16),
        "tied": weight,
        "more": [np.arange(3) + 2**60 + step, (matrix[1] > step, "text", np.zeros((0, 3)))],
        "numbers": (step, 0.1, True, 1j, np.float32(2)),
        "frozen": matrix.T.astype(np.float32),
    }


def stepped(old, share, seed=0):
    """`old` with that share of its values moved, most by one unit of their last place."""
    draw, lanes = np.random.default_rng(seed), old.view(f"u{min(old.itemsize, 4)}")
    steps = draw.zipf(2.5, lanes.shape) * draw.choice([-1, 1], lanes.shape)
    return (lanes + (steps * (draw.random(lanes.shape) < share)).astype(lanes.dtype)).view(
        old.dtype
    )


def layers(seed, count=3):
    return {
        f"{i}.{name}": normal(shape, seed=seed * 99 + i)
        for i in range(count)
        for name, shape in (("weight", (48, 64)), ("bias", 48))
    }


def leaves(tree, path=()):
    if isinstance(tree, Mapping | list | tuple):
        for key, each in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(each, (*path, key))
    elif tree is not None and not isinstance(tree, str):
        yield path, tree


def assert_same(actual, expected):
    """In nesting, order, types and bits."""
    assert type(actual) is type(expected)
    if isinstance(expected, Mapping):
        assert [*actual] == [*expected]
        assert_same([*actual.values()], [*expected.values()])
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif hasattr(expected, "dtype"):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert _bytes(actual) == _bytes(expected)
    else:
        assert actual == expected


def _bytes(array):
    if not hasattr(array, "is_cpu"):
        return np.asarray(array).tobytes()
    import torch

    copy = torch.empty(array.shape, dtype=array.dtype).copy_(array.detach())
    return copy.view(-1).view(torch.uint8).numpy().tobytes()


def sealed(outline, index, payload, codec=b"none", digests=None, seed=0):
    parts = [
        each if type(each) is bytes else zlib.compress(json.dumps(each).encode())
        for each in [outline]
    ]
    parts.append(zlib.compress(index))
    rest = (
        struct.pack("<3Q2I", *digests or (0, 0, 0), *map(len, parts))
        + codec
        + b"".join(parts)
        + payload
    )
    body = (
        struct.pack("<4s4B2Q", b"TWIR", 2, bool(digests), 0, len(codec), 32 + len(rest), seed)
        + rest
    )
    return body + struct.pack("<Q", xxhash.xxh3_64_intdigest(body))


def opened(stored):
    """The arguments of `sealed`."""
    _, _, has_base, _, name, _, seed, *digests, outline, index = struct.unpack_from(
        "<4s4B5Q2I", stored
    )
    ends = np.cumsum([56, name, outline, index]).tolist()
    codec, outline, index, payload = (
        stored[a:b] for a, b in zip(ends, [*ends[1:], -8], strict=True)
    )
    return [
        json.loads(zlib.decompress(outline)),
        zlib.decompress(index),
        payload,
        codec,
        has_base and digests,
        seed,
    ]


def digest_of(arrays):
    total = 0
    for path, array in arrays:
        text = json.dumps([path, array.dtype.name, array.shape], separators=(",", ":"))
        key, data = xxhash.xxh3_64_intdigest(text.encode()), array.tobytes()
        words = np.frombuffer(data + bytes(-len(data) % 256), "<u8").tolist()
        total += sum(mix(word + key + i * GAMMA) for i, word in enumerate(words))
    return total & MASK


def patched(stored, base):
    """The arrays of an exact difference, by their paths. All three digests are checked."""
    (_, forms), index, payload, _, digests, _ = opened(stored)
    pairs = zip(leaves(base), forms, strict=True)
    old = [(path, np.array(each, order="C")) for (path, each), form in pairs if type(form) is list]
    new, witness = [(path, each.copy()) for path, each in old], b""
    lengths = iter(np.frombuffer(index[len(old) :], "<u4").tolist())
    for _, array in sorted(new, key=lambda pair: min(pair[1].itemsize, 4)):
        width = min(array.itemsize, 4)
        for at in range(0, array.nbytes, 2**16):
            block = array.reshape(-1).view(np.uint8)[at : at + 2**16].view(f"<u{width}")
            length = next(lengths)
            code, payload = payload[:length], payload[length:]
            first = 0 if length in (0, block.nbytes) else int.from_bytes(code[2:4], "little")
            witness += block[first].tobytes() * (4 // width) * (length > 0)
            if length == block.nbytes:
                block[:] = np.frombuffer(code, block.dtype)
            elif length:
                _change(block, code)
    assert digests == [digest_of(old), digest_of(new), xxhash.xxh3_64_intdigest(witness)]
    return dict(new)


def _change(block, code):
    count, at, gap_order, step_order = struct.unpack_from("<2H2B", code)
    bits = iter(np.unpackbits(np.frombuffer(code[6:], np.uint8), bitorder="little").tolist())

    def number(order):
        length = order
        while not next(bits):
            length += 1
        return sum(next(bits) << i for i in range(length)) + 2**length - 2**order

    for i in range(count + 1):
        at += i and number(gap_order) + 1
        step = number(step_order)
        block[at] = (int(block[at]) + (step // 2 + 1) * (-1) ** step) % 256**block.itemsize
