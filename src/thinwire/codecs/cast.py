"""Codecs that send plain values."""

from dataclasses import dataclass
from typing import Any

from thinwire._kernels import formats
from thinwire._kernels.device import Flags
from thinwire._kernels.dtypes import BOOL, REALS, Array, Buffer, DType
from thinwire._kernels.formats import TileFormat
from thinwire._kernels.layout import Blend, Layout
from thinwire.arrays.copying import copy_into
from thinwire.codecs.dense import DenseCodec
from thinwire.codecs.settings import float_name
from thinwire.errors import DecodeError


class _Plain(DenseCodec):
    """Where a payload is just the values' bytes, and nobody asks if they are finite, it copies."""

    def encode(
        self,
        values: Buffer,
        layout: Layout,
        payload: Buffer,
        seed: int,
        blend: Blend | None = None,
        merged: Buffer | None = None,
    ) -> None:
        if blend is not None or not (
            layout.is_whole and len(payload) == layout.nbytes == values.nbytes
        ):
            super().encode(values, layout, payload, seed, blend, merged)
        else:  # a boolean array that views other bytes may hold any number for True
            copy_into(payload.view(values.dtype), values != 0 if layout.dtype == BOOL else values)

    def decode(
        self, payloads: Buffer, sources: Array, layout: Layout, out: Buffer, subtract: bool = False
    ) -> Flags:
        if subtract or not (layout.is_whole and payloads.nbytes == layout.nbytes == out.nbytes):
            return super().decode(payloads, sources, layout, out, subtract)
        copy_into(out, payloads[0].view(out.dtype))
        return True


@dataclass(frozen=True)
class Cast(_Plain):
    """Round to `dtype`: "bfloat16", "float16" or "float32".

    Values that are already that narrow travel unchanged. Under "float16", magnitudes past 65504
    become infinite, as in any cast.
    """

    dtype: Any = "bfloat16"

    name = "cast"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle(dtype=float_name("dtype", self.dtype))

    def tile_format(self, dtype: DType) -> TileFormat:
        return formats.cast(self.dtype, dtype)


@dataclass(frozen=True)
class Uncompressed(_Plain):
    """Send values as they are.

    Means take floats, so integers and booleans come only in packets: one segment, which is copied.
    """

    name = "none"
    dtypes = REALS
    two_way = False
    recordable = ()

    def tile_format(self, dtype: DType) -> TileFormat:
        return formats.cast(dtype, dtype)

    def check(self, payload: Array, layout: Layout) -> None:
        if layout.dtype == BOOL and payload.max(initial=0) > 1:
            raise DecodeError("the payload has a boolean that is neither 0 nor 1")
