"""Coding a large strided array a slab at a time, so that it is never copied whole.

That takes a codec whose tiles stand alone. A norm or a selection looks at all values first.
"""

import math
from collections.abc import Iterator

import numpy as np

from thinwire._kernels.dtypes import BYTE, Array, Buffer
from thinwire._kernels.layout import TILE, Layout, mask_sizes, one_source, segment_table
from thinwire.arrays.copying import copy_into, flattened
from thinwire.codecs.base import Codec
from thinwire.codecs.dense import DenseCodec

_SLAB = 1 << 20  # values; their copy stays in the last-level cache
_LEAST_DEPTH = 32  # gives whole bytes of a mask, and whole cache lines of a transposed array


def suit(codec: Codec, array: Buffer) -> bool:
    """Whether to code `array` in slabs."""
    if not isinstance(array, np.ndarray) or array.size <= 4 * _SLAB or array.flags.c_contiguous:
        return False
    return isinstance(codec, DenseCodec) and codec.stored_norm() is None


def encode(codec: Codec, array: Array, layout: Layout, payload: Array, seed: int) -> None:
    """As the codec's `encode`, for the layout of a packet."""
    # The slabs of a flat array share its one bit, which stays set only if all of them are zero.
    payload[layout.nbytes - mask_sizes(layout.segments)[0] :] = 0xFF
    for slab, own, tiles, mask in _cut(codec, array, layout, payload):
        encoded = np.empty(own.nbytes, BYTE)
        codec.encode(flattened(slab), own, encoded, seed)
        tiles[:] = encoded[: len(tiles)]
        mask &= encoded[len(tiles) :]


def decode(codec: Codec, out: Array, layout: Layout, payload: Array, seed: int) -> None:
    """Undo `encode`."""
    for slab, own, *parts in _cut(codec, out, layout, payload):
        values = np.empty(slab.shape, slab.dtype)
        codec.decode(np.concatenate(parts)[None], one_source(seed), own, values.ravel())
        copy_into(slab, values)


def _cut(
    codec: Codec, array: Array, layout: Layout, payload: Array
) -> Iterator[tuple[Array, Layout, Array, Array]]:
    """Each slab of the first axis, its layout as a segment, and its tiles and mask in `payload`."""
    inner, row = array[0].size, int(layout.segments["row"][0])
    depth = math.lcm(TILE // math.gcd(TILE, inner), _LEAST_DEPTH)
    depth *= max(_SLAB // (depth * inner), 1)
    tiles, masks = np.split(payload, layout.nbytes - mask_sizes(layout.segments))
    for start in range(0, len(array), depth):
        slab, position = array[start : start + depth], start * inner
        segment = segment_table([(0, slab.size, 0, position, array.size, row)])
        segment["nbytes"] = codec.sizes(segment, array.dtype)
        mask = masks[position // max(8 * row, 1) :][: mask_sizes(segment)[0]]
        own_tiles, tiles = np.split(tiles, segment["nbytes"] - len(mask))
        yield slab, Layout(segment, array.dtype), own_tiles, mask
