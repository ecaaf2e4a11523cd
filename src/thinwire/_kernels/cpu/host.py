"""The `Device` for NumPy arrays."""

from collections.abc import Sequence

import numpy as np

from thinwire._kernels.cpu import landing
from thinwire._kernels.cpu.arrays import hashing
from thinwire._kernels.cpu.dense import norms, row_masks, tile_decoder, tile_encoder
from thinwire._kernels.cpu.lowrank import orthonormal, products
from thinwire._kernels.cpu.sparse import randomk, sparse_decoder, ternary, topk
from thinwire._kernels.device import Flags
from thinwire._kernels.dtypes import Array, Buffer, DType, to_numpy
from thinwire._kernels.formats import TileFormat
from thinwire._kernels.layout import Layout


class Host:
    is_host = True

    isfinite = staticmethod(np.isfinite)
    table = download = staticmethod(np.asarray)

    idle_segments = staticmethod(row_masks.idle_segments)
    scan = staticmethod(tile_encoder.scan)
    write_row_masks = staticmethod(row_masks.write)
    at_most = staticmethod(norms.at_most)
    write_norms = staticmethod(norms.write)
    decode_tiles = staticmethod(tile_decoder.decode)
    encode_topk = staticmethod(topk.encode)
    encode_randomk = staticmethod(randomk.encode)
    mark_not_finite = staticmethod(randomk.mark_not_finite)
    decode_sparse = staticmethod(sparse_decoder.decode)
    pack_ternary = staticmethod(ternary.pack)
    unpack_ternary = staticmethod(ternary.unpack)
    land = staticmethod(landing.land)
    project_rows = staticmethod(products.project_rows)
    project_columns = staticmethod(products.project_columns)
    orthonormalise = staticmethod(orthonormal.orthonormalise)
    expand = staticmethod(products.expand)
    hash_ids = staticmethod(hashing.hash_ids)

    def empty(self, shape: int | tuple[int, ...], dtype: DType) -> Array:
        return np.empty(shape, dtype)

    def zeros(self, shape: int | tuple[int, ...], dtype: DType) -> Array:
        return np.zeros(shape, dtype)

    def cast(self, buffer: Array, dtype: DType) -> Array:
        return buffer.astype(dtype, copy=False)

    def put(self, values: Buffer | float) -> Buffer:
        return to_numpy(values) if hasattr(values, "is_cpu") else values

    def concatenate(self, buffers: Sequence[Array]) -> Array:
        return np.concatenate(buffers)

    def where(self, condition: Array, yes: Array | float, no: Array) -> Array:
        return np.where(condition, yes, no)

    def all_true(self, flags: Sequence[Flags]) -> np.bool_:
        return np.bool_(all(each if type(each) is bool else each.all() for each in flags))

    def copy_segments(self, source: Array, layout: Layout, chosen: Array, out: Array) -> None:
        for index in chosen.nonzero()[0]:
            span = layout.state_spans[index]
            out[span] = source[span]

    def reply_tiles(
        self,
        tiles: TileFormat,
        payloads: Array,
        sources: Array,
        layout: Layout,
        scratch: Array,
        payload: Array,
        seed: int,
    ) -> bool:
        finite = tile_decoder.decode(tiles, payloads, sources, layout, scratch, False)
        tile_encoder.scan(scratch, layout, tiles, payload, seed)
        if layout.keeps_zero_rows:
            row_masks.write(scratch, layout, payload, payloads)
        return finite
