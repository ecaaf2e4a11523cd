"""The `Device` for NumPy arrays."""

from collections.abc import Sequence

import numpy as np

from thinwire._kernels.cpu.arrays import hashing
from thinwire._kernels.cpu.dense import norms, row_masks, tile_decoder, tile_encoder
from thinwire._kernels.cpu.lowrank import orthonormal, products
from thinwire._kernels.cpu.sparse import randomk, sparse_decoder, topk
from thinwire._kernels.device import Flags
from thinwire._kernels.dtypes import Array, Buffer, DType, to_numpy
from thinwire._kernels.layout import Layout


class Host:
    is_host = True

    empty = staticmethod(np.empty)
    zeros = staticmethod(np.zeros)
    concatenate = staticmethod(np.concatenate)
    where = staticmethod(np.where)
    isfinite = staticmethod(np.isfinite)
    table = download = staticmethod(np.asarray)

    idle_segments = staticmethod(row_masks.idle_segments)
    scan = staticmethod(tile_encoder.scan)
    write_row_masks = staticmethod(row_masks.write)
    write_norms = staticmethod(norms.write)
    decode_tiles = staticmethod(tile_decoder.decode)
    encode_topk = staticmethod(topk.encode)
    encode_randomk = staticmethod(randomk.encode)
    mark_not_finite = staticmethod(randomk.mark_not_finite)
    decode_sparse = staticmethod(sparse_decoder.decode)
    project_rows = staticmethod(products.project_rows)
    project_columns = staticmethod(products.project_columns)
    orthonormalise = staticmethod(orthonormal.orthonormalise)
    expand = staticmethod(products.expand)
    hash_ids = staticmethod(hashing.hash_ids)

    def cast(self, buffer: Array, dtype: DType) -> Array:
        return buffer.astype(dtype, copy=False)

    def put(self, values: Buffer | float) -> Buffer:
        return to_numpy(values) if hasattr(values, "is_cpu") else values

    def all_true(self, flags: Sequence[Flags]) -> np.bool_:
        return np.bool_(all(each if type(each) is bool else each.all() for each in flags))

    def copy_segments(self, source: Array, layout: Layout, chosen: Array, out: Array) -> None:
        for index in chosen.nonzero()[0]:
            span = layout.state_spans[index]
            out[span] = source[span]
