"""A parallel, stable sort of unsigned keys with a payload each."""

import numpy as np

from thinwire._kernels.cpu import pool, radix
from thinwire._kernels.dtypes import Array

# Sorting a key, or reading a scattered row, takes about as long as streaming this many bytes.
BYTES_PER_KEY = 64

_BUCKET_BITS = 12  # a bucket of about this many pairs is sorted within the cache
_LARGEST_SINGLE_BUCKET = 1 << 15


def sort_pairs(keys: Array, key_bits: int, payloads: Array) -> tuple[Array, Array]:
    """The sorted keys and payloads. `keys` must be below `2**key_bits`, and is used up."""
    size = len(keys)
    sort_buckets = radix.bucket_sorter(keys.dtype, payloads.dtype)
    other_keys, moved = np.empty(size, keys.dtype), np.empty(size, payloads.dtype)
    if size <= _LARGEST_SINGLE_BUCKET:
        payloads = payloads.copy()
        sort_buckets(keys, payloads, other_keys, moved, np.array((0, size), np.int64))
        return keys, payloads
    edges = _deal(keys, min(key_bits, 64), payloads, other_keys, moved)

    def sort_buckets_that_start_in(first: int, last: int) -> None:
        start, stop = edges.searchsorted((first, last))
        mine = edges[start : stop + 1]
        spare_payloads = np.empty(np.diff(mine).max(initial=0), payloads.dtype)
        sort_buckets(other_keys, moved, keys[mine[0] :], spare_payloads, mine)

    pool.run(sort_buckets_that_start_in, size, size * BYTES_PER_KEY)
    return other_keys, moved


def _deal(keys: Array, key_bits: int, payloads: Array, *outputs: Array) -> Array:
    """Deal the pairs into buckets by their leading digit, and return the edges of the buckets."""
    digit_bits = min(len(keys).bit_length() - _BUCKET_BITS, radix.MAX_DIGIT_BITS, key_bits)
    shift, work = key_bits - digit_bits, len(keys) * BYTES_PER_KEY
    parts = min(pool.thread_count(), work // pool.MIN_BYTES_PER_THREAD)
    counts = np.zeros((parts, 1 << digit_bits), np.int64)
    pool.run(radix.bucket_counter(keys.dtype), parts, 2 * keys.nbytes, keys, shift, counts)
    edges = np.concatenate(([0], counts.sum(axis=0).cumsum()))
    cursors = edges[:-1] + counts.cumsum(axis=0) - counts
    deal = radix.dealer(keys.dtype, payloads.dtype)
    pool.run(deal, parts, work, keys, payloads, shift, cursors, *outputs)
    return edges
