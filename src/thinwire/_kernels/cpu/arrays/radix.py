"""Kernels of a stable radix sort on unsigned keys, each with a payload that moves with it.

One pass over main memory deals the pairs into buckets by their leading digit, or by their quantile
if the keys are skewed. Each bucket is then sorted within the cache.
"""

import functools

import numba
import numpy as np

from thinwire._kernels.cpu.jit import Kernel, inline, kernel, reads, writes
from thinwire._kernels.cpu.scalars import bit_length, prefetch
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, stack_array, traced
from thinwire._kernels.dtypes import Array, DType

MAX_DIGIT_BITS = 11  # more counters than this fall out of the first-level cache
QUANTILE_BITS, QUANTILE_STRIDES = 9, (64, 8, 1)

# Sorting on this many bits more than it takes to count the keys leaves under 1% of them tied.
_SPARE_BITS = 6
_LONGEST_INSERTION_SORT = 24
_MAX_DEPTH = 64 // _SPARE_BITS + 2

_int, _u = numba.int64, np.uint64
_digit_counters = stack_array(np.uint64, 1 << MAX_DIGIT_BITS)
_levels = stack_array(np.int64, _MAX_DEPTH)


@inline
def _slice_of(keys: Array, part: int, parts: int) -> tuple[np.uint64, np.uint64]:
    return _u(len(keys) * part // parts), _u(len(keys) * (part + 1) // parts)


@traced
def _quantile(key: Vector, tree: Memory) -> Vector:
    node, level_start = key.full(0, np.int64), 0
    for stride in reversed(QUANTILE_STRIDES):
        reached = (tree.load(level_start + 8 * node, 8) <= key).view(np.uint8).apply("ctpop")
        node, level_start = 8 * node + reached - 1, level_start + 8 * stride
    return node


@functools.cache
def quantile_finder(key: DType) -> Kernel:
    """A kernel that finds the last of some ascending splitters, from 0, that each key has reached.

    They form a search tree with eight to a node: a level for each of `QUANTILE_STRIDES`.
    """

    @kernel(reads(key), reads(key), writes(np.uint16), _int, _int)
    def find_quantiles(keys: Array, tree: Array, quantiles: Array, first: int, last: int) -> None:
        for index in range(_u(first), _u(last)):
            quantiles[index] = _quantile(keys[index], tree)

    return find_quantiles


@functools.cache
def bucket_counter(key: DType) -> Kernel:
    """A kernel that adds up the leading digits in equal parts of the keys, a row for each part."""

    @kernel(reads(key), numba.uint64, writes(np.int64, 2), _int, _int)
    def count_buckets(keys: Array, shift: np.uint64, counts: Array, first: int, last: int) -> None:
        for part in range(first, last):
            start, stop = _slice_of(keys, part, len(counts))
            for index in range(start, stop):
                counts[part, keys[index] >> shift] += 1

    return count_buckets


@functools.cache
def dealer(key: DType, payload: DType, label: DType) -> Kernel:
    """A kernel that moves each part's pairs to that part's cursor for the label's leading digit."""
    key_size, payload_size = key.itemsize, payload.itemsize
    pairs, outputs = (reads(key), reads(payload, 1, "A")), (writes(key), writes(payload))

    @kernel(*pairs, reads(label), numba.uint64, writes(np.int64, 2), *outputs, _int, _int)
    def deal(
        keys: Array,
        payloads: Array,
        labels: Array,
        shift: np.uint64,
        cursors: Array,
        out_keys: Array,
        out_payloads: Array,
        first: int,
        last: int,
    ) -> None:
        for part in range(first, last):
            start, stop = _slice_of(keys, part, len(cursors))
            for index in range(start, stop):
                digit = labels[index] >> shift
                at = cursors[part, digit]
                cursors[part, digit] = at + 1
                out_keys[_u(at)], out_payloads[_u(at)] = keys[index], payloads[index]
                # The processor cannot follow this many streams by itself.
                prefetch(out_keys, at * key_size + 32)
                prefetch(out_payloads, at * payload_size + 32)

    return deal


@inline
def _insertion_sort(keys: Array, payloads: Array) -> None:
    for index in range(1, len(keys)):
        key, payload, at = keys[index], payloads[index], index
        while at and keys[_u(at - 1)] > key:
            keys[_u(at)], payloads[_u(at)] = keys[_u(at - 1)], payloads[_u(at - 1)]
            at -= 1
        keys[_u(at)], payloads[_u(at)] = key, payload


@inline
def _sort_by_digit(
    keys: Array, payloads: Array, shift: int, bits: int, out_keys: Array, out_payloads: Array
) -> None:
    cursors, mask = _digit_counters(), _u((1 << bits) - 1)
    for digit in range(1 << bits):
        cursors[digit] = 0
    for index in range(len(keys)):
        cursors[(keys[index] >> _u(shift)) & mask] += _u(1)
    total = _u(0)
    for digit in range(1 << bits):
        cursors[digit], total = total, total + cursors[digit]
    for index in range(len(keys)):
        key = keys[index]
        at = cursors[(key >> _u(shift)) & mask]
        cursors[(key >> _u(shift)) & mask] = at + _u(1)
        out_keys[at], out_payloads[at] = key, payloads[index]


@inline
def _sort_by_leading_bits(
    keys: Array, payloads: Array, spare_keys: Array, spare_payloads: Array
) -> int:
    """Sort on the highest bits that vary, and return the number of bits left below them."""
    if len(keys) <= _LONGEST_INSERTION_SORT:
        _insertion_sort(keys, payloads)
        return 0
    varying, descents = _u(0), False
    for index in range(len(keys) - 1):
        varying |= keys[index] ^ keys[index + 1]
        descents |= keys[index] > keys[index + 1]
    if not descents:
        return 0
    top, count_bits = bit_length(varying), bit_length(_u(len(keys)))
    bits = min(top, count_bits + _SPARE_BITS, 2 * MAX_DIGIT_BITS)
    low = 0 if bits <= min(count_bits, MAX_DIGIT_BITS) else bits // 2
    spare_keys, spare_payloads = spare_keys[: len(keys)], spare_payloads[: len(keys)]
    if low:
        _sort_by_digit(keys, payloads, top - bits, low, spare_keys, spare_payloads)
    else:
        for index in range(len(keys)):
            spare_keys[index], spare_payloads[index] = keys[index], payloads[index]
    _sort_by_digit(spare_keys, spare_payloads, top - bits + low, bits - low, keys, payloads)
    return top - bits


@inline
def tied_run(keys: Array, at: int, shift: int) -> tuple[int, int]:
    """The bounds of the keys around `at` that equal it but for their lowest `shift` bits."""
    start, stop, leading = at, at, keys[at] >> _u(shift)
    while start and keys[start - 1] >> _u(shift) == leading:
        start -= 1
    while stop < len(keys) and keys[stop] >> _u(shift) == leading:
        stop += 1
    return start, stop


@inline
def sort_run(keys: Array, payloads: Array, spare_keys: Array, spare_payloads: Array) -> None:
    """Sort on the leading bits, then do the same to each run of ties that is still in disorder."""
    stops, shifts = _levels(), _levels()
    start, stop, depth = 0, len(keys), 0
    while True:
        run = slice(start, stop)
        shift = _sort_by_leading_bits(keys[run], payloads[run], spare_keys, spare_payloads)
        stops[depth], shifts[depth] = stop, shift
        at = start + 1 if shift else stop
        while True:
            while at < stops[depth] and keys[_u(at - 1)] <= keys[_u(at)]:
                at += 1
            if at < stops[depth]:
                break
            if depth == 0:
                return
            depth -= 1
        start, stop = tied_run(keys, at, shifts[depth])
        depth += 1


@functools.cache
def bucket_sorter(key: DType, payload: DType) -> Kernel:
    """A kernel that sorts in place between each two edges. The spares hold the largest bucket."""

    @kernel(writes(key), writes(payload), writes(key), writes(payload), reads(np.int64))
    def sort_buckets(
        keys: Array, payloads: Array, spare_keys: Array, spare_payloads: Array, edges: Array
    ) -> None:
        for bucket in range(len(edges) - 1):
            run = slice(edges[bucket], edges[bucket + 1])
            sort_run(keys[run], payloads[run], spare_keys, spare_payloads)

    return sort_buckets
