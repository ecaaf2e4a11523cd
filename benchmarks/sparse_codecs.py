"""Top-k and random-k beside NumPy and PyTorch: `python -m benchmarks.sparse_codecs`."""

import itertools
import tracemalloc
from functools import partial

import numpy as np
import torch

import thinwire as tw
from benchmarks.timing import best_times, print_table, verdict
from thinwire.arrays.interop import as_tensor

LARGE = 2**24
TARGETS = {tw.TopK: (2.0, 0.6), tw.RandomK: (0.2, 0.6)}  # encode and decode, in copies

rng = np.random.default_rng(0)


def normal(size=LARGE, dtype=np.float32):
    return rng.standard_normal(size, np.float32).astype(dtype, copy=False)


def encoding_peers(codec, x, kept):
    """Each returns positions and values, unsorted and unpacked."""
    tensor = as_tensor(x)

    def with_numpy():
        if isinstance(codec, tw.TopK):
            positions = np.argpartition(np.abs(x), -kept)[-kept:]
        else:
            positions = rng.integers(x.size, size=kept)  # with repeats: much the fastest
        return positions, x.take(positions)

    def with_numpy_threshold():
        magnitudes = np.abs(x)
        positions = np.flatnonzero(magnitudes >= np.partition(magnitudes, -kept)[-kept])
        return positions, x.take(positions)

    def with_torch():
        if isinstance(codec, tw.TopK):
            positions = tensor.abs().topk(kept, sorted=False).indices
        else:
            positions = torch.randint(x.size, (kept,))
        return positions, tensor.index_select(0, positions)

    by_numpy = [with_numpy, with_numpy_threshold] if isinstance(codec, tw.TopK) else [with_numpy]
    return by_numpy, [with_torch]


def decoding_peers(x, positions, out):
    """Given ascending positions, which is their best case."""
    values = x[positions]
    out_tensor, index, source = map(as_tensor, (out, positions, values))

    def with_numpy():
        out.fill(0)
        out[positions] = values

    return [with_numpy], [lambda: out_tensor.zero_().scatter_(0, index, source)]


def measure(codec, x, threads=1):
    """Seconds for a one-thread copy, and for ours, NumPy's and PyTorch's best, each way."""
    out, packet = np.empty_like(x), tw.encode(x, codec, key="x")
    kept = int(codec.k * x.size)
    positions = np.sort(rng.choice(x.size, kept, replace=False))
    source, target = torch.from_numpy(x), torch.from_numpy(out)
    tw.set_threads(threads)
    torch.set_num_threads(1)
    ours = {
        "copy": lambda: target.copy_(source),
        "encode": lambda: tw.encode(x, codec, key="x"),
        "decode": lambda: tw.decode(packet, out=out),
    }
    times = best_times(ours, 0.2, rounds=15)
    torch.set_num_threads(threads)
    peers = [*encoding_peers(codec, x, kept), *decoding_peers(x, positions, out)]
    best = [min(best_times(dict(enumerate(calls)), 0.03, 2).values()) for calls in peers]
    return times["copy"], (times["encode"], *best[:2]), (times["decode"], *best[2:])


def in_copies(label, codec, x, threads=1):
    copy, encode, decode = measure(codec, x, threads)
    return (label, str(codec), copy * 1e3, *(seconds / copy for seconds in (*encode, *decode)))


def target_rows(x):
    for cls, (encode_limit, decode_limit) in TARGETS.items():
        row = in_copies("normal", cls(0.01), x)
        yield *row, verdict(row[3], at_most=encode_limit), verdict(row[6], at_most=decode_limit)


def other_rows(x):
    top, random = tw.TopK(0.01), tw.RandomK(0.01)
    yield in_copies("heavy-tailed", top, rng.standard_cauchy(LARGE).astype(np.float32))
    yield in_copies("sorted", top, np.sort(x))
    yield in_copies("99.5% zeros", top, x * (rng.random(LARGE, np.float32) < 0.005))
    for dtype in (np.float16, np.float64, np.int8):
        converted = (x * 20).astype(dtype)
        yield from (in_copies(converted.dtype, codec, converted) for codec in (top, random))
    for k in (0.001, 0.1, 0.5):
        yield from (in_copies("normal", cls(k), x) for cls in TARGETS)
    yield from (in_copies("two threads", codec, x, threads=2) for codec in (top, random))


def small_rows():
    for cls in TARGETS:
        for size in (2**8, 2**12, 2**16, 2**20):
            _, encode, decode = measure(cls(0.01), normal(size))
            yield size, str(cls(0.01)), *(f"{t * 1e6:.1f}" for t in (*encode, *decode))


def limit_rows():
    """At sizes that nothing was tuned to. Each call is timed alone, as idle threads spin."""
    for size, threads in itertools.product((3_018_496, 11_000_003, 25_000_000), (1, 2)):
        tw.set_threads(threads)
        torch.set_num_threads(threads)
        x, out, codec = normal(size), np.zeros(size, np.float32), tw.RandomK(0.01)
        calls = [partial(tw.decode, tw.encode(x, each), out) for each in (tw.TopK(0.01), codec)]
        calls += [partial(tw.encode, x, codec), partial(as_tensor(out).copy_, as_tensor(x))]
        calls += [as_tensor(out).zero_, partial(out.view(np.uint8).fill, 0)]
        times = [[best_times({0: call}, 0.1)[0] for call in calls] for _ in range(3)]
        top, random, encode, copy, *clearing = map(min, zip(*times, strict=True))
        yield f"{size:,}", threads, top / min(clearing), random / min(clearing), encode / copy


def overhead_rows(x):
    out = np.empty_like(x)
    source, target = torch.from_numpy(x), torch.from_numpy(out)
    tw.set_threads(1)
    torch.set_num_threads(1)
    for cls in TARGETS:
        codec, feedback = cls(0.01), tw.ErrorFeedback(cls(0.01))
        calls = {
            "copy": lambda: target.copy_(source),
            "add": lambda: np.add(x, out, out=out),
            "plain": lambda codec=codec: tw.encode(x, codec, key="x"),
            "feedback": lambda feedback=feedback: tw.encode(x, feedback, key="x"),
        }
        copy, *others = best_times(calls, rounds=9).values()
        tracemalloc.start()
        packet = tw.encode(x, codec, key="x")
        peak = tracemalloc.get_traced_memory()[1] / x.nbytes
        tracemalloc.stop()
        bits = 8 * packet.nbytes / (x.size // 100)
        yield str(codec), *(t / copy for t in others), bits, peak, verdict(peak, at_most=0.5)


def main():
    x = normal()
    timed = ("Encode", "NumPy", "PyTorch", "Decode", "NumPy", "PyTorch")
    header = ("Data", "Codec", "Copy, ms", *timed)
    targets = ("Encode target", "Decode target")
    print_table("2^24 float32 values, in copies", (*header, *targets), target_rows(x))
    print_table("Other inputs of 2^24 values, in copies", header, other_rows(x))
    print_table("Small arrays, in microseconds", ("Values", "Codec", *timed), small_rows())
    header = "Values", "Threads", "Decoding top-k", "Decoding random-k", "Encoding random-k"
    print_table("Other sizes: in clearings of the output, and in copies", header, limit_rows())
    header = ("Codec", "One addition", "Encode", "With feedback", "Bits per kept value")
    print_table(
        "Feedback in copies, size and memory",
        (*header, "Peak allocation / input", "Target"),
        overhead_rows(x),
    )


if __name__ == "__main__":
    main()
