"""Hashing ids into buckets."""

from typing import Any

from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import INTEGERS, Buffer, DType
from thinwire.arrays.integers import INT32, INT64, INT64_MAX, whole_number
from thinwire.arrays.interop import as_buffer, check_dtype, dtype_of, like
from thinwire.arrays.uncompiled import uncompiled


@uncompiled
def index_hash(ids: Any, modulo: int, seed: int = 0) -> Any:
    """Buckets in `[0, modulo)` equal to those of Caffe2's IndexHash, for models trained with it.

    The result has the shape and dtype of `ids`, int32 or int64, and an id's bucket depends on
    which of the two it is. The hash mixes poorly: give new models `mix_hash`.
    """
    array = as_buffer(ids)
    dtype = dtype_of(array)
    check_dtype(dtype, (INT64, INT32), "the dtype of ids")
    return like(_hash(array, dtype, modulo, seed, mixes=False), ids)


@uncompiled
def mix_hash(ids: Any, modulo: int, seed: int = 0) -> Any:
    """Evenly spread buckets in `[0, modulo)`, the same on every machine and in every release.

    Equal ids get equal buckets whatever their integer dtype, and each seed gives an unrelated
    assignment. The result has the shape of `ids`; it is int32 for int32 ids, otherwise int64.
    """
    array = as_buffer(ids)
    given = dtype_of(array)
    dtype = INT32 if given == INT32 else INT64
    if given != dtype:
        check_dtype(given, INTEGERS, "the dtype of ids")
    return like(_hash(array, dtype, modulo, seed, mixes=True), ids)


def checked_seed(seed: int) -> int:
    """A signed or unsigned 64-bit seed, as the signed one with the same bits."""
    return (whole_number(seed, "seed", -(2**63), 2**64 - 1) + 2**63) % 2**64 - 2**63


def _hash(ids: Buffer, dtype: DType, modulo: int, seed: int, mixes: bool) -> Buffer:
    modulo = whole_number(modulo, "modulo", 1, INT64_MAX >> (64 - 8 * dtype.itemsize))
    return device_of(ids).hash_ids(ids, dtype, mixes, modulo, checked_seed(seed) % 2**64)
