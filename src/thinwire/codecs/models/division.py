"""Which of a model's arrays go through a codec and which stay exact, and where their bytes lie."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from thinwire._kernels.cpu import scattered
from thinwire._kernels.cpu.addresses import address_of
from thinwire._kernels.cpu.scattered import Blocks
from thinwire._kernels.dtypes import Array, DType
from thinwire._kernels.layout import SEGMENT, starts_of
from thinwire.codecs.base import Codec
from thinwire.codecs.cast import Uncompressed
from thinwire.codecs.models.outline import Outline

WAVE = 1 << 22  # bytes of whole arrays that pass through scratch space together


class Division:
    def __init__(self, outline: Outline, codec: Codec, is_lossy: Array) -> None:
        self.outline, self.codec, self.is_lossy = outline, codec, is_lossy
        # Each lossy array's payload is that of a packet of its own.
        self.segments = segments = np.zeros(len(is_lossy), SEGMENT)
        segments["count"] = segments["total"] = outline.counts
        segments["row"] = outline.rows * codec.masks_packets
        for dtype, arrays in floats_among(outline, is_lossy):
            segments["nbytes"][arrays] = codec.sizes(segments[arrays], dtype)
        segments["offset"] = starts_of(segments["nbytes"])
        self.lossy_bytes = int(segments["nbytes"].sum())

        self.widths = np.minimum(outline.itemsizes, 4)  # of the integers that are compared
        by_width = np.argsort(self.widths, kind="stable")
        self._exact = by_width[~is_lossy[by_width]]
        self.exact_offsets = np.zeros(len(is_lossy), np.int64)  # in a packet with no base
        self.exact_offsets[self._exact] = starts_of(outline.nbytes[self._exact])
        self.exact_bytes = int(outline.nbytes[self._exact].sum())

    @functools.cached_property
    def telltales(self) -> list[tuple[Array, Blocks, DType]] | None:
        """The codec's, for each float type: their offsets, and their blocks."""
        found = []
        for dtype, arrays in floats_among(self.outline, self.is_lossy):
            if (told := self.codec.telltales(self.segments[arrays], dtype)) is None:
                return None
            found.append((told[0], Blocks.of(told[1], np.arange(len(arrays))), told[2]))
        return found

    def was_finite(self, payload: Array) -> bool:
        """Whether the `telltales` say so of all the lossy arrays."""
        start = address_of(payload)
        return not any(
            (scattered.survey(blocks, dtype, start + offsets, None) & scattered.NOT_FINITE).any()
            for offsets, blocks, dtype in self.telltales or ()
        )

    @functools.cached_property
    def exact_blocks(self) -> Blocks:
        """It grows with the values, so a refused packet must not build it."""
        return self.outline.blocks(self._exact)

    @functools.cached_property
    def exact_by_width(self) -> list[tuple[int, Blocks, slice]]:
        """Each width, its blocks, and where those are among `exact_blocks`."""
        found, start = [], 0
        for width in 1, 2, 4:
            blocks = self.outline.blocks(self._exact[self.widths[self._exact] == width])
            if count := len(blocks.table):
                found.append((width, blocks, slice(start, start := start + count)))
        return found


@functools.lru_cache(maxsize=8)
def division_of(outline: Outline, codec: Codec, is_lossy: bytes) -> Division:
    return Division(outline, codec, np.frombuffer(is_lossy, bool))


def floats_among(outline: Outline, chosen: Array) -> Iterator[tuple[DType, Array]]:
    """Each float type, with the numbers of the `chosen` arrays that have it."""
    for dtype, arrays in outline.floats.items():
        if len(own := arrays[chosen[arrays]]):
            yield dtype, own


def in_waves(outline: Outline, arrays: Array) -> list[Array]:
    waves = outline.nbytes[arrays].cumsum() // WAVE
    edges = 0, *((waves[1:] != waves[:-1]).nonzero()[0] + 1).tolist(), None
    return [arrays[start:end] for start, end in itertools.pairwise(edges)]


def surveyed(outline: Outline, chosen: Array, values: Array, base: Array | None) -> Array:
    """`scattered.survey`, for the `chosen` arrays that hold floats."""
    flags = np.zeros(len(chosen), np.uint8)
    for dtype, arrays in floats_among(outline, chosen):
        flags |= scattered.survey(outline.blocks(arrays), dtype, values, base)
    return flags


def of_both_signs(outline: Outline, codec: Codec, values: Array) -> Array:
    """The arrays that may be lossy. One of a single sign, as a mask or a variance is, may not."""
    chosen = outline.compressible & (codec != Uncompressed())
    for dtype, arrays in floats_among(outline, chosen & bool(outline.paths and outline.paths[0])):
        chosen[arrays] = ~scattered.have_one_sign(dtype, values[arrays], outline.counts[arrays])
    return chosen


def lossy_arrays(outline: Outline, chosen: Array, values: Array, base: Array | None) -> Array:
    """Codecs would spoil a mask that holds infinities, and spend bytes on what has not changed."""
    flags = surveyed(outline, chosen, values, base)
    return (
        chosen & (flags & scattered.NOT_FINITE == 0)
        if base is None
        else flags == scattered.NOT_ZERO
    )
