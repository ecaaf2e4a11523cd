"""A parallel, stable sort of unsigned keys with a payload each."""

import itertools

import numpy as np

from thinwire._kernels.cpu import pool
from thinwire._kernels.cpu.arrays import radix, tagging
from thinwire._kernels.dtypes import Array

# Sorting a key, or reading a scattered row, takes about as long as streaming this many bytes.
BYTES_PER_KEY = 64

_BUCKET_BITS = 13  # aim at up to 2**13 pairs per bucket, which the second-level cache holds
_LARGEST_CACHED_BUCKET = 1 << 15
_MOST_IN_ONE_BUCKET = 1 / 8  # past this share, buckets are quantiles instead of leading digits
_SAMPLE_SIZE = 4 << radix.QUANTILE_BITS


def sort_pairs(keys: Array, key_bits: int, payloads: Array) -> tuple[Array, Array]:
    """The sorted keys and payloads. `keys` must be below `2**key_bits`, and is used up."""
    size = len(keys)
    sort_buckets = radix.bucket_sorter(keys.dtype, payloads.dtype)
    other_keys, moved = np.empty(size, keys.dtype), np.empty(size, payloads.dtype)
    if size <= _LARGEST_CACHED_BUCKET:
        payloads = payloads.copy()
        sort_buckets(keys, payloads, other_keys, moved, np.array((0, size), np.int64))
        return keys, payloads
    if _ascend(keys[:: size // _SAMPLE_SIZE + 1]) and _ascend(keys):
        return keys, payloads.copy()
    labels, shift, bits = _label(keys, min(key_bits, 64))
    edges = _deal(keys, payloads, labels, shift, bits, other_keys, moved)
    if labels is not keys:
        sort_buckets, edges = _sort_skewed, _coarser(edges)

    def sort_buckets_that_start_in(first: int, last: int) -> None:
        start, stop = edges.searchsorted((first, last))
        mine = edges[start : stop + 1]
        spare_payloads = np.empty(np.diff(mine).max(initial=0), payloads.dtype)
        sort_buckets(other_keys, moved, keys[mine[0] :], spare_payloads, mine)

    pool.run(sort_buckets_that_start_in, size, size * BYTES_PER_KEY)
    return other_keys, moved


def _ascend(keys: Array) -> bool:
    def ascend(first: int, last: int) -> bool:
        return bool((keys[first:last] <= keys[first + 1 : last + 1]).all())

    return all(pool.run(ascend, len(keys) - 1, keys.nbytes))


def _coarser(edges: Array) -> Array:
    """Without the edges between small buckets, for which calls from Python would not pay."""
    after = edges.searchsorted(np.arange(0, edges[-1], 1 << _BUCKET_BITS), "right")
    return np.unique(edges[[*(after - 1), *after, -1]])


def _sort_skewed(
    keys: Array, payloads: Array, spare_keys: Array, spare_payloads: Array, edges: Array
) -> None:
    """As the kernel of `radix.bucket_sorter`."""
    tag, untag = tagging.tagger(keys.dtype), tagging.untagger(keys.dtype, payloads.dtype)
    words = np.empty(len(spare_payloads), np.uint64)
    for start, stop in itertools.pairwise(edges.tolist()):
        if (dropped := tag(keys[start:stop], words)) != tagging.IN_ORDER:
            words[: stop - start].sort()
            pairs = keys[start:stop], payloads[start:stop]
            untag(*pairs, spare_keys, spare_payloads, words, dropped)


def _deal(
    keys: Array, payloads: Array, labels: Array, shift: int, bits: int, *outputs: Array
) -> Array:
    """Deal the pairs into buckets of ascending keys, and return the edges of the buckets."""
    work = len(keys) * BYTES_PER_KEY
    parts = min(pool.thread_count(), work // pool.MIN_BYTES_PER_THREAD)
    counts = np.zeros((parts, 1 << bits), np.int64)
    pool.run(radix.bucket_counter(labels.dtype), parts, 8 * len(keys), labels, shift, counts)
    edges = np.concatenate(([0], counts.sum(axis=0).cumsum()))
    cursors = edges[:-1] + counts.cumsum(axis=0) - counts
    deal = radix.dealer(keys.dtype, payloads.dtype, labels.dtype)
    pool.run(deal, parts, work, keys, payloads, labels, shift, cursors, *outputs)
    return edges


def _label(keys: Array, key_bits: int) -> tuple[Array, int, int]:
    """A label per key, the shift that turns it into a bucket, and the bits that then remain."""
    bits = min(len(keys).bit_length() - _BUCKET_BITS, radix.MAX_DIGIT_BITS, key_bits)
    shift = key_bits - bits
    sample = np.sort(keys[np.arange(_SAMPLE_SIZE) * len(keys) // _SAMPLE_SIZE])
    fullest = np.bincount((sample >> shift).astype(np.intp)).max() / _SAMPLE_SIZE
    if shift and fullest > max(_MOST_IN_ONE_BUCKET, _LARGEST_CACHED_BUCKET / len(keys)):
        return _quantiles(keys, sample), 0, radix.QUANTILE_BITS
    return keys, shift, bits


def _quantiles(keys: Array, sample: Array) -> Array:
    """Number the keys so that each number has about as many, or else only equal keys."""
    splitters = sample[:: len(sample) >> radix.QUANTILE_BITS].copy()
    splitters[1:] += splitters[1:] == splitters[:-1]  # a frequent key gets a bucket to itself
    splitters.sort()
    splitters[0] = 0
    tree = np.concatenate([splitters[::stride] for stride in radix.QUANTILE_STRIDES])
    out = np.empty(len(keys), np.uint16)
    pool.run(radix.quantile_finder(keys.dtype), len(keys), 4 * keys.nbytes, keys, tree, out)
    return out
