"""A model's packet, and the bytes that store it. docs/wire-format.md is the specification."""

import functools
import itertools
import struct
import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from thinwire._kernels.cpu.changes import HEADER
from thinwire._kernels.dtypes import BYTE, Array
from thinwire.codecs import wire
from thinwire.codecs.base import Codec
from thinwire.codecs.cast import Uncompressed
from thinwire.codecs.models.division import Division, division_of
from thinwire.codecs.models.outline import Outline, read_outline, unzipped
from thinwire.errors import DecodeError

_COUNTS = struct.Struct("<QQQII")  # the three digests; the bytes of the outline and of the index
_LENGTH = np.dtype("<u4")


class Digests(NamedTuple):
    base: int
    result: int  # or 0, if anything was lost
    witness: int  # of one changed value of the base in each block


@dataclass(eq=False, repr=False)
class ModelPacket:
    """An encoded model. `bytes(packet)` can be stored or sent, and `decode` takes either."""

    division: Division
    seed: int
    digests: Digests | None  # if it is a difference from a base
    lengths: Array  # of each block of the exact arrays; none without a base
    exact: Array
    lossy: Array
    devices: dict[int, Any] = field(default_factory=dict)  # of the arrays that were on a GPU

    @property
    def codec(self) -> Codec:
        """That of the arrays that are not exact."""
        return self.division.codec

    @functools.cached_property
    def _parts(self) -> list[Any]:
        outline = self.division.outline.stored
        index = zlib.compress(
            self.division.is_lossy.tobytes() + self.lengths.astype(_LENGTH).tobytes(), 1
        )
        counts = _COUNTS.pack(*self.digests or (0, 0, 0), len(outline), len(index))
        return [counts, str(self.codec).encode(), outline, index, self.exact, self.lossy]

    @property
    def nbytes(self) -> int:
        """The length of `bytes(self)`."""
        return wire.FRAME_BYTES + sum(map(len, self._parts))

    def __bytes__(self) -> bytes:
        counts = wire.MODEL_VERSION, self.digests is not None, 0, len(str(self.codec))
        return wire.framed(counts, self.seed, self._parts)

    def __repr__(self) -> str:
        arrays = len(self.division.outline.forms)
        return f"<ModelPacket of {arrays:,} arrays in {self.nbytes:,} bytes, under {self.codec}>"


def digests_in(packet: Any) -> Digests | None:
    """From the first bytes alone of what was stored."""
    if isinstance(packet, ModelPacket):
        return packet.digests
    data = b"" if isinstance(packet, wire.Packet) else wire.as_bytes(packet)
    if not wire.holds_model(data) or len(data) < wire.FRAME_BYTES + _COUNTS.size or not data[5]:
        return None
    return Digests(*_COUNTS.unpack_from(data, wire.HEADER_BYTES)[:3])


def read_frame(stored: Any, given_limit: float, like: Outline | None = None) -> ModelPacket:
    """Check all but the lossy payload's content; the packet shares the memory of `stored`.

    It may have `given_limit` values, or as many as the model that it should be `like`.
    """
    body, (has_base, unused, name_length), seed = wire.unframed(wire.as_bytes(stored))
    if has_base > 1 or unused or len(body) < _COUNTS.size:
        raise DecodeError("the header is malformed")
    *digests, outline_bytes, index_bytes = _COUNTS.unpack_from(body)
    ends = itertools.accumulate([_COUNTS.size, name_length, outline_bytes, index_bytes, len(body)])
    data = np.frombuffer(body, BYTE)
    name, zipped, index, payload = (data[start:end] for start, end in itertools.pairwise(ends))
    codec = wire.read_codec(name.tobytes())
    try:
        outline = read_outline(zipped.tobytes())
    except ValueError as error:
        raise DecodeError(f"the model's outline is malformed: {error}") from None
    limit = given_limit
    if like and outline.total > limit:  # arrays that are tied here may be apart there
        limit = max(limit, int(like.counts[like.array_of].sum()))
        if not given_limit and outline.total > limit:
            raise DecodeError("the packet is of another model: it has more values")
    wire.check_count(f"{outline.total:,} values", outline.total, limit)
    try:
        division, lengths = _read_index(index.tobytes(), outline, codec, bool(has_base))
    except ValueError as error:
        raise DecodeError(f"the model's index is malformed: {error}") from None
    exact_bytes = int(lengths.sum()) if has_base else division.exact_bytes
    if len(payload) != exact_bytes + division.lossy_bytes:
        expected = exact_bytes + division.lossy_bytes
        raise DecodeError(f"the payload has {len(payload)} bytes, but the model takes {expected}")
    exact, lossy = payload[:exact_bytes], payload[exact_bytes:]
    return ModelPacket(
        division, seed, Digests(*digests) if has_base else None, lengths, exact, lossy
    )


@functools.lru_cache(maxsize=4)
def _checked_division(outline: Outline, codec: Codec, is_lossy: bytes) -> tuple[Division, int]:
    """It, and the number of its exact blocks."""
    marks, allowed = np.frombuffer(is_lossy, BYTE), outline.compressible & (codec != Uncompressed())
    if len(marks) < len(allowed) or (marks > allowed).any():
        raise ValueError("it marks the wrong arrays as lossy")
    return division_of(outline, codec, is_lossy), int(outline.block_counts[marks == 0].sum())


def _read_index(
    stored: bytes, outline: Outline, codec: Codec, has_base: bool
) -> tuple[Division, Array]:
    arrays = len(outline.forms)
    index = unzipped(stored, arrays + 4 * int(outline.block_counts.sum()) * has_base)
    division, blocks = _checked_division(outline, codec, index[:arrays])
    if len(index) != arrays + 4 * blocks * has_base:
        raise ValueError("it has the wrong number of lengths")
    lengths = np.frombuffer(index, _LENGTH, offset=arrays).astype(np.int64)
    if has_base:
        sizes = division.exact_blocks.table["length"]
        if ((lengths > sizes) | ((lengths > 0) & (lengths < np.minimum(sizes, HEADER)))).any():
            raise ValueError("a block has an impossible length")
    return division, lengths
