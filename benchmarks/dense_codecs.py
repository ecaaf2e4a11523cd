"""Dense codecs beside NumPy and PyTorch: `python -m benchmarks.dense_codecs`."""

import ml_dtypes
import numpy as np
import torch

import thinwire as tw
from benchmarks.timing import best_times, print_table, verdict
from thinwire.arrays.interop import as_tensor

LARGE = 2**24
# Encode and decode, in copies.
TARGETS = {
    tw.Rotated(2): (2.5, 2.5),
    tw.Rotated(4): (3, 3),
    tw.OneBit(): (0.8, 0.8),
    tw.Dither(7): (2, 1.2),
}
CODECS = [tw.Rotated(4), tw.OneBit(), tw.Dither(7), tw.Cast("bfloat16")]

rng = np.random.default_rng(0)


def normal(shape=LARGE, dtype=np.float32):
    return rng.standard_normal(shape, np.float32).astype(dtype, copy=False)


def onebit_peers(x, tensor, out, target):
    bits, scale = np.packbits(x < 0), np.abs(x).mean()
    # Looking up eight values per byte is much faster than unpacking.
    signs = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
    table, rows = np.where(signs, -scale, scale), out.reshape(-1, 8)
    torch_table, index = as_tensor(table), torch.from_numpy(bits).int()
    encoders = [
        lambda: (np.packbits(x < 0), np.abs(x).mean()),
        lambda: (np.packbits(np.signbit(x)), torch.linalg.vector_norm(tensor, 1)),
    ]
    decoders = [
        lambda: table.take(bits, axis=0, out=rows, mode="clip"),
        lambda: torch.index_select(torch_table, 0, index, out=target.view(-1, 8)),
    ]
    return encoders, decoders


def dither_peers(x, tensor, out, target):
    """A byte per value, unpacked."""

    def with_numpy():
        noisy = rng.random(x.shape, np.float32)
        noisy += np.multiply(x, 7 / max(x.max(), -x.min()), out=out)
        return np.floor(noisy, out=noisy).astype(np.int8)

    def with_torch():
        low, high = tensor.aminmax()
        return target.uniform_().add_(tensor, alpha=7 / max(high, -low).item()).floor_().char()

    steps, step = with_numpy(), x.dtype.type(0.5)
    decoders = [
        lambda: np.multiply(steps, step, out=out),
        lambda: target.copy_(torch.from_numpy(steps)).mul_(0.5),
    ]
    return [with_numpy, with_torch], decoders


def cast_peers(x, tensor, out, target):
    narrow = tensor.bfloat16()
    return [lambda: tensor.to(torch.bfloat16, copy=True)], [lambda: target.copy_(narrow)]


def rotated_peers(x, tensor, out, target):
    """Two rounds as products with 16 x 16 matrices, and uniform levels left unpacked."""
    matrix = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(16)] for i in range(16)])
    signs = torch.randn(2, 16, 16).sign()

    def rotate(tiles):
        for round_signs in signs:
            tiles = matrix @ (tiles * round_signs) @ matrix
        return tiles

    def encode():
        tiles = rotate(tensor.float().view(-1, 16, 16))
        norms = torch.linalg.vector_norm(tiles, dim=(1, 2), keepdim=True)
        levels = (tiles * (48 / norms)).floor_().clamp_(-8, 7)
        return levels.char(), norms.square() / (tiles * levels).sum((1, 2), keepdim=True)

    codes, scales = encode()
    return [encode], [lambda: torch.mul(rotate(codes.float()), scales, out=target.view(-1, 16, 16))]


def float8_peers(x, tensor, out, target):
    """With a scale for each tile."""

    def encode():
        tiles = tensor.view(-1, 256)
        scales = tiles.abs().amax(1, keepdim=True)
        return (tiles / scales).to(torch.float8_e5m2), scales

    codes, scales = encode()
    return [encode], [lambda: target.view(-1, 256).copy_(codes).mul_(scales)]


PEERS = {
    "onebit": onebit_peers,
    "dither": dither_peers,
    "cast": cast_peers,
    "rotated": rotated_peers,
    "masked": rotated_peers,
    "minifloat": float8_peers,
}


def measure(codec, x, threads=1, peers=True):
    """Seconds for a one-thread copy, encoding and decoding, and the best peer's each way."""
    out, packet = np.empty(x.shape, x.dtype), tw.encode(x, codec, key="x")
    tensor, target = as_tensor(np.ascontiguousarray(x)), as_tensor(out)
    tw.set_threads(threads)
    torch.set_num_threads(1)
    calls = {
        "copy": lambda: target.copy_(tensor),
        "encode": lambda: tw.encode(x, codec, key="x"),
        "decode": lambda: tw.decode(packet, out=out),
    }
    times = list(best_times(calls, 0.1, rounds=10).values())
    if not peers:
        return times
    torch.set_num_threads(threads)
    for candidates in PEERS[codec.name](x, tensor, out, target):
        times.append(min(best_times(dict(enumerate(candidates)), 0.02, rounds=2).values()))
    return times


def row(label, codec, x, **options):
    copy, encode, decode, *peers = measure(codec, x, **options)
    gains = [f"{peer / ours:.1f}x" for peer, ours in zip(peers, (encode, decode), strict=False)]
    return label, str(codec).split(",")[0], encode / copy, decode / copy, *(gains or ("", ""))


def target_rows(x):
    for codec, limits in TARGETS.items():
        result = row("float32", codec, x)
        yield *result, *(verdict(t, at_most=n) for t, n in zip(result[2:4], limits, strict=True))


def other_rows(x):
    yield from (row("float32", codec, x) for codec in (tw.Rotated(3), CODECS[-1]))
    yield from (row("two threads", codec, x, threads=2) for codec in CODECS)
    heavy = rng.standard_cauchy(LARGE).astype(np.float32)
    yield from (row("heavy-tailed", codec, heavy, peers=False) for codec in CODECS[:3])
    for dtype in np.float16, ml_dtypes.bfloat16, np.float64:
        values = x.astype(dtype)
        yield from (row(values.dtype, codec, values, peers=False) for codec in CODECS[:3])
    column, table = (x.reshape(-1, n) * (rng.random((LARGE // n, 1)) < 0.3) for n in (1, 16))
    for label, values in (
        ("odd length", x[:-1001]),
        ("rows of 1, 70% zero", column),
        ("rows of 16, 70% zero", table),
        ("transposed", x.reshape(4096, -1).T),
    ):
        yield row(label, CODECS[0], values, peers=False)
    yield from (row("feedback", tw.ErrorFeedback(codec), x, peers=False) for codec in CODECS[:3])


def small_rows():
    for codec in CODECS:
        for size in 2**8, 2**12, 2**16:
            _, *times = measure(codec, normal(size))
            yield size, str(codec).split(",")[0], *(seconds * 1e6 for seconds in times)


def main():
    x = normal()
    header = ("Input", "Codec", "Encode", "Decode", "Encode against peer", "Decode against peer")
    targets = ("Encode target", "Decode target")
    print_table("2^24 values, in copies", (*header, *targets), target_rows(x))
    print_table("Other inputs of that size, in copies", header, other_rows(x))
    header = ("Values", "Codec", "Encode", "Decode", "Peer's encode", "Peer's decode")
    print_table("Small arrays, in microseconds", header, small_rows())


if __name__ == "__main__":
    main()
