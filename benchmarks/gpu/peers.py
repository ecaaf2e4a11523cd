"""The codecs' arithmetic in plain PyTorch, for torch.compile, on whole tiles of values.

These do a little less than the codecs: no guards for extreme values, no row masks, cheaper random
bits, and sparse positions left as they are.
"""

import torch

from thinwire._kernels.rotation import SKEWS, quantiser

_PER_NORM, *_LINES = quantiser(3)
_TO_CODE, _TO_LEVEL = (tuple(map(tuple, lines)) for lines in _LINES)
_SIGN = 4  # in a code of three bits, which is stored in four
RANK = 4
_LEVELS = 7


def _random_bits(count, device):
    """Inductor would fold a product with the plain range into its indices, and overflow."""
    bits = (torch.arange(count, dtype=torch.int32, device=device) ^ 0x2545F491) * 0x4F6CDD1D
    return (bits ^ (bits >> 15)) * 0x4C957F2D


def _pack(codes, bits):
    shifts = torch.arange(0, 8, bits, dtype=torch.int32, device=codes.device)
    return (codes.reshape(-1, 8 // bits).int() << shifts).sum(1, dtype=torch.int32).to(torch.uint8)


def _unpack(packed, bits):
    shifts = torch.arange(0, 8, bits, dtype=torch.int32, device=packed.device)
    return (packed[:, None].int() >> shifts & 2**bits - 1).flatten()


def _hadamard(x, skews=()):
    for skew in (*skews, 1, 1, 1, 1)[:4]:
        a, b = x[:, 0::2], x[:, 1::2]
        x = torch.cat([a + b * skew, a * skew - b], 1)
    return x


def _flip(x, first_bit):
    lanes = _random_bits(16 * len(x), x.device).view(-1, 1, 16)
    rows = torch.arange(first_bit, first_bit + 16, dtype=torch.int32, device=x.device)[:, None]
    return torch.where(lanes >> rows & 1 == 1, -x, x)


def _level(codes):
    return torch.stack([codes * slope + offset for slope, offset in _TO_LEVEL]).amax(0)


def encode_rotated(x):
    x = x.float().reshape(-1, 16, 16)
    energy = x.square().sum((1, 2), keepdim=True)
    for first_bit, skews in (0, SKEWS), (16, ()):
        x = _hadamard(_hadamard(_flip(x, first_bit), skews).mT)
    size = x.abs() * (_PER_NORM / energy.sqrt())
    codes = torch.stack([size * slope + offset for slope, offset in _TO_CODE]).amin(0)
    codes = codes.clamp(max=_SIGN - 1).int()
    overlap = (x.abs() * _level(codes)).sum((1, 2), keepdim=True)
    return _pack(codes + _SIGN * (x < 0), 4), (energy / overlap).bfloat16()


def decode_rotated(out, packed, scales):
    codes = _unpack(packed, 4).view(-1, 16, 16)
    x = torch.where(codes >= _SIGN, -1, 1) * _level(codes & _SIGN - 1)
    for first_bit, skews in (16, ()), (0, SKEWS):
        x = _flip(_hadamard(_hadamard(x).mT, skews), first_bit)
    out.copy_((x * scales).flatten())


def encode_lowrank(x, residual):
    """Two power iterations on a square matrix, with error feedback."""
    matrix, right = x + residual, torch.randn(RANK, len(x), device=x.device)
    for _ in range(2):
        left = torch.linalg.qr(matrix @ torch.linalg.qr(right.T).Q).Q
        right = left.T @ matrix
    residual.copy_(matrix - _outer_sum(left.T, right))
    return encode_rotated(torch.cat([left.T, right]))


def _outer_sum(left, right):
    """`left.T @ right`, in a form that the compiler fuses with what follows."""
    return (left[:, :, None] * right[:, None, :]).sum(0)


def decode_lowrank(out, packed, scales):
    factors = torch.empty(2 * RANK * len(out), device=out.device)
    decode_rotated(factors, packed, scales)
    left, right = factors.view(2, RANK, -1)
    out.copy_(_outer_sum(left, right))


def encode_onebit(x):
    return _pack(x < 0, 1), x.float().abs().mean()


def decode_onebit(out, packed, scale):
    out.copy_(torch.where(_unpack(packed, 1) == 1, -scale, scale))


def encode_dither(x):
    norm = x.abs().max().float()
    noise = _random_bits(len(x), x.device) * 2.0**-32 + 0.5
    steps = (x.float().abs() / norm * _LEVELS + noise).int()
    return _pack(_LEVELS + torch.where(x < 0, -1, 1) * steps.clamp(max=_LEVELS), 4), norm


def decode_dither(out, packed, norm):
    out.copy_((_unpack(packed, 4) - _LEVELS) / _LEVELS * norm)


def largest(x):
    return torch.topk(x.abs(), len(x) // 100, sorted=False).indices


def encode_topk(x):
    positions = largest(x)
    return positions, x[positions]


def decode_topk(out, positions, values):
    out.zero_()[positions] = values


def _drawn(x):
    kept = len(x) // 100
    return torch.arange(kept, device=x.device) * 100 + _random_bits(kept, x.device) % 100


def encode_randomk(x):
    return (x[_drawn(x)],)


def decode_randomk(out, values):
    out.zero_()[_drawn(out)] = values * 100
