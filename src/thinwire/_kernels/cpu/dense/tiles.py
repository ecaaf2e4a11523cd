"""What dense codecs have in common. A codec's own kernel code handles just one tile.

A tile is 256 values, held as 16 vectors of 16 lanes. A segment's bytes are its norm if the codec
has one, its tiles, and its row mask if it keeps zero rows.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ml_dtypes import finfo

from thinwire._kernels.cpu.arrays.reduce_rules import rule_for
from thinwire._kernels.cpu.jit import Kernel, inline
from thinwire._kernels.cpu.mixing import GOLDEN_GAMMA, mix64
from thinwire._kernels.cpu.simd import Vector, fold
from thinwire._kernels.cpu.trace import CACHE_LINE, Memory, traced
from thinwire._kernels.dtypes import FLOATS, Array, DType, unsigned, working
from thinwire._kernels.layout import TILE

LANES = 16
_PREFETCH_BYTES = 4096
type Tile = Sequence[Vector]


class TileCode(NamedTuple):
    """The kernel code for one `TileFormat`."""

    encode: Kernel  # traced (tile, payload, counter, norm)
    decode: Kernel  # traced (payload, counter, norm, levels) -> tile, in the working dtype
    # Only where a mean's sources share a seed: (payloads, at, sources, weight, counter) -> tile.
    decode_mean: Kernel | None = None
    fails_whole: bool = False  # a decoded tile is finite throughout, or NaN throughout


def load_tile(memory: Memory, dtype: DType) -> Tile:
    """256 values of `dtype`, converted to the type that they are computed in."""
    step = dtype.itemsize // memory.dtype.itemsize
    starts = range(0, TILE * step, LANES * step)
    return [memory.load(start, LANES, dtype).astype(working(dtype)) for start in starts]


def prefetch_ahead(memory: Memory, at: Vector | int = 0, count: int = TILE) -> None:
    """Processors stop fetching ahead at each page's end, and while a tile is being computed."""
    for byte in range(0, count * memory.dtype.itemsize, CACHE_LINE):
        memory.prefetch(at + (_PREFETCH_BYTES + byte) // memory.dtype.itemsize)


def store_tile(memory: Memory, tile: Tile) -> None:
    step = tile[0].dtype.itemsize // memory.dtype.itemsize
    for i, vector in enumerate(tile):
        memory.store(i * LANES * step, vector)


def reduced(op: str, tile: Tile) -> Vector:
    """One of `tw.reduce`'s operations, in an order that the wire format fixes."""
    rule = rule_for(op, tile[0].dtype)
    return rule.finish(fold(map(rule.lift, tile), rule.combine).fold(rule.combine))


def saturated(tile: Tile, dtype: DType) -> Tile:
    """Limit values to the finite range of `dtype`. NaN stays."""
    largest = tile[0].full(float(finfo(dtype).max))
    return [(-largest).maximum(largest.minimum(vector)) for vector in tile]


def kept_finite(before: Vector, after: Vector, dtype: DType) -> Vector:
    """`after`, in the range of `dtype` wherever what it was made from is finite."""
    return (abs(before) < math.inf).select(*saturated([after], dtype), after)


def rounded(vector: Vector, dtype: DType) -> Vector:
    """The nearest values of `dtype`. Integers saturate."""
    if dtype in FLOATS:
        return vector.astype(dtype)
    # The largest 64-bit integers are not floats; the next float down is in range.
    limits = np.iinfo(dtype)
    highest = float(limits.max) if dtype.itemsize < 8 else math.nextafter(limits.max, 0)
    return vector.apply("rint").maximum(limits.min).minimum(highest).astype(dtype)


def total(tile: Tile) -> Vector:
    """The sum in the tile's own precision, in the same order."""
    return fold(tile, Vector.__add__).fold(Vector.__add__)


def pack(codes: Tile, bits: int) -> list[Vector]:
    """256 uint32 codes in words of `32 * bits` bytes in all. A lane fills its own from bit 0."""
    words: dict[int, Vector] = {}
    for i, code in enumerate(codes):
        word, shift = divmod(i * bits, 32)
        words[word] = words[word] | code << shift if word in words else code
        if shift + bits > 32:
            words[word + 1] = code >> (32 - shift)
    return list(words.values())


def code_at(words: Sequence[Vector], row: int, bits: int) -> Vector:
    """A row of what was packed. The bits above each code are left for the caller to mask."""
    word, shift = divmod(row * bits, 32)
    code = words[word] >> shift
    return code | words[word + 1] << (32 - shift) if shift + bits > 32 else code


def unpack(payload: Memory, bits: int) -> Tile:
    words = load_words(payload, bits)
    return [code_at(words, row, bits) for row in range(LANES)]


def any_bit(words: Sequence[Vector]) -> Vector:
    return functools.reduce(operator.or_, words).fold(operator.or_) != 0


def store_words(payload: Memory, words: Sequence[Vector], bits: int) -> None:
    for word, vector in enumerate(words):
        payload.store(64 * word, vector.astype(_word_type(word, bits)))


def load_words(payload: Memory, bits: int) -> list[Vector]:
    return [
        payload.load(64 * word, LANES, _word_type(word, bits)).astype(np.uint32)
        for word in range((bits + 1) // 2)
    ]


def _word_type(word: int, bits: int) -> type[np.generic]:
    return np.uint32 if word < bits // 2 else np.uint16


@traced
def random_counter(seed: Vector, tensor: Vector, position: Vector) -> Vector:
    """A SplitMix64 state that belongs to one position of one tensor."""
    stream = mix64(mix64(seed + GOLDEN_GAMMA) + tensor)
    return stream + position.astype(np.uint64) * GOLDEN_GAMMA


def random_lanes(counter: Vector) -> Vector:
    """A tile's 16 random uint32, from the first eight states at its position."""
    steps = tuple(i * GOLDEN_GAMMA % 2**64 for i in range(LANES // 2))
    return mix64(counter.repeat(LANES // 2) + steps).view(np.uint32)


def random_tile(counter: Vector) -> Tile:
    """A uint32 per value. An odd multiple of a uniform word is uniform, so a draw serves a lane."""
    draws = random_lanes(counter)
    return [draws * pow(0x9E3779B1, i, 2**32) for i in range(LANES)]


def power_of_two(exponent: Vector, dtype: DType) -> Vector:
    """Limited to the normal numbers of `dtype`."""
    limits = np.finfo(dtype)
    biased = exponent.maximum(limits.minexp).minimum(limits.maxexp - 1) + (limits.maxexp - 1)
    return (biased.astype(unsigned(dtype)) << limits.nmant).view(dtype)


def norm_loader(norm_bytes: int, dtype: DType) -> Kernel:
    has_norm = norm_bytes > 0

    @traced
    def load_norm(payload: Memory, at: Vector) -> Vector:
        return payload.load(at, 1, working(dtype)) if has_norm else at.full(0, working(dtype))

    return load_norm


@inline
def copy(target: Array, source: Array, count: int) -> None:
    for i in range(count):
        target[i] = source[i]


@inline
def padded(scratch: Array, source: Array, count: int) -> Array:
    """`source`'s first `count` items and then zeros, in `scratch`."""
    for i in range(scratch.size):
        # Beside a plain 0, Numba would make a uint64 a float.
        scratch[i] = source[i] if i < count else scratch.dtype.type(0)
    return scratch
