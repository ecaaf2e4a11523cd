"""The exact difference of two blocks of bytes, seen as integers of 1, 2 or 4 bytes.

A small step of a float is a small step of its bits. So each change is the gap since the last one
and the difference, both in exponential Golomb codes. docs/wire-format.md has the format.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import int64

from thinwire._kernels.cpu import crew, pool
from thinwire._kernels.cpu.bits import (
    APPEND_STEP,
    READ_BITS,
    append_ones,
    read_bits,
    store_word,
    trailing_zeros,
)
from thinwire._kernels.cpu.dense.tiles import copy, padded, prefetch_ahead
from thinwire._kernels.cpu.jit import Kernel, inline, kernel, reads, writes
from thinwire._kernels.cpu.scattered import (
    BLOCK,
    CHUNK,
    PLACES,
    TABLE,
    Blocks,
    bytes_of,
    chunk_digests,
    key_of,
    no_sums,
    spare_chunk,
    total_of,
    word_digests,
)
from thinwire._kernels.cpu.simd import Vector, call_llvm
from thinwire._kernels.cpu.trace import Memory, stack_array, traced
from thinwire._kernels.dtypes import BYTE, Array

HEADER = 6  # bytes: the changes less one, the first one's position, and the two codes' orders
_SLACK = 32  # bytes that the encoder may write past a block's size before it gives up
_LONGEST_GAP = 33  # bits
_BATCH = 128  # changes that are read, and their values fetched, before any is applied

_positions = stack_array(np.uint16, BLOCK + APPEND_STEP)
_batch = stack_array(np.int64, _BATCH)


@traced
def _bit_length(number: Vector) -> Vector:
    zeros = call_llvm(
        number.builder, "llvm.ctlz.i64", number.value.type, number.value, ir.IntType(1)(0)
    )
    return 64 - number.holding(zeros)


@inline
def _put(out: Array, writer: tuple[int, int, int], bits: int, count: int) -> tuple[int, int, int]:
    """Append up to 56 bits. `writer` is a place in `out`, and the bits of its unfinished byte."""
    at, word, filled = writer
    word |= bits << filled
    store_word(out, at, word)
    filled += count
    return at + (filled >> 3), word >> (filled & ~7), filled & 7


@traced
def _word_digest(word: Vector, key: Vector, at: Vector) -> Vector:
    return word_digests(word.view(np.uint64), key, at).view(np.int64)


@traced
def _whole_word(data: Memory, at: Vector) -> Vector:
    return data.load(at, 1, np.int64)


@inline
def _word(data: Array, at: int, size: int) -> int:
    if at + 8 <= size:
        return _whole_word(data, at)
    word: Any = 0
    for i in range(size - at):
        word |= np.int64(data[at + i]) << 8 * i
    return word


@functools.cache
def _encoder(width: int) -> Kernel:
    lane, is_wide = np.dtype(f"i{width}"), width == 4

    @traced
    def compare(
        sums: Vector, pair: tuple[Memory, Memory], start: Vector, key: Vector, at: Vector
    ) -> tuple[Vector, tuple[Vector, ...]]:
        """Add the old chunk to the digest, and mark the changes in words of 64."""
        prefetch_ahead(pair[1], start, CHUNK)
        parts = (
            [each.load(start + i, 64, lane) for each in pair] for i in range(0, CHUNK, 64 * width)
        )
        marks = tuple((old != new).view(np.int64) for old, new in parts)
        return sums + chunk_digests(pair[0], start, key, at), marks

    @traced
    def step_at(pair: tuple[Memory, Memory], position: Vector) -> Vector:
        """The differences 1, -1, 2, -2 and so on, as 0, 1, 2, 3."""
        old, new = (each.load(position * width, 1, lane) for each in pair)
        step = (new - old).astype(np.int64)
        return 2 * abs(step) - 2 - (step >> 63)

    @inline
    def find(pair: tuple[Array, Array], size: int, key: int, positions: Array) -> tuple[int, int]:
        """List the changes. Return their number, and the old block's digest."""
        sums, count, whole = no_sums(key), 0, size - size % CHUNK
        for at in range(0, whole, CHUNK):
            sums, marks = compare(sums, pair, at, key, at)
            for i, mark in enumerate(marks):
                count = append_ones(mark, at // width + 64 * i, positions, count)
        if whole < size:
            old = padded(spare_chunk(), pair[0][whole:], size - whole)
            new = padded(spare_chunk(), pair[1][whole:], size - whole)
            sums, marks = compare(sums, (old, new), 0, key, whole)
            for i, mark in enumerate(marks):
                count = append_ones(mark, whole // width + 64 * i, positions, count)
        return count, total_of(sums)

    @inline
    def put_code(
        out: Array, writer: tuple[int, int, int], number: int, order: int
    ) -> tuple[int, int, int]:
        number += 1 << order
        length = _bit_length(number) - 1
        zeros, rest = length - order, number - (1 << length)
        if is_wide:
            return _put(out, _put(out, writer, 1 << zeros, zeros + 1), rest, length)
        return _put(out, writer, (2 * rest + 1) << zeros, zeros + 1 + length)

    @inline
    def write(
        pair: tuple[Array, Array], size: int, positions: Array, orders: int, out: Array
    ) -> int:
        """Return the bytes written: the new values themselves, unless the changes are shorter."""
        previous = np.int64(positions[0])
        writer = _put(
            out, (0, 0, 0), len(positions) - 1 | previous << 16 | orders << 32, 8 * HEADER
        )
        for i in range(len(positions)):
            if writer[0] >= size:
                break
            position = np.int64(positions[i])
            if i:
                writer = put_code(out, writer, position - previous - 1, orders & 0xFF)
            writer, previous = put_code(out, writer, step_at(pair, position), orders >> 8), position
        store_word(out, writer[0], writer[1])
        length = writer[0] + min(writer[2], 1)
        if length < size:
            return length
        copy(out, pair[1], size)
        return size

    @kernel(
        *(TABLE, PLACES, PLACES, reads(np.uint64)),
        *(writes(np.uint8), writes(np.int64), int64, int64),
    )
    def encode_blocks(
        table: Array,
        old: Array,
        new: Array,
        keys: Array,
        out: Array,
        lengths: Array,
        first: int,
        last: int,
    ) -> tuple[int, int, int, int]:
        """Return where the codes lie, the old blocks' digest, and what leads to the new ones'."""
        start = digest = drift = 0
        for block in table[:first]:
            start += block.length + _SLACK
        positions, end = _positions(), start
        for number in range(first, last):
            block = table[number]
            pair = bytes_of(block, old), bytes_of(block, new)
            size, key = block.length, key_of(block, keys)
            count, own_digest = find(pair, size, key, positions)
            digest += int64(own_digest)
            gap_bits = step_bits = lengths[number] = 0
            previous: Any = -1
            last_word: Any = -1
            for i in range(count):
                position = np.int64(positions[i])
                gap_bits += _bit_length(position - previous - 1)
                step_bits += _bit_length(step_at(pair, position) | 1)
                at = position * width & -8
                if at != last_word:
                    drift += _word_digest(_word(pair[1], at, size), key, at)
                    drift -= _word_digest(_word(pair[0], at, size), key, at)
                previous, last_word = position, at
            if count:
                orders = min(gap_bits // count, 15) | min(step_bits // count, 31) << 8
                lengths[number] = write(pair, size, positions[:count], orders, out[end:])
                end += lengths[number]
        return start, end, digest, drift

    return encode_blocks


def encode(
    blocks: Blocks, width: int, old: Array, new: Array, keys: Array, lengths: Array
) -> tuple[list[Array], int, int]:
    """Write each block's length. Return the codes in parts, and the digests of `old` and `new`."""
    table, nbytes = blocks
    out = np.empty(nbytes + _SLACK * len(table), BYTE)
    runs = pool.run(_encoder(width), len(table), nbytes, table, old, new, keys, out, lengths)
    starts, ends, digests, drifts = zip(*runs, strict=True)
    codes = [out[start:end] for start, end in zip(starts, ends, strict=True)]
    return codes, sum(digests), sum(digests + drifts)


@functools.cache
def _witness_finder() -> Kernel:
    @kernel(TABLE, PLACES, PLACES, reads(np.uint8), PLACES, writes(np.uint8))
    def find_witnesses(
        table: Array, widths: Array, old: Array, codes: Array, lengths: Array, out: Array
    ) -> int:
        start = count = 0
        for number, block in enumerate(table):
            width, length = widths[block.array], lengths[number]
            if length:
                first = read_bits(codes, 8 * start + 16, 16) if length < block.length else 0
                value = bytes_of(block, old)[min(first * width, block.length - width) :]
                for i in range(4):
                    out[count + i] = value[i % width]
                start, count = start + length, count + 4
        return count

    return find_witnesses


def witnesses(blocks: Blocks, widths: Array, old: Array, codes: Array, lengths: Array) -> Array:
    """The first value of `old` that changes in each block, repeated to fill four bytes."""
    out = np.empty(4 * len(lengths), BYTE)
    return out[: _witness_finder()(blocks.table, widths, old, codes, lengths, out)]


@traced
def _fetch(data: Memory, at: Vector) -> None:
    data.prefetch(at)


@inline
def _first_code(word: int, order: int) -> tuple[int, int]:
    """A number and its bits, if `word` has them all. Whatever it holds, shifts stay in range."""
    zeros = trailing_zeros(word | 1 << 31)
    length = zeros + order
    return (word >> zeros + 1 & (1 << length) - 1) + (1 << length) - (
        1 << order
    ), zeros + 1 + length


@inline
def _long_code(code: Array, bit: int, word: int, order: int) -> tuple[int, int]:
    zeros = trailing_zeros(word | 1 << 31)
    length = zeros + order
    rest = read_bits(code, bit + zeros + 1, min(length, READ_BITS))
    return rest + (1 << length) - (1 << order), zeros + 1 + length


@functools.cache
def _patcher(width: int) -> Kernel:
    lane = np.dtype(f"i{width}")

    @traced
    def apply(values: Memory, at: Vector, step: Vector) -> None:
        magnitude = (step >> 1) + 1
        signed = ((step & 1) != 0).select(-magnitude, magnitude)
        values.store(at, values.load(at, 1, lane) + signed.astype(lane))

    @kernel(TABLE, PLACES, PLACES, PLACES, reads(np.uint8), PLACES, PLACES, int64, int64)
    def patch_blocks(
        table: Array,
        chosen: Array,
        targets: Array,
        old: Array,
        codes: Array,
        starts: Array,
        lengths: Array,
        first: int,
        last: int,
    ) -> None:
        places, steps = _batch(), _batch()
        for number in chosen[first:last]:
            block, code = table[number], codes[starts[number] :][: lengths[number]]
            values, size = bytes_of(block, targets), block.length
            if len(code) < size and targets[block.array] != old[block.array]:
                copy(values, bytes_of(block, old), size)
            if len(code) == size:
                copy(values, code, size)
            elif len(code):
                header, bit = read_bits(code, 0, 8 * HEADER), 8 * HEADER
                left, at = (header & 0xFFFF) + 1, (header >> 16 & 0xFFFF) * width
                gap_order, step_order = header >> 32 & 15, header >> 40 & 31
                while left and at < size:
                    count = 0
                    while count < _BATCH and left and at < size:
                        _fetch(values, at)
                        places[count] = at
                        word = read_bits(code, bit, READ_BITS)
                        steps[count], used = _first_code(word, step_order)
                        if used > READ_BITS - _LONGEST_GAP:
                            steps[count], used = _long_code(code, bit, word, step_order)
                            word, bit, used = read_bits(code, bit + used, READ_BITS), bit + used, 0
                        gap, more = _first_code(word >> used, gap_order)
                        bit += used + more
                        at, count, left = at + (gap + 1) * width, count + 1, left - 1
                    for i in range(count):
                        apply(values, places[i], steps[i])

    return patch_blocks


def patch(
    blocks: Blocks,
    chosen: Array,
    width: int,
    targets: Array,
    old: Array,
    codes: Array,
    starts: Array,
    lengths: Array,
) -> None:
    """Write the new values of the `chosen` blocks. `targets` may be `old`.

    Any `codes` will do, if no length passes its block's size.
    """
    table, count = blocks.table, len(chosen)
    arrays = table, chosen, targets, old, codes, starts, lengths
    crew.run(_patcher(width), count, 2 * blocks.nbytes * count // len(table), *arrays)
