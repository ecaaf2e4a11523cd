"""The base of codecs that store every value, a tile at a time."""

from abc import abstractmethod
from typing import ClassVar

import numpy as np

from thinwire._kernels.device import Flags
from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import Array, Buffer, DType, working
from thinwire._kernels.formats import Norm, TileFormat
from thinwire._kernels.layout import TILE, Blend, Layout, mask_sizes
from thinwire.codecs.base import Codec


class DenseCodec(Codec):
    recordable: ClassVar[tuple[str, ...]] = "encode", "step", "decode"
    # Tiles are encoded relative to the norm, so it takes a pass of its own beforehand.
    norm_comes_first: ClassVar[bool] = False

    @abstractmethod
    def tile_format(self, dtype: DType) -> TileFormat:
        """How one tile is stored."""

    def stored_norm(self) -> Norm | None:
        """The norm that each segment begins with."""
        return None

    def sizes(self, segments: Array, dtype: DType) -> Array:
        tiles, counts = self.tile_format(dtype), segments["count"]
        stored = counts if tiles.truncates else -(-counts // TILE) * TILE
        return tiles.norm_bytes + -(-stored * tiles.nbytes // TILE) + mask_sizes(segments)

    def telltales(self, segments: Array, dtype: DType) -> tuple[Array, Array, DType] | None:
        if self.stored_norm() is None:
            return None
        return segments["offset"], np.full(len(segments), working(dtype).itemsize), working(dtype)

    def encode(
        self,
        values: Buffer,
        layout: Layout,
        payload: Buffer,
        seed: int,
        blend: Blend | None = None,
        merged: Buffer | None = None,
    ) -> None:
        device, tiles, norm = device_of(values), self.tile_format(layout.dtype), self.stored_norm()
        masks_later = self.norm_comes_first or blend is not None or merged is not None
        if self.norm_comes_first:
            parts = device.scan(values, layout, blend=blend, norm=norm)
        else:
            masks = layout.keeps_zero_rows and not masks_later
            parts = device.scan(
                values, layout, tiles, payload, seed, blend=blend, norm=norm, masks=masks
            )
        if blend is not None:
            values, layout = blend.result, layout.packed
        if layout.keeps_zero_rows and masks_later:
            device.write_row_masks(values, layout, payload, merged)
        if norm is not None:
            device.write_norms(values, layout, norm, parts, payload)
        if self.norm_comes_first:
            device.scan(values, layout, tiles, payload, seed)

    def decode(
        self, payloads: Buffer, sources: Array, layout: Layout, out: Buffer, subtract: bool = False
    ) -> Flags:
        tiles = self.tile_format(layout.dtype)
        return device_of(out).decode_tiles(tiles, payloads, sources, layout, out, subtract)

    def reply(
        self,
        payloads: Buffer,
        sources: Array,
        layout: Layout,
        scratch: Buffer,
        payload: Buffer,
        seed: int,
    ) -> Flags:
        if self.stored_norm() is not None:
            return super().reply(payloads, sources, layout, scratch, payload, seed)
        tiles = self.tile_format(layout.dtype)
        return device_of(scratch).reply_tiles(
            tiles, payloads, sources, layout, scratch, payload, seed
        )
