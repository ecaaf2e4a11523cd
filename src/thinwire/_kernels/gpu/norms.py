"""A segment's norm: measured per block inside the encoding kernel, and finished here.

Sums are in float64 as on the CPU, but as trees, since a running total would leave a GPU idle.
"""

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from thinwire._kernels.dtypes import DType
from thinwire._kernels.formats import Norm
from thinwire._kernels.gpu import numbers, row_masks
from thinwire._kernels.gpu.kernel import BLOCK, Kernel, triton_type
from thinwire._kernels.gpu.numbers import INFINITY, bits_of, is_finite, largest, load, nan, working
from thinwire._kernels.gpu.tables import COLUMNS, COUNT, FIRST_BLOCK, OFFSET, START, tables_of
from thinwire._kernels.layout import Layout

# One program finishes a segment, however long, so it is a large one.
_THREADS, _STEP = 512, tl.constexpr(8192)


@triton.jit
def measure(x: tensor, NORM: constexpr) -> tensor:
    """A block's part of the norm."""
    if NORM == "max" or NORM == "unit":
        return tl.max(bits_of(x) << 1 >> 1).to(x.dtype, bitcast=True).to(tl.float64)
    else:
        wide = tl.abs(x).to(tl.float64)
        return tl.sum(wide if NORM == "mean" else wide * wide)


@triton.jit
def _combined(values: tensor, count: tensor, unit: tensor, NORM: constexpr) -> tensor:
    """`measure`, over any number of float64 values, each divided by `unit` if that is given."""
    STEP: constexpr = _STEP if unit is None else _STEP // 4  # dividing takes many registers
    so_far, index = tl.zeros([STEP], tl.float64), tl.arange(0, STEP)
    for first in range(0, count, STEP):
        left = tl.minimum(count - first, STEP).to(tl.int32)
        x = tl.abs(load(values + first + index, index < left))
        if unit is not None:
            x /= unit
        if NORM == "max":
            so_far = tl.maximum(bits_of(so_far), bits_of(x)).to(tl.float64, bitcast=True)
        else:
            so_far += x if NORM == "mean" else x * x
    return measure(so_far, "max" if NORM == "max" else "mean")


@triton.jit
def _from_parts(segment: tensor, parts: tensor, HOW: constexpr) -> tensor:
    count = tl.cdiv(tl.load(segment + COUNT), BLOCK)
    return _combined(parts + tl.load(segment + FIRST_BLOCK), count, None, HOW)


@Kernel
def _finish_kernel(
    values: tensor, segments: tensor, parts: tensor, payload: tensor, NORM: constexpr
) -> None:
    WORK: constexpr = working(values.dtype.element_ty)
    SUMS: constexpr = NORM == "mean" or NORM == "l2"
    segment, limit = segments + tl.program_id(0) * COLUMNS, tl.full([], largest(WORK), tl.float64)
    measured = _from_parts(segment, parts, "mean" if SUMS else "max")
    shown = tl.maximum(row_masks.count_shown(payload, segment), 1) if NORM == "mean" else 1
    norm = tl.sqrt(measured) if NORM == "l2" else measured / shown
    if SUMS and values.dtype.element_ty == tl.float64:  # noqa: SIM102 - settled while compiling
        # The slow way, where the sum overflows or the squares vanish.
        if (measured == INFINITY) | ((measured < 1e-280) & (NORM == "l2")):
            own, count = values + tl.load(segment + START), tl.load(segment + COUNT)
            top = _combined(own, count, None, "max")
            rescaled = _combined(own, count, tl.where(top == 0, 1, top), NORM)
            norm = top * (tl.sqrt(rescaled) if NORM == "l2" else rescaled / shown)
            norm = tl.where(norm > limit, limit, norm)
    stored = tl.full([], 1, WORK) if NORM == "unit" else tl.minimum(norm, limit).to(WORK)
    at = payload + tl.load(segment + OFFSET)
    numbers.write(at, tl.where(is_finite(norm), stored, nan(WORK)), True, 1)


def write(
    values: torch.Tensor, layout: Layout, norm: Norm, parts: torch.Tensor, payload: torch.Tensor
) -> None:
    segments = tables_of(layout, values.device).segments
    _finish_kernel(segments.shape[0], values, segments, parts, payload, norm, threads=_THREADS)


@Kernel
def _mark_kernel(segments: tensor, parts: tensor, payload: tensor, STORED: constexpr) -> None:
    segment = segments + tl.program_id(0) * COLUMNS
    spoilt = ~is_finite(_from_parts(segment, parts, "max"))
    numbers.write(payload + tl.load(segment + OFFSET), nan(STORED), spoilt, 1)


def mark_not_finite(
    layout: Layout, parts: torch.Tensor, stored: DType, payload: torch.Tensor
) -> None:
    segments = tables_of(layout, payload.device).segments
    _mark_kernel(segments.shape[0], segments, parts, payload, triton_type(stored), threads=_THREADS)
