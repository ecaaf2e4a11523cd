"""Mutated packets: each gives an array or `DecodeError`.

Lengths and checksums are repaired, and so is the payload's size after most changes to the header.
Otherwise few mutations would reach a kernel.
"""

import contextlib
import dataclasses
import math
import struct

import numpy as np
import xxhash
from support.codecs import ERROR_BOUNDS, FLOATS, INTEGERS, MAIN_CODECS, normal

import thinwire as tw
from fuzz.codec_strings import stored_form, with_another_setting
from thinwire.codecs import wire

MAX_VALUES = 2**20

_DTYPES = [*FLOATS, *INTEGERS, np.dtype(bool)]
# By how often each is drawn. The last but one takes several tasks, and the last two threads.
_SHAPES = {(): 30, (0, 3): 30, (7,): 100, (256,): 100, (9, 35): 400, (700, 1): 100}
_SHAPES |= {(3, 5, 70): 200, (1100, 33): 20, (600, 1000): 0.3}
_EXTENTS = [0, 1, 2, 31, 32, 255, 256, 257, 16383, 16384, 16385, 2**31, 2**48, 2**63, 2**64 - 1]
_FILLERS = [b"\0", b"\xff", b"\x7f", b"\x80", b"\0\0\x80\x7f", b"\xff\xff\x7f\x7f", b"9"]


@dataclasses.dataclass
class _Parts:
    codec: object
    dtype: np.dtype
    shape: tuple
    seed: int
    payload: bytearray

    def body(self):
        """The packet as the wire format specifies it, but for its length and checksum."""
        name = str(self.codec).encode()[:255]
        counts = (_DTYPES.index(self.dtype), len(self.shape), len(name))
        numbers = struct.pack(f"<4B{2 + len(self.shape)}Q", 1, *counts, 0, self.seed, *self.shape)
        return bytearray(b"TWIR" + numbers + name + self.payload)


def with_length_and_checksum(body):
    body[8:16] = struct.pack("<Q", len(body) + 8)
    return bytes(body) + struct.pack("<Q", xxhash.xxh3_64_intdigest(body))


def damage(data, draw, resizes):
    """Change a few bytes in place, most often near either end, where sizes and masks are."""
    near = draw.randrange(min(len(data), draw.choice((8, 80, len(data)))))
    at = draw.choice((near, near, len(data) - 1 - near))
    length = min(draw.choice((1, 1, 2, 4, 8, 64, len(data))), len(data) - at)
    kind = draw.randrange(4)
    if kind == 0:
        data[at] ^= 1 << draw.randrange(8)
    elif kind == 1:  # keeps the number of set bits, which positions' checks count
        other = draw.randrange(len(data))
        data[at], data[other] = data[other], data[at]
    else:
        new = draw.randbytes(length + 1) if kind == 2 else draw.choice(_FILLERS) * (length + 1)
        data[at : at + length] = new[: length + (draw.randint(-1, 1) if resizes else 0)]


def _another_shape(parts, draw):
    shape, count = list(parts.shape), math.prod(parts.shape)
    extents = (draw.choice(_EXTENTS), draw.getrandbits(draw.randint(1, 11)), count + 1, count - 1)
    at = draw.randint(0, len(shape))
    new = draw.choice(([], [1] * draw.randint(1, 66), *([each % 2**64] for each in extents)))
    shape[at : at + draw.choice((0, 1, len(shape)))] = new
    parts.shape = tuple(shape)


def _another_dtype(parts, draw):
    parts.dtype = draw.choice(parts.codec.dtypes if draw.random() < 0.9 else _DTYPES)


def _another_setting(parts, draw):
    for _ in range(5):  # most are invalid, and would stop at the parser
        text = with_another_setting(parts.codec, draw)
        with contextlib.suppress(ValueError):
            parts.codec = stored_form(tw.codec(text))
            return
    parts.codec = text


def _fit_payload(parts, draw):
    """Give the payload the length that the header now calls for, if it calls for any."""
    if isinstance(parts.codec, str) or math.prod(filter(None, parts.shape)) > MAX_VALUES:
        return
    if parts.dtype in parts.codec.dtypes:
        nbytes = wire.format_of(parts.codec, parts.dtype, parts.shape).layout.nbytes
        parts.payload = parts.payload[:nbytes] + draw.randbytes(max(nbytes - len(parts.payload), 0))


def _mutated(packet, header_changes, draw):
    seed = draw.choice((packet.seed, 2**64 - 1, draw.getrandbits(64)))
    parts = _Parts(packet.codec, packet.dtype, packet.shape, seed, bytearray(packet.payload))
    changes = [change for change in header_changes if draw.random() < 0.35]
    for change in changes:
        change(parts, draw)
    if changes and draw.random() < 0.95:
        _fit_payload(parts, draw)
    for _ in range(draw.randint(0 if changes else 1, 3) if parts.payload else 0):
        damage(parts.payload, draw, resizes=False)
    body = parts.body()
    if draw.random() < 0.15:
        damage(body, draw, resizes=True)
    return with_length_and_checksum(body)


def _original(codec, shape):
    x = normal(shape)
    if len(shape) > 1:
        x[::3] = 0  # for masks of zero rows
    return tw.encode(x, codec, 0)


def packets(quick):
    header_changes = [_another_shape] + ([] if quick else [_another_dtype, _another_setting])
    # Every codec is drawn equally often, however many of its settings are listed.
    originals = {}
    for codec in MAIN_CODECS if quick else ERROR_BOUNDS:
        by_shape = [_original(codec, shape) for shape in _SHAPES]
        originals.setdefault(codec.name, []).append(by_shape)
    names = list(originals)

    def try_case(draw):
        name = draw.choice(names)
        [packet] = draw.choices(draw.choice(originals[name]), _SHAPES.values())
        stored = _mutated(packet, header_changes, draw)
        try:
            result = tw.decode(stored, max_values=MAX_VALUES)
        except tw.DecodeError as error:
            message = str(error)
        else:
            assert result.dtype == _DTYPES[stored[5]]
            assert result.shape == struct.unpack_from(f"<{stored[6]}Q", stored, 24)
            # A value that was not written would show whatever the memory held before.
            opposite = np.invert(result.reshape(-1).view(np.uint8)).view(result.dtype)
            again = tw.decode(stored, opposite.reshape(result.shape), max_values=MAX_VALUES)
            assert again.tobytes() == result.tobytes()
            return f"{name}: decoded"
        assert message.isprintable(), "a sender must not be able to forge lines in a log"
        return f"{name}: refused"

    return try_case
