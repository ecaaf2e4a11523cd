"""Packets, and the bytes that store them. docs/wire-format.md is the specification."""

import functools
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from thinwire._kernels.devices import HOST
from thinwire._kernels.dtypes import BOOL, BYTE, FLOATS, INTEGERS, Buffer, DType
from thinwire._kernels.layout import Layout, row_length, segment_table
from thinwire.arrays.joining import joined
from thinwire.codecs import parse
from thinwire.codecs.base import Codec
from thinwire.codecs.settings import number
from thinwire.errors import DecodeError

MAX_VALUES = 2**30

_MAGIC, _VERSION, MODEL_VERSION = b"TWIR", 1, 2
_MODEL_START = _MAGIC + bytes([MODEL_VERSION])
# magic, version, dtype, axes, length of the codec's name, length of the packet, seed
_HEADER = struct.Struct("<4sBBBBQQ")
_CHECKSUM = struct.Struct("<Q")
HEADER_BYTES, FRAME_BYTES = _HEADER.size, _HEADER.size + _CHECKSUM.size
_DTYPES = (*FLOATS, *INTEGERS, BOOL)  # by their stored codes, so new ones go last
MAX_AXES = 64
ADDRESSABLE_VALUES = 2**48  # keeps every size in bits well inside int64


class Format(NamedTuple):
    """All that follows from a codec, a dtype and a shape."""

    layout: Layout
    description: bytes  # the shape and the codec, as stored


@functools.lru_cache(maxsize=1024)
def format_of(codec: Codec, dtype: DType, shape: tuple[int, ...]) -> Format:
    count, row = math.prod(shape), row_length(shape) if codec.masks_packets else 0
    segments = segment_table([(0, count, 0, 0, count, row)] if count else [])
    segments["nbytes"] = codec.sizes(segments, dtype)
    description = struct.pack(f"<{len(shape)}Q", *shape) + str(codec).encode("ascii")
    return Format(Layout(segments, dtype), description)


@dataclass(slots=True, eq=False)
class Packet:
    """An encoded array. `bytes(packet)` can be stored or sent, and `decode` takes either."""

    codec: Codec
    dtype: DType
    shape: tuple[int, ...]
    seed: int
    payload: Buffer = field(repr=False)
    device: Any = None  # of the tensor that was encoded; None for a NumPy array

    @property
    def nbytes(self) -> int:
        """The length of `bytes(self)`."""
        description = format_of(self.codec, self.dtype, self.shape).description
        return FRAME_BYTES + len(description) + len(self.payload)

    def __bytes__(self) -> bytes:
        description, axes = format_of(self.codec, self.dtype, self.shape)[1], len(self.shape)
        counts = (_VERSION, _DTYPES.index(self.dtype), axes, len(description) - 8 * axes)
        return framed(counts, self.seed, [description, HOST.put(self.payload).data])


def framed(counts: Sequence[int], seed: int, parts: Sequence[Any]) -> bytes:
    """`counts` are the version, and the header's next three bytes."""
    head = _HEADER.pack(_MAGIC, *counts, FRAME_BYTES + sum(map(len, parts)), seed)
    checksum = xxhash.xxh3_64(head)
    for part in parts:
        checksum.update(part)
    return joined((head, *parts, _CHECKSUM.pack(checksum.intdigest())))


def blank(codec: Codec, dtype: DType, shape: tuple[int, ...], seed: int) -> Packet:
    """A packet whose payload is yet to be received."""
    payload = np.empty(format_of(codec, dtype, shape).layout.nbytes, BYTE)
    return Packet(codec, dtype, shape, seed, payload)


def receive(stream: BinaryIO) -> bytes:
    """The rest of a stream. One that is no packet, however long, is refused by its first bytes."""
    start = stream.read(len(_MAGIC) + 1)
    check_start(memoryview(start))
    return start + stream.read()


def read(stored: Any, max_values: int | None = MAX_VALUES, *, checks: bool = True) -> Packet:
    """Check stored bytes in full, and return the packet; its payload shares their memory.

    Without `checks`, of the payload only the length is checked, so no kernel runs.
    """
    limit = limit_of(max_values)
    data, (dtype_code, axes, name_length), seed = unframed(as_bytes(stored))
    if axes > MAX_AXES or (payload_at := 8 * axes + name_length) > len(data):
        raise DecodeError(f"the header is malformed: {axes} axes, a {name_length}-byte codec name")
    codec, dtype, shape = _described(dtype_code, axes, data[:payload_at].tobytes(), limit)
    packet = Packet(codec, dtype, shape, seed, payload := np.frombuffer(data[payload_at:], BYTE))
    check_length(packet, layout := format_of(codec, dtype, shape).layout)
    if checks:
        codec.check(payload, layout)
    return packet


def check_length(packet: Packet, layout: Layout) -> None:
    if len(packet.payload) != layout.nbytes:
        raise DecodeError(
            f"the payload has {len(packet.payload)} bytes, but {packet.codec} with shape "
            f"{packet.shape} takes {layout.nbytes}"
        )


@functools.lru_cache(maxsize=1024)
def _described(
    dtype_code: int, axes: int, description: bytes, limit: float
) -> tuple[Codec, DType, tuple[int, ...]]:
    if dtype_code >= len(_DTYPES):
        raise DecodeError(f"unknown dtype code {dtype_code}")
    dtype, codec = _DTYPES[dtype_code], read_codec(description[8 * axes :])
    if dtype not in codec.dtypes:
        raise DecodeError(f"{codec.name} does not encode {dtype}")
    shape = struct.unpack_from(f"<{axes}Q", description)
    if math.prod(filter(None, shape)) > ADDRESSABLE_VALUES:
        raise DecodeError(f"the packet claims shape {shape}, past the limit of any array")
    check_count(shape, math.prod(shape), limit)
    return codec, dtype, shape


def limit_of(max_values: int | None) -> float:
    if max_values is MAX_VALUES:
        return MAX_VALUES
    limit = math.inf if max_values is None else number("max_values", max_values)
    if not limit >= 0:
        raise ValueError(f"max_values must be at least 0, or None for no limit, not {max_values}")
    return limit


def check_count(claim: tuple[int, ...] | str, count: int, limit: float) -> None:
    if count > limit:
        raise DecodeError(
            f"the packet claims {claim if type(claim) is str else f'shape {claim}'}, past the "
            f"limit of {int(limit):,} values; raise max_values= if you trust it"
        )


def holds_model(stored: Any) -> bool:
    """By its first bytes, unless it is an array's packet."""
    if type(stored) is bytes:
        return stored.startswith(_MODEL_START)
    return not isinstance(stored, Packet) and as_bytes(stored)[:5] == _MODEL_START


def as_bytes(stored: Any) -> memoryview:
    try:
        data = memoryview(stored)
    except TypeError:
        raise TypeError(f"expected a packet or its bytes, not {type(stored).__name__}") from None
    return data.cast("B") if data.c_contiguous else memoryview(data.tobytes())


def check_start(data: memoryview | bytes) -> None:
    if data[:4] != _MAGIC[: len(data)]:
        raise DecodeError(f"not a thinwire packet: it begins with {bytes(data[:4])!r}")
    if len(data) > 4 and data[4] not in (_VERSION, MODEL_VERSION):
        advice = "it needs a newer thinwire" if data[4] else "it is corrupted"
        raise DecodeError(f"the packet has format version {data[4]}: {advice}")


def unframed(data: memoryview) -> tuple[memoryview, list[int], int]:
    """Undo `framed`: all the parts, the three bytes after the version, and the seed."""
    if len(data) < FRAME_BYTES:
        check_start(data)
        raise DecodeError(f"the packet is truncated: it has only {len(data)} bytes")
    magic, version, *counts, length, seed = _HEADER.unpack_from(data)
    if magic != _MAGIC or version != _VERSION:
        check_start(data)
    if len(data) != length:
        fault = "is truncated" if len(data) < length else "has trailing bytes"
        raise DecodeError(f"the packet {fault}: it has {len(data)} bytes, and claims {length}")
    end = length - _CHECKSUM.size
    if _CHECKSUM.unpack_from(data, end) != (xxhash.xxh3_64_intdigest(data[:end]),):
        raise DecodeError("the packet is corrupted: its checksum does not match")
    return data[_HEADER.size : end], counts, seed


@functools.lru_cache(maxsize=256)
def read_codec(name: bytes) -> Codec:
    try:
        stored = parse.read(name.decode("ascii")).codec
    except ValueError as error:
        raise DecodeError(f"unknown codec {name!r}: {error}") from None
    if str(stored).encode() != name:
        raise DecodeError(f"the codec {name!r} is not in its stored spelling")
    return stored
