"""Trickle's code: the largest values, as signs and one magnitude.

A segment's bytes are a magnitude in bfloat16, top-k's positions, and a base-3 digit for each of
them, five to a byte and lowest first: 0 for zero, 1 for the magnitude and 2 for its negative. The
zero spares values that were kept only because their segment has too few that matter.
"""

import functools
from dataclasses import dataclass

import numpy as np

from thinwire._kernels.cpu.sparse import elias_fano
from thinwire._kernels.device import Flags
from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import BFLOAT16, BYTE, FLOAT32, Array, Buffer, DType
from thinwire._kernels.formats import DIGITS_PER_BYTE, MAGNITUDE_BYTES, SHARE, SparseFormat
from thinwire._kernels.layout import Blend, Layout, starts_of
from thinwire.codecs.base import Codec

DIGIT_BITS = 8 / DIGITS_PER_BYTE  # which is also what a value takes once all are kept
_SHARES_KEPT = np.geomspace(1e-9, 0.4, 400)
_BITS_PER_VALUE = _SHARES_KEPT * (np.log2(1 / _SHARES_KEPT - 1) + 2 + DIGIT_BITS)
# A tensor's bits per value fall with this power of its size. At equal bits, a large embedding
# would take nearly all of them, and small tensors would never be heard.
_SIZE_POWER = 0.4
_STAGED = SparseFormat(draws=False, stored=BFLOAT16, scales=False)
_SPARE_BYTES = 16  # after a staged segment, as kernels write whole vectors


@dataclass(frozen=True)
class Ternary(Codec):
    """A tensor of `n` values gets about `scale / n ** 0.4` bits for each. Values must be finite.

    It has no name, as it is not a format of packets.
    """

    scale: float

    dtypes = (FLOAT32,)

    def __str__(self) -> str:
        return "ternary"

    @classmethod
    def within(cls, segments: Array, nbytes: float) -> "Ternary":
        """The finest code that fits these segments into `nbytes`, or else the shortest one."""
        low, high = -20.0, 20.0
        for _ in range(14):
            middle = (low + high) / 2
            fits = cls(2**middle).sizes(segments, FLOAT32).sum() <= nbytes
            low, high = (middle, high) if fits else (low, middle)
        return cls(2**low)

    def shares(self, segments: Array) -> Array:
        bits, counts = self.scale / segments["total"] ** _SIZE_POWER, segments["count"]
        kept = np.where(bits < DIGIT_BITS, np.interp(bits, _BITS_PER_VALUE, _SHARES_KEPT), 1)
        shares = np.zeros(len(segments), SHARE)
        shares["kept"] = np.maximum(np.rint(kept * counts), 1)
        shares["low_bits"], shares["position_bytes"] = elias_fano.plan(counts, shares["kept"])
        return shares

    def sizes(self, segments: Array, dtype: DType) -> Array:
        shares = self.shares(segments)
        return MAGNITUDE_BYTES + shares["position_bytes"] + -(-shares["kept"] // DIGITS_PER_BYTE)

    def encode(
        self,
        values: Buffer,
        layout: Layout,
        payload: Buffer,
        seed: int,
        blend: Blend | None = None,
        merged: Buffer | None = None,
    ) -> None:
        device, (places, shares) = device_of(values), _staging(self, layout)
        staged = device.empty(places.nbytes, BYTE)
        device.encode_topk(values, places, shares, BFLOAT16, staged)
        device.pack_ternary(staged, places, layout, shares, payload)

    def decode(
        self, payloads: Buffer, sources: Array, layout: Layout, out: Buffer, subtract: bool = False
    ) -> Flags:
        device, (places, shares) = device_of(out), _staging(self, layout)
        staged = device.empty((len(sources), places.nbytes), BYTE)
        device.unpack_ternary(payloads, places, layout, shares, staged)
        return device.decode_sparse(_STAGED, staged, sources, places, shares, out, subtract)

    @staticmethod
    def magnitudes(payloads: Array, offsets: Array) -> Array:
        """Those of the segments that begin at `offsets`, for each payload on the host."""
        stored = payloads.take(offsets[:, None] + np.arange(MAGNITUDE_BYTES), axis=1)
        return stored.view(BFLOAT16)[..., 0].astype(FLOAT32)


@functools.lru_cache(maxsize=1024)
def _staging(codec: Ternary, layout: Layout) -> tuple[Layout, Array]:
    """Where the segments lie as top-k's kernels read and write them, and their shares."""
    segments, shares = layout.segments.copy(), codec.shares(layout.segments)
    segments["nbytes"] = shares["position_bytes"] + shares["kept"] * 2 + _SPARE_BYTES
    segments["offset"] = starts_of(segments["nbytes"])
    return Layout(segments, layout.dtype), shares
