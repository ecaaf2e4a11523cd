"""Hashing ids into buckets."""

from collections.abc import Callable
from typing import Any

import numpy as np

from thinwire._kernels.cpu import pool
from thinwire._kernels.cpu.division import reciprocal
from thinwire._kernels.cpu.hashing import caffe2_buckets, hasher, mixed_buckets
from thinwire._kernels.dtypes import INTEGERS, Array, DType
from thinwire.arrays.integers import INT32, INT64, INT64_MAX, whole_number
from thinwire.arrays.interop import as_numpy, check_dtype, like


def index_hash(ids: Any, modulo: int, seed: int = 0) -> Any:
    """Buckets in `[0, modulo)` equal to those of Caffe2's IndexHash, for models trained with it.

    The result has the shape and dtype of `ids`, int32 or int64, and an id's bucket depends on
    which of the two it is. The hash mixes poorly: give new models `mix_hash`.
    """
    array = as_numpy(ids)
    check_dtype(array.dtype, (INT64, INT32), "the dtype of ids")
    return like(_hash(caffe2_buckets, array, array.dtype, modulo, seed), ids)


def mix_hash(ids: Any, modulo: int, seed: int = 0) -> Any:
    """Evenly spread buckets in `[0, modulo)`, the same on every machine and in every release.

    Equal ids get equal buckets whatever their integer dtype, and each seed gives an unrelated
    assignment. The result has the shape of `ids`; it is int32 for int32 ids, otherwise int64.
    """
    array = as_numpy(ids)
    dtype = INT32 if array.dtype == INT32 else INT64
    if array.dtype != dtype:
        check_dtype(array.dtype, INTEGERS, "the dtype of ids")
    return like(_hash(mixed_buckets, array, dtype, modulo, seed), ids)


def checked_seed(seed: int) -> int:
    """A signed or unsigned 64-bit seed, as the signed one with the same bits."""
    return (whole_number(seed, "seed", -(2**63), 2**64 - 1) + 2**63) % 2**64 - 2**63


def _hash(
    buckets_of: Callable[..., Any], ids: Array, dtype: DType, modulo: int, seed: int
) -> Array:
    bits = 8 * dtype.itemsize
    modulo = whole_number(modulo, "modulo", 1, INT64_MAX >> (64 - bits))
    seed = checked_seed(seed) % 2**64
    if ids.dtype == dtype and ids.flags.forc:
        out = np.empty_like(ids)
    else:
        ids = out = ids.astype(dtype)  # gathered into the result, and hashed there
    arguments = (ids.ravel("K"), out.ravel("K"), seed, modulo, *reciprocal(modulo, bits))
    pool.run(hasher(buckets_of, dtype), out.size, 2 * out.nbytes, *arguments)
    return out
