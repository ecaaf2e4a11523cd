"""The one kernel that reads values block by block, to blend, encode and measure them."""

import torch
import triton.language as tl
from triton.language import constexpr, tensor

from thinwire._kernels.formats import Norm, TileFormat
from thinwire._kernels.gpu import norms, row_masks, tile_codes
from thinwire._kernels.gpu.kernel import Kernel
from thinwire._kernels.gpu.numbers import widened
from thinwire._kernels.gpu.tables import START, STATE, alignment, my_block, tables_of
from thinwire._kernels.gpu.tiles import load_block, store_block
from thinwire._kernels.layout import Blend, Layout


@Kernel
def _scan_kernel(
    values: tensor,
    segments: tensor,
    blocks: tensor,
    payload: tensor,
    weights: tensor,
    carried: tensor,
    result: tensor,
    parts: tensor,
    mask_jobs: tensor,
    marking: tl.int32,
    seed: tl.uint64,
    CODE: constexpr,
    NORM: constexpr,
    ALIGN: constexpr,
) -> None:
    """The first `marking` programs write row masks, in the shadow of those that follow."""
    if mask_jobs is not None:  # noqa: SIM102 - settled while compiling
        if tl.program_id(0) < marking:
            row_masks.mark(values, segments, mask_jobs, payload)
            return
    segment, number, begin, count = my_block(segments, blocks - 2 * marking)
    x = widened(load_block(values + tl.load(segment + START) + begin, count))
    if weights is not None:
        state = tl.load(segment + STATE) + begin
        x += load_block(carried + state, count) * tl.load(weights + number).to(x.dtype)
        store_block(result + state, x, count)
    if CODE is not None:
        tile_codes.encode(x, payload, segment, begin, count, seed, CODE, ALIGN)
    if NORM is not None:
        tl.store(parts + tl.program_id(0) - marking, norms.measure(x, NORM))


def scan(
    values: torch.Tensor,
    layout: Layout,
    tiles: TileFormat | None = None,
    payload: torch.Tensor | None = None,
    seed: int = 0,
    *,
    blend: Blend | None = None,
    norm: Norm | None = None,
    masks: bool = False,
) -> torch.Tensor | None:
    tables, code, align = tables_of(layout, values.device), None, 1
    if tiles is not None and payload is not None:
        code = tile_codes.tile_code(tiles, layout.dtype)
        align = alignment(payload, tables.offset_bits, tiles.nbytes)
    parts = values.new_empty(tables.block_count, dtype=torch.float64) if norm else None
    mask_jobs = row_masks.mask_jobs(tables) if masks else None
    marking = 0 if mask_jobs is None else mask_jobs.shape[0]
    _scan_kernel(
        marking + tables.block_count,
        *(values, tables.segments, tables.blocks, payload, *(blend or (None, None, None)), parts),
        *(mask_jobs, marking, seed, code, norm, align),
    )
    return parts
