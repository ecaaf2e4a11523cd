"""Random-k's positions, and gathering the values at them."""

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from thinwire._kernels.dtypes import Array, DType
from thinwire._kernels.gpu.kernel import Kernel, triton_type
from thinwire._kernels.gpu.numbers import GOLDEN_GAMMA, load, mix64, random_counter
from thinwire._kernels.gpu.sparse_values import ENTRIES, KEPT, SHARE_COLUMNS, send, sparse_tables
from thinwire._kernels.gpu.tables import COUNT, POSITION, START, TENSOR, alignment, my_job
from thinwire._kernels.layout import Layout


@triton.jit
def drawn(segment: tensor, kept: tensor, seed: tensor, index: tensor) -> tensor:
    """What these strata draw. Two laps give ascending positions, half of them in range."""
    count = tl.load(segment + COUNT)
    counter = random_counter(seed, tl.load(segment + TENSOR), tl.load(segment + POSITION))
    rotation = tl.umulhi(mix64(counter ^ 2**64 - 1), count.to(tl.uint64)).to(tl.int64)
    stratum = tl.where(index < kept, index, index - kept)
    ratio, place = count.to(tl.float64) / kept.to(tl.float64), stratum.to(tl.float64)
    start = (place * ratio).to(tl.int64)
    width = (((place + 1) * ratio).to(tl.int64) - start).to(tl.float64)
    random = mix64(stratum.to(tl.uint64) * GOLDEN_GAMMA + counter) >> 32
    within = (random.to(tl.float64) * 2.0**-32 * width).to(tl.int64)
    return start + within + rotation - tl.where(index < kept, count, 0)


@Kernel
def _encode_kernel(
    values: tensor,
    segments: tensor,
    shares: tensor,
    jobs: tensor,
    payload: tensor,
    seed: tl.uint64,
    STORED: constexpr,
    ALIGN: constexpr,
) -> None:
    segment, number, part = my_job(segments, jobs)
    share, index = shares + number * SHARE_COLUMNS, part * ENTRIES + tl.arange(0, ENTRIES)
    position = drawn(segment, tl.load(share + KEPT), seed, index)
    position += tl.where(position < 0, tl.load(segment + COUNT), 0)
    x = load(values + tl.load(segment + START) + position, index < tl.load(share + KEPT))
    send(x, payload, segment, share, index, STORED, ALIGN)


def encode(
    values: torch.Tensor,
    layout: Layout,
    shares: Array,
    stored: DType,
    payload: torch.Tensor,
    seed: int,
) -> None:
    tables = sparse_tables(layout, shares, values.device)
    _encode_kernel(
        tables.by_entry.shape[0],
        *(values, tables.segments, tables.shares, tables.by_entry, payload, seed),
        *(triton_type(stored), alignment(payload, tables.offset_bits)),
    )
