"""Kernels that map ids to buckets."""

import functools
from collections.abc import Callable

import numba
import numpy as np

from thinwire._kernels.cpu import crew
from thinwire._kernels.cpu.division import multiply_high, reciprocal, remainder
from thinwire._kernels.cpu.jit import Kernel, kernel, reads, writes
from thinwire._kernels.cpu.mixing import GOLDEN_GAMMA, mix64
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, traced
from thinwire._kernels.dtypes import Array, DType, unsigned

_LANES = 16


def caffe2_buckets(
    ids: Vector, seed: Vector, modulo: Vector, multiplier: Vector, shift: Vector
) -> Vector:
    """Horner's rule over the signed bytes, rearranged so that all but the bytes is a constant."""
    width = ids.dtype.itemsize
    # Flipping a signed byte's top bit adds 128 to it and makes it unsigned.
    octets = ids.view(unsigned(ids.dtype)) ^ int.from_bytes(b"\x80" * width)
    total = octets & 0xFF
    for place in range(1, width):
        total = total * 65537 + ((octets >> 8 * place) & 0xFF)
    excess = 128 * sum(65537**power for power in range(width))
    start = seed * (0xDEADBEEF * 65537**width % 2**64) - excess % 2**64
    return remainder((total + start).view(ids.dtype), modulo, multiplier, shift)


def mixed_buckets(ids: Vector, seed: Vector, modulo: Vector, *_reciprocal: Vector) -> Vector:
    """SplitMix64's output at position `id` of the seed's stream, scaled down to the buckets."""
    positions = ids.astype(np.int64).view(np.uint64)
    return multiply_high(mix64(positions * GOLDEN_GAMMA + mix64(seed + GOLDEN_GAMMA)), modulo)


@functools.cache
def hasher(buckets_of: Callable[..., Vector], dtype: DType) -> Kernel:
    """A kernel that applies `buckets_of` to a range of ids, in place if need be."""

    def hash_lanes(
        ids: Memory, out: Memory, settings: tuple[Vector], at: Vector, count: Vector | None = None
    ) -> None:
        buckets = buckets_of(ids.load(at, _LANES, count=count), *settings)
        out.store(at, buckets.astype(unsigned(dtype)), count)

    step = traced(hash_lanes)

    @kernel(reads(dtype), writes(dtype), *[numba.uint64] * 4, numba.int64, numba.int64)
    def hash_range(
        ids: Array,
        out: Array,
        seed: int,
        modulo: int,
        multiplier: int,
        shift: int,
        first: int,
        last: int,
    ) -> None:
        settings = (seed, modulo, multiplier, shift)
        rest = (last - first) % _LANES
        for at in range(first, last - rest, _LANES):
            step(ids, out, settings, at)
        step(ids, out, settings, last - rest, rest)

    return hash_range


def hash_ids(ids: Array, dtype: DType, mixes: bool, modulo: int, seed: int) -> Array:
    if ids.dtype == dtype and ids.flags.forc:
        out = np.empty_like(ids)
    else:
        ids = out = ids.astype(dtype)  # gathered into the result, and hashed there
    settings = (seed, modulo, *reciprocal(modulo, 8 * dtype.itemsize))
    hash_range = hasher(mixed_buckets if mixes else caffe2_buckets, dtype)
    crew.run(hash_range, out.size, 2 * out.nbytes, ids.ravel("K"), out.ravel("K"), *settings)
    return out
