"""The `Device` for torch tensors on one GPU."""

from collections.abc import Sequence

import numpy as np
import torch
import triton.language as tl
from triton.language import tensor

from thinwire._kernels.device import Flags
from thinwire._kernels.dtypes import Array, Buffer, DType, to_numpy
from thinwire._kernels.gpu import (
    hashing,
    landing,
    norms,
    orthonormal,
    products,
    randomk,
    row_masks,
    sparse_decoder,
    ternary,
    tile_decoder,
    tile_encoder,
    topk,
)
from thinwire._kernels.gpu.kernel import Kernel, torch_type
from thinwire._kernels.gpu.tables import STATE, constant, my_block, tables_of
from thinwire._kernels.gpu.tiles import load_block, store_block
from thinwire._kernels.layout import Layout


@Kernel
def _copy_kernel(
    source: tensor, segments: tensor, blocks: tensor, chosen: tensor, out: tensor
) -> None:
    segment, number, begin, count = my_block(segments, blocks)
    if tl.load(chosen + number):
        at = tl.load(segment + STATE) + begin
        store_block(out + at, load_block(source + at, count), count)


@Kernel
def _trial_kernel(out: tensor) -> None:
    """GPUs before Volta run most kernels, but lack this atomic."""
    tl.atomic_add(out, 1, sem="relaxed")


class Cuda:
    is_host = False

    isfinite = staticmethod(torch.isfinite)

    idle_segments = staticmethod(row_masks.idle_segments)
    scan = staticmethod(tile_encoder.scan)
    write_row_masks = staticmethod(row_masks.write)
    write_norms = staticmethod(norms.write)
    decode_tiles = staticmethod(tile_decoder.decode)
    reply_tiles = staticmethod(tile_decoder.reply)
    encode_topk = staticmethod(topk.encode)
    encode_randomk = staticmethod(randomk.encode)
    mark_not_finite = staticmethod(norms.mark_not_finite)
    decode_sparse = staticmethod(sparse_decoder.decode)
    pack_ternary = staticmethod(ternary.pack)
    unpack_ternary = staticmethod(ternary.unpack)
    land = staticmethod(landing.land)
    project_rows = staticmethod(products.project_rows)
    project_columns = staticmethod(products.project_columns)
    orthonormalise = staticmethod(orthonormal.orthonormalise)
    expand = staticmethod(products.expand)
    hash_ids = staticmethod(hashing.hash_ids)

    def __init__(self, place: torch.device) -> None:
        self._place = place

    def try_kernel(self) -> None:
        """Raise whatever keeps Triton from compiling for this GPU, or from running on it."""
        for _ in range(2):  # a kernel's later launches take a shorter way
            _trial_kernel(1, self.empty(1, np.dtype(np.int64)))

    def empty(self, shape: int | tuple[int, ...], dtype: DType) -> torch.Tensor:
        return torch.empty(shape, dtype=torch_type(dtype), device=self._place)

    def zeros(self, shape: int | tuple[int, ...], dtype: DType) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch_type(dtype), device=self._place)

    def cast(self, buffer: torch.Tensor, dtype: DType) -> torch.Tensor:
        return buffer.to(torch_type(dtype))

    def put(self, values: Buffer | float) -> torch.Tensor:
        if isinstance(values, torch.Tensor):
            return values.to(self._place)
        array = np.asarray(values)
        # Only a copy from pinned memory leaves the host free.
        pinned = torch.empty(
            array.shape,
            dtype=torch_type(array.dtype),
            device="cpu",
            pin_memory=self._place.type == "cuda",
        )
        to_numpy(pinned)[...] = array
        return pinned.to(self._place, non_blocking=True)

    def table(self, array: Array) -> torch.Tensor:
        return constant(array, self._place)

    def download(self, buffer: torch.Tensor) -> Array:
        return to_numpy(buffer)

    def concatenate(self, buffers: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat(list(buffers))

    def where(
        self, condition: torch.Tensor, yes: torch.Tensor | float, no: torch.Tensor
    ) -> torch.Tensor:
        return torch.where(condition, yes, no)

    def at_most(self, parts: Buffer, limit: float) -> Buffer:
        return parts <= limit

    def all_true(self, flags: Sequence[Flags]) -> torch.Tensor:
        return torch.cat([self.put(each).view(-1) for each in flags or [True]]).all()

    def copy_segments(
        self, source: torch.Tensor, layout: Layout, chosen: torch.Tensor, out: torch.Tensor
    ) -> None:
        tables = tables_of(layout, self._place)
        _copy_kernel(tables.block_count, source, tables.segments, tables.blocks, chosen, out)
