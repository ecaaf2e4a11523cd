"""The one kernel that reads values block by block, to blend, encode and measure them."""

import torch
import triton.language as tl
from triton.language import constexpr, tensor

from thinwire._kernels.formats import Norm, TileFormat
from thinwire._kernels.gpu import norms, tile_codes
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
    seed: tl.uint64,
    weights: tensor,
    carried: tensor,
    result: tensor,
    parts: tensor,
    CODE: constexpr,
    NORM: constexpr,
    ALIGN: constexpr,
) -> None:
    segment, number, begin, count = my_block(segments, blocks)
    x = widened(load_block(values + tl.load(segment + START) + begin, count))
    if weights is not None:
        state = tl.load(segment + STATE) + begin
        x += load_block(carried + state, count) * tl.load(weights + number).to(x.dtype)
        store_block(result + state, x, count)
    if CODE is not None:
        tile_codes.encode(x, payload, segment, begin, count, seed, CODE, ALIGN)
    if NORM is not None:
        tl.store(parts + tl.program_id(0), norms.measure(x, NORM))


def scan(
    values: torch.Tensor,
    layout: Layout,
    tiles: TileFormat | None = None,
    payload: torch.Tensor | None = None,
    seed: int = 0,
    *,
    blend: Blend | None = None,
    norm: Norm | None = None,
) -> torch.Tensor | None:
    tables, code, align = tables_of(layout, values.device), None, 1
    if tiles is not None and payload is not None:
        code = tile_codes.tile_code(tiles, layout.dtype)
        align = alignment(payload, tables.offset_bits, tiles.nbytes)
    parts = values.new_empty(tables.block_count, dtype=torch.float64) if norm else None
    arguments = (values, tables.segments, tables.blocks, payload, seed, *(blend or [None] * 3))
    _scan_kernel(tables.block_count, *arguments, parts, code, norm, align)
    return parts
