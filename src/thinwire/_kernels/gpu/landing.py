"""Trickle's one pass over the weights; see `Device.land`."""

import torch
import triton.language as tl
from triton.language import constexpr, tensor

from thinwire._kernels.gpu.kernel import Kernel
from thinwire._kernels.gpu.numbers import any_true, is_finite, load, rounded, widened

_BLOCK = tl.constexpr(1024)  # more float64 values would not fit the registers


@Kernel
def _land_kernel(
    weights: tensor,
    shared: tensor,
    mean: tensor,
    own: tensor,
    rules: tensor,
    finite: tensor,
    row: tl.int32,
    count: tl.int64,
) -> None:
    DTYPE: constexpr = weights.dtype.element_ty
    at = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    exists, rule = at < count, rules + 4 * row
    before = load(shared + at, exists)
    lead = widened(load(weights + at, exists)) - widened(rounded(before, DTYPE))
    if mean is not None:
        lead -= load(own + at, exists).to(before.dtype)
        step = (load(mean + at, exists) * tl.load(rule)).to(before.dtype)
        limit = tl.load(rule + 3).to(before.dtype)
        step = tl.maximum(tl.minimum(tl.where(is_finite(step), step, 0), limit), limit * -1.0)
        after = tl.where(is_finite(before + step), before + step, before)
        taken = step * tl.load(rule + 1).to(before.dtype)
        ahead = tl.minimum(tl.maximum(taken, 0), tl.maximum(lead, 0))
        lead -= ahead + tl.maximum(tl.minimum(taken, 0), tl.minimum(lead, 0))
    fits = is_finite(lead.to(tl.float32))
    lead = tl.where(fits, lead, 0)
    if mean is not None:
        lead *= tl.load(rule + 2).to(before.dtype)
        tl.store(shared + at, after, exists)
        tl.store(weights + at, rounded(widened(rounded(after, DTYPE)) + lead, DTYPE), exists)
    tl.store(own + at, lead.to(tl.float32), exists)
    tl.store(finite + tl.program_id(0), ~any_true(~fits & is_finite(before)))


def land(
    weights: torch.Tensor,
    shared: torch.Tensor,
    mean: torch.Tensor | None,
    own: torch.Tensor,
    rules: torch.Tensor,
    row: int,
) -> torch.Tensor:
    blocks = -(-(count := weights.shape[0]) // _BLOCK.value)
    finite = weights.new_empty(blocks, dtype=torch.bool)
    _land_kernel(blocks, weights, shared, mean, own, rules, finite, row, count)
    return finite
