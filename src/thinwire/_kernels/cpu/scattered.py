"""Passes over many arrays in one kernel call, wherever in memory they lie.

A call for each array would take microseconds, and a model may have thousands. So a kernel is given
the arrays' addresses, and a table of the blocks of them that it is to touch.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import finfo
from numba import float64, int64, njit

from thinwire._kernels.cpu import crew
from thinwire._kernels.cpu.addresses import bytes_between
from thinwire._kernels.cpu.dense.tiles import LANES, copy, padded, prefetch_ahead
from thinwire._kernels.cpu.jit import Kernel, inline, kernel, reads, writes
from thinwire._kernels.cpu.mixing import GOLDEN_GAMMA, mix64
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import CACHE_LINE, Memory, bytes_at, stack_array, traced
from thinwire._kernels.dtypes import BYTE, Array, DType, working
from thinwire._kernels.layout import starts_of

BLOCK = 1 << 16  # bytes in one unit of work
CHUNK = 256  # bytes that are digested together. An array's last is padded with zeros
NOT_FINITE, NOT_ZERO = 1, 2

spare_chunk = stack_array(np.uint8, CHUNK)
_BLOCK_ROW = np.dtype([("array", np.int64), ("begin", np.int64), ("length", np.int64)])
TABLE, PLACES = reads(_BLOCK_ROW), reads(np.int64)


def span(addresses: Array, nbytes: Array) -> tuple[Array, Array]:
    """Bytes that take in all these arrays, and where each begins there. Others must not be read."""
    if not len(addresses):
        return np.empty(0, BYTE), addresses
    ends = addresses + nbytes  # `min` and `max` take several times as long on a few numbers
    low, high = addresses.item(addresses.argmin()) & -CACHE_LINE, ends.item(ends.argmax())
    return bytes_between(low, high), addresses - low


class Blocks(NamedTuple):
    """Of some of a set of arrays. Addresses and keys are always given for the whole set."""

    table: Array
    nbytes: int

    @classmethod
    def of(cls, nbytes: Array, chosen: Array) -> "Blocks":
        return _blocks(nbytes[chosen].tobytes(), chosen.tobytes())

    def run(self, work: Kernel, *arguments: object) -> None:
        crew.run(work, len(self.table), 2 * self.nbytes, self.table, *arguments)


@functools.lru_cache(maxsize=16)
def _blocks(sizes: bytes, numbers: bytes) -> Blocks:
    nbytes, arrays = np.frombuffer(sizes, np.int64), np.frombuffer(numbers, np.intp)
    counts = -(-nbytes // BLOCK)
    table = np.empty(counts.sum(), _BLOCK_ROW)
    table["array"] = arrays.repeat(counts)
    table["begin"] = (np.arange(len(table)) - starts_of(counts).repeat(counts)) * BLOCK
    table["length"] = np.minimum(nbytes.repeat(counts) - table["begin"], BLOCK)
    return Blocks(table, int(nbytes.sum()))


@njit(inline="always")  # type: ignore[untyped-decorator]  # else it could return no new array
def bytes_of(block: Any, addresses: Array) -> Array:
    return bytes_at(addresses[block.array] + block.begin, block.length)


@inline
def key_of(block: Any, keys: Array) -> np.uint64:
    """That of its first word."""
    return keys[block.array] + np.uint64(block.begin >> 3) * np.uint64(GOLDEN_GAMMA)


@functools.cache
def _copier() -> Kernel:
    @kernel(TABLE, PLACES, PLACES, int64, int64)
    def copy_blocks(table: Array, targets: Array, sources: Array, first: int, last: int) -> None:
        for block in table[first:last]:
            copy(bytes_of(block, targets), bytes_of(block, sources), block.length)

    return copy_blocks


def copy_arrays(blocks: Blocks, targets: Array, sources: Array) -> None:
    if blocks.nbytes:
        blocks.run(_copier(), targets, sources)


def word_digests(words: Vector, key: Vector, at: Vector) -> Vector:
    """A digest is the sum of these over all words. So one word's change can be added to it."""
    steps = tuple(i * GOLDEN_GAMMA % 2**64 for i in range(words.lanes))
    first = key + (at >> 3).astype(np.uint64) * GOLDEN_GAMMA
    return mix64(words + (first.repeat(words.lanes) + steps if words.lanes > 1 else first))


def chunk_digests(data: Memory, start: Vector, key: Vector, at: Vector) -> Vector:
    """Of the chunk at `start` in `data` and `at` in its block, as four partial sums."""
    prefetch_ahead(data, start, CHUNK)
    words = data.load(start, CHUNK // 8, np.uint64)
    return word_digests(words, key, at).fold(Vector.__add__, 4)


@traced
def no_sums(key: Vector) -> Vector:
    return key.full(0).repeat(4)


@traced
def total_of(sums: Vector) -> Vector:
    return sums.fold(Vector.__add__)


@traced
def _add_chunk(sums: Vector, data: Memory, start: Vector, key: Vector, at: Vector) -> Vector:
    return sums + chunk_digests(data, start, key, at)


@functools.cache
def _digester() -> Kernel:
    @kernel(TABLE, PLACES, reads(np.uint64), writes(np.uint64), int64, int64)
    def digest_blocks(
        table: Array, addresses: Array, keys: Array, digests: Array, first: int, last: int
    ) -> None:
        spare = spare_chunk()
        for number in range(first, last):
            block = table[number]
            own, size, key = bytes_of(block, addresses), block.length, key_of(block, keys)
            sums, whole = no_sums(key), size - size % CHUNK
            for at in range(0, whole, CHUNK):
                sums = _add_chunk(sums, own, at, key, at)
            if whole < size:
                sums = _add_chunk(sums, padded(spare, own[whole:], size - whole), 0, key, whole)
            digests[number] = total_of(sums)

    return digest_blocks


def digest(blocks: Blocks, addresses: Array, keys: Array) -> int:
    """The sum of the arrays' digests, modulo 2**64."""
    if not blocks.nbytes:
        return 0
    blocks.run(_digester(), addresses, keys, digests := np.empty(len(blocks.table), np.uint64))
    return int(digests.sum())


@functools.cache
def _adder(dtype: DType, stores: bool) -> Kernel:
    work, step = working(dtype), LANES * dtype.itemsize

    @traced
    def add(
        arrays: tuple[Memory, ...],
        factor: Vector,
        seen: tuple[Vector, ...],
        at: Vector,
        count: Vector | None = None,
    ) -> tuple[Vector, ...]:
        """`seen` keeps the sums' largest magnitude, by their bits so that NaN is the largest."""
        out, *addends = arrays
        for each in addends:
            prefetch_ahead(each, at, step)
        first, second = (each.load(at, LANES, dtype, count).astype(work) for each in addends)
        sums = first + second * factor
        if stores:
            out.store(at, sums.astype(dtype), count)
            return seen
        return (seen[0].maximum(abs(sums).view(seen[0].dtype)),)

    @traced
    def none_seen(factor: Vector) -> tuple[Vector, ...]:
        return (factor.full(0, f"i{work.itemsize}").repeat(LANES),)

    @traced
    def note(flags: Memory, array: Vector, seen: tuple[Vector, ...]) -> None:
        largest = seen[0].fold(Vector.maximum).view(work)
        is_finite = largest <= float(finfo(dtype).max)
        found = (~is_finite).astype(BYTE) * NOT_FINITE + (largest != 0).astype(BYTE) * NOT_ZERO
        flags.atomic("or", array, found)

    @kernel(TABLE, PLACES, PLACES, PLACES, float64, writes(np.uint8), int64, int64)
    def add_blocks(
        table: Array,
        out: Array,
        left: Array,
        right: Array,
        factor: float,
        flags: Array,
        first: int,
        last: int,
    ) -> None:
        for block in table[first:last]:
            arrays = bytes_of(block, out), bytes_of(block, left), bytes_of(block, right)
            seen, size = none_seen(factor), block.length
            for at in range(0, size - size % step, step):
                seen = add(arrays, factor, seen, at)
            if size % step:
                seen = add(arrays, factor, seen, size - size % step, size % step * LANES // step)
            if not stores:
                note(flags, block.array, seen)

    return add_blocks


def add(blocks: Blocks, dtype: DType, out: Array, left: Array, factor: int, right: Array) -> None:
    """`out = left + factor * right`, for floats at these addresses."""
    blocks.run(_adder(dtype, True), out, left, right, float(factor), np.empty(0, BYTE))


def survey(blocks: Blocks, dtype: DType, values: Array, base: Array | None) -> Array:
    """For each array, whether its values less their `base` are `NOT_FINITE`, and `NOT_ZERO`."""
    others, factor = (values, 0.0) if base is None else (base, -1.0)
    flags = np.zeros(len(values), BYTE)
    blocks.run(_adder(dtype, False), values, values, others, factor, flags)
    return flags


@functools.cache
def _sign_finder(dtype: DType) -> Kernel:
    """For floats as wide as the signed integers of `dtype`."""
    step = LANES * dtype.itemsize

    @traced
    def signs(data: Memory, at: Vector, count: Vector) -> Vector:
        """A bit for any positive value, and one for any negative."""
        bits = data.load(at, LANES, dtype, count)
        positive, negative = ((each > 0).any() for each in (bits, bits ^ np.iinfo(dtype).min))
        return positive.astype(np.int64) + 2 * negative.astype(np.int64)

    @kernel(PLACES, PLACES, writes(np.bool_))
    def find_signs(addresses: Array, counts: Array, found: Array) -> None:
        for array, count in enumerate(counts):
            data, seen = bytes_at(addresses[array], count * step // LANES), 0
            for turn in range(-(-count // LANES)):
                seen |= signs(data, turn * step, count - turn * LANES)
                if seen == 3:
                    break
            found[array] = 0 < seen < 3

    return find_signs


def have_one_sign(dtype: DType, addresses: Array, counts: Array) -> Array:
    """For each array of floats, zeros aside. Of most, it reads only the first few values."""
    found = np.empty(len(counts), bool)
    _sign_finder(np.dtype(f"i{dtype.itemsize}"))(addresses, counts, found)
    return found
