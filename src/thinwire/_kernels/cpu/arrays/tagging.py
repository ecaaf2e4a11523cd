"""Kernels around a plain sort of words, which each hold a key's leading bits and its position.

Skewed keys take a radix sort many passes. NumPy's vectorised quicksort does not mind them, and the
positions make it stable.
"""

import functools

import numba
import numpy as np

from thinwire._kernels.cpu.arrays.radix import sort_run, tied_run
from thinwire._kernels.cpu.jit import Kernel, kernel, reads, writes
from thinwire._kernels.cpu.scalars import bit_length
from thinwire._kernels.dtypes import Array, DType

IN_ORDER = -1

_u = np.uint64


@functools.cache
def tagger(key: DType) -> Kernel:
    """A kernel that makes the words, and returns how many low bits they lack; or `IN_ORDER`."""

    @kernel(reads(key), writes(np.uint64))
    def tag(keys: Array, words: Array) -> int | np.int64:
        least, most, descents = _u(keys[0]), _u(keys[0]), 0
        for index in range(1, len(keys)):
            least, most = min(least, _u(keys[_u(index)])), max(most, _u(keys[_u(index)]))
            descents += keys[_u(index)] < keys[_u(index - 1)]
        if not descents:
            return IN_ORDER
        tag_bits = bit_length(_u(len(keys)))
        dropped = _u(max(bit_length(most - least) + 1 + tag_bits - 64, 0))
        for index in range(len(keys)):
            leading = (_u(keys[index]) >> dropped) - (least >> dropped)
            words[index] = leading << _u(tag_bits) | _u(index)
        return np.int64(dropped)

    return tag


@functools.cache
def untagger(key: DType, payload: DType) -> Kernel:
    """A kernel that moves pairs to where their sorted words are, and orders those that tied."""
    pairs = writes(key), writes(payload)

    @kernel(*pairs, *pairs, reads(np.uint64), numba.int64)
    def untag(
        keys: Array,
        payloads: Array,
        spare_keys: Array,
        spare_payloads: Array,
        words: Array,
        dropped: int,
    ) -> None:
        for index in range(len(keys)):
            spare_keys[index], spare_payloads[index] = keys[index], payloads[index]
        mask = (_u(1) << _u(bit_length(_u(len(keys))))) - _u(1)
        for index in range(len(keys)):
            origin = words[index] & mask
            keys[index], payloads[index] = spare_keys[origin], spare_payloads[origin]
        for index in range(1, len(keys) if dropped else 0):
            if keys[_u(index)] < keys[_u(index - 1)]:
                start, stop = tied_run(keys, index, dropped)
                sort_run(keys[start:stop], payloads[start:stop], spare_keys, spare_payloads)

    return untag
