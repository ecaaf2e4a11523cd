"""The kernel that maps ids to buckets."""

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from thinwire._kernels.dtypes import DType
from thinwire._kernels.gpu.kernel import BLOCK, Kernel, torch_type
from thinwire._kernels.gpu.numbers import GOLDEN_GAMMA, bits_of, load, mix64


@triton.jit
def _caffe2_buckets(ids: tensor, seed: tensor, modulo: tensor) -> tensor:
    """Horner's rule over the signed bytes, in the ids' own width."""
    total = (seed * 0xDEADBEEF).to(ids.dtype)
    for place in tl.static_range(ids.dtype.primitive_bitwidth // 8):
        byte = (ids >> 8 * place).to(tl.int8).to(ids.dtype)
        total = (bits_of(total) * 65537 + bits_of(byte)).to(ids.dtype)
    rest = total % modulo.to(ids.dtype)
    return tl.where(rest < 0, rest + modulo.to(ids.dtype), rest)


@Kernel
def _hash_kernel(
    ids: tensor, out: tensor, count: tl.int64, modulo: tl.uint64, seed: tl.uint64, MIXES: constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    own, seed = load(ids + index, index < count), seed.to(tl.uint64)
    if MIXES:
        state = own.to(tl.int64).to(tl.uint64) * GOLDEN_GAMMA + mix64(seed + GOLDEN_GAMMA)
        buckets = tl.umulhi(mix64(state), modulo.to(tl.uint64))
    else:
        buckets = _caffe2_buckets(own, seed, modulo)
    tl.store(out + index, buckets.to(out.dtype.element_ty), index < count)


def hash_ids(ids: torch.Tensor, dtype: DType, mixes: bool, modulo: int, seed: int) -> torch.Tensor:
    out, count = ids.new_empty(ids.shape, dtype=torch_type(dtype)), ids.numel()
    _hash_kernel(-(-count // BLOCK.value), ids.contiguous(), out, count, modulo, seed, mixes)
    return out
