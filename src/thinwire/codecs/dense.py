"""The base of codecs that store every value, a tile at a time."""

from abc import abstractmethod
from typing import ClassVar

from thinwire._kernels.cpu import norms, row_masks, tile_decoder
from thinwire._kernels.cpu.norms import Norm
from thinwire._kernels.cpu.tile_encoder import scan
from thinwire._kernels.cpu.tiles import TileCode
from thinwire._kernels.dtypes import Array, DType
from thinwire._kernels.layout import TILE, Blend, Layout
from thinwire.codecs.base import Codec


class DenseCodec(Codec):
    # Tiles are encoded relative to the norm, so it takes a pass of its own beforehand.
    norm_comes_first: ClassVar[bool] = False

    @abstractmethod
    def tile_code(self, dtype: DType) -> TileCode:
        """The kernel code for one tile."""

    def stored_norm(self) -> Norm | None:
        """The norm that each segment begins with."""
        return None

    def sizes(self, segments: Array, dtype: DType) -> Array:
        code, counts = self.tile_code(dtype), segments["count"]
        stored = counts if code.truncates else -(-counts // TILE) * TILE
        return code.norm_bytes + -(-stored * code.nbytes // TILE) + row_masks.sizes(segments)

    def encode(
        self,
        values: Array,
        layout: Layout,
        payload: Array,
        seed: int,
        blend: Blend | None = None,
        merged: Array | None = None,
    ) -> None:
        code, norm = self.tile_code(layout.dtype), self.stored_norm()
        if self.norm_comes_first:
            parts = scan(values, layout, blend=blend, norm=norm)
        else:
            parts = scan(values, layout, code, payload, seed, blend=blend, norm=norm)
        if blend is not None:
            values, layout = blend.result, layout.packed
        if layout.keeps_zero_rows:
            row_masks.write(values, layout, payload, merged)
        if norm is not None:
            norms.write(values, layout, norm, parts, payload)
        if self.norm_comes_first:
            scan(values, layout, code, payload, seed)

    def decode(
        self, payloads: Array, sources: Array, layout: Layout, out: Array, subtract: bool = False
    ) -> bool:
        code = self.tile_code(layout.dtype)
        return tile_decoder.decode(code, payloads, sources, layout, out, subtract)
