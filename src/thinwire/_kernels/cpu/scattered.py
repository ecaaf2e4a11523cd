"""Passes over many arrays in one kernel call, wherever in memory they lie.

A call for each array would take microseconds, and a model may have thousands. So a kernel is given
one view that spans them all, and touches only their blocks.
"""

import functools
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from ml_dtypes import finfo
from numba import float64, int64

from thinwire._kernels.cpu import crew
from thinwire._kernels.cpu.dense.tiles import LANES, copy, padded, prefetch_ahead
from thinwire._kernels.cpu.jit import Kernel, kernel, reads, writes
from thinwire._kernels.cpu.mixing import GOLDEN_GAMMA, mix64
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import CACHE_LINE, Memory, stack_array, traced
from thinwire._kernels.dtypes import BYTE, Array, DType, working
from thinwire._kernels.layout import starts_of

BLOCK = 1 << 16  # bytes in one unit of work
CHUNK = 256  # bytes that are digested together. An array's last is padded with zeros
NOT_FINITE, NOT_ZERO = 1, 2

spare_chunk = stack_array(np.uint8, CHUNK)
_BYTES, _PLACES = reads(np.uint8), reads(np.int64)


def address_of(array: Array) -> int:
    return array.__array_interface__["data"][0]


def span(addresses: Array, nbytes: Array) -> tuple[Array, Array]:
    """Bytes that take in all these arrays, and where each begins there. Others must not be read."""
    if not len(addresses):
        return np.empty(0, BYTE), addresses
    ends = addresses + nbytes  # `min` and `max` take several times as long on a few numbers
    low, high = addresses.item(addresses.argmin()) & -CACHE_LINE, ends.item(ends.argmax())
    interface = {"data": (low, False), "shape": (high - low,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface)), addresses - low


class Blocks(NamedTuple):
    """Of some of a set of arrays. Addresses and keys are always given for the whole set."""

    arrays: Array  # each block's
    begins: Array  # in its array
    sizes: Array

    @classmethod
    def of(cls, nbytes: Array, chosen: Array) -> "Blocks":
        counts = -(-nbytes[chosen] // BLOCK)
        arrays = chosen.repeat(counts)
        begins = (np.arange(len(arrays)) - starts_of(counts).repeat(counts)) * BLOCK
        return cls(arrays, begins, np.minimum(nbytes[arrays] - begins, BLOCK))

    def within(self, addresses: Array) -> tuple[Array, Array]:
        return span(addresses[self.arrays] + self.begins, self.sizes)

    def keys(self, keys: Array) -> Array:
        """Of each block's first word."""
        return keys[self.arrays] + (self.begins // 8).astype(np.uint64) * np.uint64(GOLDEN_GAMMA)

    def run(self, work: Kernel, *arguments: object) -> None:
        if len(self.sizes):
            crew.run(work, len(self.sizes), int(self.sizes.sum()), *arguments, self.sizes)


@functools.cache
def _copier() -> Kernel:
    @kernel(writes(np.uint8), _PLACES, _BYTES, _PLACES, _PLACES, int64, int64)
    def copy_blocks(
        out: Array, out_at: Array, source: Array, at: Array, sizes: Array, first: int, last: int
    ) -> None:
        for block in range(first, last):
            copy(out[out_at[block] :], source[at[block] :], sizes[block])

    return copy_blocks


def copy_arrays(blocks: Blocks, targets: Array, sources: Array) -> None:
    blocks.run(_copier(), *blocks.within(targets), *blocks.within(sources))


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
    @kernel(_BYTES, _PLACES, writes(np.uint64), _PLACES, int64, int64)
    def digest_blocks(
        data: Array, starts: Array, keys: Array, sizes: Array, first: int, last: int
    ) -> None:
        spare = spare_chunk()
        for block in range(first, last):
            own, size, key = data[starts[block] :], sizes[block], keys[block]
            sums, whole = no_sums(key), size - size % CHUNK
            for at in range(0, whole, CHUNK):
                sums = _add_chunk(sums, own, at, key, at)
            if whole < size:
                sums = _add_chunk(sums, padded(spare, own[whole:], size - whole), 0, key, whole)
            keys[block] = total_of(sums)

    return digest_blocks


def digest(blocks: Blocks, addresses: Array, keys: Array) -> int:
    """The sum of the arrays' digests, modulo 2**64."""
    blocks.run(_digester(), *blocks.within(addresses), digests := blocks.keys(keys))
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
    def flags_of(seen: tuple[Vector, ...]) -> Vector:
        largest = seen[0].fold(Vector.maximum).view(work)
        is_finite = largest <= float(finfo(dtype).max)
        return (~is_finite).astype(BYTE) * NOT_FINITE + (largest != 0).astype(BYTE) * NOT_ZERO

    @kernel(
        *(writes(np.uint8), _PLACES, _BYTES, _PLACES, _BYTES, _PLACES, float64, writes(np.uint8)),
        *(_PLACES, int64, int64),
    )
    def add_blocks(
        out: Array,
        out_at: Array,
        left: Array,
        left_at: Array,
        right: Array,
        right_at: Array,
        factor: float,
        flags: Array,
        sizes: Array,
        first: int,
        last: int,
    ) -> None:
        for block in range(first, last):
            arrays = out[out_at[block] :], left[left_at[block] :], right[right_at[block] :]
            seen, size = none_seen(factor), sizes[block]
            for at in range(0, size - size % step, step):
                seen = add(arrays, factor, seen, at)
            if size % step:
                seen = add(arrays, factor, seen, size - size % step, size % step * LANES // step)
            flags[block] = flags_of(seen)

    return add_blocks


def add(blocks: Blocks, dtype: DType, out: Array, left: Array, factor: int, right: Array) -> None:
    """`out = left + factor * right`, for floats at these addresses."""
    places = (each for addresses in (out, left, right) for each in blocks.within(addresses))
    blocks.run(_adder(dtype, True), *places, float(factor), np.empty(len(blocks.sizes), BYTE))


def survey(blocks: Blocks, dtype: DType, values: Array, base: Array | None) -> Array:
    """For each array, whether its values less their `base` are `NOT_FINITE`, and `NOT_ZERO`."""
    own, flags = blocks.within(values), np.empty(len(blocks.sizes), BYTE)
    others, factor = (own, 0.0) if base is None else (blocks.within(base), -1.0)
    blocks.run(_adder(dtype, False), *own, *own, *others, factor, flags)
    np.bitwise_or.at(found := np.zeros(len(values), BYTE), blocks.arrays, flags)
    return found


@functools.cache
def _sign_finder(dtype: DType) -> Kernel:
    """For floats as wide as the signed integers of `dtype`."""
    sign = dtype.type(np.iinfo(dtype).min)

    @kernel(reads(dtype.type), _PLACES, _PLACES, writes(np.uint8))
    def find_signs(bits: Array, starts: Array, counts: Array, found: Array) -> None:
        for array in range(len(starts)):
            has_positive = has_negative = False
            for at in range(0, counts[array], LANES):
                for each in bits[
                    starts[array] + at : starts[array] + min(at + LANES, counts[array])
                ]:
                    has_positive |= each > 0
                    has_negative |= each ^ sign > 0
                if has_positive and has_negative:
                    break
            found[array] = has_positive != has_negative

    return find_signs


def have_one_sign(dtype: DType, addresses: Array, counts: Array) -> Array:
    """For each array of floats, zeros aside. Of most, it reads only the first few values."""
    bits, found = np.dtype(f"i{dtype.itemsize}"), np.empty(len(counts), BYTE)
    memory, starts = span(addresses, counts * dtype.itemsize)
    _sign_finder(bits)(memory.view(bits), starts // dtype.itemsize, counts, found)
    return found.view(bool)
