"""`tw.reduce` beside the fastest way that NumPy or PyTorch has of getting the same result.

`python -m benchmarks.reductions [PATTERN]` runs the cases whose names match a regular expression.
"""

import functools
import math
import os
import re
import statistics
import sys
import time
import tracemalloc
from typing import NamedTuple

THREADS = 2
os.environ["OPENBLAS_NUM_THREADS"] = str(THREADS)  # read when NumPy is imported

import ml_dtypes  # noqa: E402, F401  (lets NumPy know the name "bfloat16")
import numpy as np  # noqa: E402
import torch  # noqa: E402

import thinwire as tw  # noqa: E402
from benchmarks.timing import best_times, print_table, verdict  # noqa: E402
from thinwire._kernels.cpu.crew import STACK_SCRATCH  # noqa: E402
from thinwire.arrays.interop import as_tensor  # noqa: E402

SIZES = {"256 KiB": 1 << 18, "4 MiB": 1 << 22, "64 MiB": 1 << 26}
AT_THE_LIMIT = 1.5  # a peer within this factor of just moving the bytes

# A shape, in which -1 takes up the size; the axes to reduce; and the view that is reduced.
LAYOUTS = {
    "flat": ((-1,), None, None),
    "wide rows": ((-1, 1024), 1, None),
    "wide columns": ((-1, 1024), 0, None),
    "(N,32) rows": ((-1, 32), 1, None),
    "(N,32) columns": ((-1, 32), 0, None),
    "(N,10) rows": ((-1, 10), 1, None),
    "(N,2) rows": ((-1, 2), 1, None),
    "(N,3) rows": ((-1, 3), 1, None),
    "(N,3) columns": ((-1, 3), 0, None),
    "(3,N) rows": ((3, -1), 1, None),
    "(3,N) columns": ((3, -1), 0, None),
    "transposed": ((-1, 500), 1, np.transpose),
    "every other": ((-1,), None, lambda x: x[::2]),
    "reversed": ((-1, 500), 0, np.flip),
    "sliced": ((-1, 500), None, lambda x: x[:, 50:450]),
    "NCHW per channel": ((-1, 32, 14, 14), (0, 2, 3), None),
    "middle axis": ((-1, 50, 20), 1, None),
    "2x2 pooling": ((-1, 2, 56, 2), (1, 3), None),
}
FEW_LAYOUTS = ("flat", "wide columns", "(N,3) rows")
CASES = [
    *(("sum", "float32", layout) for layout in LAYOUTS),
    *(
        ("amax" if i % 2 else "max", "float32", layout)
        for i, layout in enumerate(LAYOUTS)
        if i % 3 != 1
    ),
    *(
        (op, dtype, layout)
        for op, dtype in [
            ("asum", "float32"),
            ("prod", "float32"),
            ("sum", "float64"),
            ("amin", "float64"),
            ("sum", "bfloat16"),
            ("amax", "float16"),
            ("sum", "int64"),
            ("sum", "int32"),
            ("min", "int16"),
            ("max", "uint8"),
        ]
        for layout in FEW_LAYOUTS
    ),
]


class Measurement(NamedTuple):
    case: str
    size: str
    ours: float
    peer: str
    theirs: float
    limit: float
    read_rate: float

    @property
    def speedup(self):
        return self.theirs / self.ours

    @property
    def peer_at_limit(self):
        return self.theirs <= AT_THE_LIMIT * self.limit


@functools.lru_cache(maxsize=2)
def values(dtype, near_one):
    """Enough for the largest size. Factors stay near 1, as subnormal products would be slow."""
    sample = np.random.default_rng(0).normal(size=1 << 16)
    sample = 1 + sample * 1e-6 if near_one else sample * 4
    sample = (abs(sample) if dtype.startswith("u") else sample).astype(dtype)
    return np.tile(sample, max(SIZES.values()) // sample.nbytes)


def array_for(op, dtype, layout, nbytes):
    shape, axis, view = LAYOUTS[layout]
    flat = values(dtype, op == "prod")
    row = -math.prod(shape)
    x = flat[: nbytes // flat.itemsize // row * row].reshape(shape)
    return (view(x) if view else x), axis


def formulations(x, op, axis):
    """Every sensible way to ask NumPy or PyTorch for this result, by name."""
    axes = tuple(range(x.ndim)) if axis is None else tuple(np.atleast_1d(axis).tolist())
    base = op.removeprefix("a")
    ufunc = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}[base]
    terms = (lambda a: a) if op == base else abs
    calls = {}
    if x.dtype.itemsize > 2 or x.dtype.kind in "iu":  # NumPy has no fast loops for 16-bit floats
        calls["NumPy"] = lambda: ufunc.reduce(terms(x), axes, x.dtype)
        if op == "amax":
            calls["NumPy max, min"] = lambda: np.maximum(x.max(axes), -x.min(axes))
        if op == "sum":
            kept = [i for i in range(x.ndim) if i not in axes]
            calls["NumPy einsum"] = lambda: np.einsum(x, list(range(x.ndim)), kept)
        if axis in (0, 1) and x.shape[axis] <= 3:
            slices = np.moveaxis(x, axis, 0)
            calls["NumPy slices"] = lambda: functools.reduce(ufunc, terms(slices))
    if min(x.strides) < 0:
        return calls
    t = as_tensor(x)
    calls["PyTorch"] = {
        "sum": lambda: terms(t).sum(axes, dtype=t.dtype),
        "prod": lambda: t.prod(*axes),
        "max": lambda: terms(t).amax(axes),
        "min": lambda: terms(t).amin(axes),
    }[base]
    if op != base:
        order = {"sum": 1, "max": math.inf, "min": -math.inf}[base]
        calls["PyTorch norm"] = lambda: torch.linalg.vector_norm(t, order, axes)
    if op == "amax":
        calls["PyTorch max, min"] = lambda: torch.maximum(t.amax(axes), -t.amin(axes))
    if axis in (0, 1) and x.shape[axis] <= 3:
        pair = {"sum": torch.add, "prod": torch.mul, "max": torch.maximum, "min": torch.minimum}
        calls["PyTorch slices"] = lambda: functools.reduce(pair[base], terms(t).unbind(axis))
    if op == "sum" and axis in (0, 1) and x.ndim == 2 and x.dtype in (np.float32, np.float64):
        ones = torch.ones(x.shape[axis], dtype=t.dtype)
        calls["PyTorch BLAS"] = lambda: torch.mv(t if axis else t.T, ones)
    return calls


def quiet_times(calls, seconds=0.03):
    """PyTorch's threads spin for a while after a call, and would take a core from the next."""
    time.sleep(0.02)
    return best_times(calls, seconds, rounds=4)


def seconds_per_byte(nbytes):
    """The best that either library does just now when it only reads, or only writes, this much."""
    x = values("float32", False)[: nbytes // 4]
    ours = quiet_times({"read": lambda: tw.reduce(x.view(np.int32), "max")})
    theirs = quiet_times({"read": as_tensor(x).sum, "write": torch.empty(len(x)).zero_})
    return min(ours["read"], theirs["read"]) / nbytes, theirs["write"] / nbytes


def measure(op, dtype, layout):
    """One measurement per size. A formulation that is far behind sits out the larger sizes."""
    behind = set()
    for size, nbytes in SIZES.items():
        read, write = seconds_per_byte(nbytes)
        x, axis = array_for(op, dtype, layout, nbytes)
        call = functools.partial(tw.reduce, x, op, axis)
        ours = quiet_times({"ours": call})["ours"]
        peers = {name: f for name, f in formulations(x, op, axis).items() if name not in behind}
        times = quiet_times(peers)
        peer = min(times, key=times.get)
        behind |= {name for name in times if times[name] > 2 * THREADS * times[peer]}
        # Skipping elements saves nothing while their cache lines are still read.
        touched = x.size * max(x.itemsize, min(map(abs, x.strides)))
        limit = touched * read + call().nbytes * write
        yield Measurement(f"{op} {dtype} {layout}", size, ours, peer, times[peer], limit, 1 / read)


def grid(pattern):
    results = []

    def rows():
        for case in CASES:
            if re.search(pattern, " ".join(case)):
                results.extend(sizes := list(measure(*case)))
                cells = (
                    f"{m.speedup:.2f}x{'*' * m.peer_at_limit} ({m.ours * 1e6:.0f} µs)"
                    for m in sizes
                )
                yield (" ".join(case), *cells, sizes[-1].peer)

    title = "Speed-up over the fastest peer, and thinwire's time (* peer at the memory limit)"
    print_table(title, ("case", *SIZES, "fastest peer at the largest size"), rows())
    return results


def summary(results):
    for size in (*SIZES, "all"):
        chosen = [m for m in results if size in (m.size, "all")]
        mean = statistics.geometric_mean(m.speedup for m in chosen)
        free = [m.speedup for m in chosen if not m.peer_at_limit]
        least, least_free = min(m.speedup for m in chosen), min(free, default=math.inf)
        slower = sum(m.speedup < 1 for m in chosen)
        yield (
            size,
            f"{statistics.median(m.read_rate for m in chosen) / 1e9:.0f} GB/s",
            f"{mean:.2f} ({verdict(mean, at_least=3)})",
            f"{statistics.geometric_mean(m.theirs / m.limit for m in chosen):.2f}",
            f"{sum(s >= 2 for s in free)} of {len(free)}; least {least_free:.2f}"
            f" ({verdict(least_free, at_least=2)})",
            f"{slower} of {len(chosen)}; least {least:.2f} ({verdict(least, at_least=1)})",
        )


def tiny():
    for shape, axis in [((100,), None), ((10, 10), 0), ((10_000,), None), ((100, 100), 1)]:
        for op, dtype in [("sum", "float32"), ("max", "float64"), ("sum", "int64")]:
            x = np.arange(math.prod(shape)).astype(dtype).reshape(shape)
            numpy_call = functools.partial(getattr(x, op), axis)
            calls = {"ours": functools.partial(tw.reduce, x, op, axis), "NumPy": numpy_call}
            ours, numpy = quiet_times(calls).values()
            cells = (ours * 1e6, numpy * 1e6, ours / numpy, verdict(ours / numpy, at_most=3))
            yield (f"{op} {dtype} {shape} axis {axis}", *cells)


def growth():
    """Time and peak memory at two sizes, both larger than the last-level cache."""
    for shape, axis in [((-1,), None), ((-1, 1000), 0), ((-1, 3), 0), ((-1, 100), 1)]:
        figures = []
        for size in (18_000_000, 180_000_000):
            x = np.ones(size, np.float32).reshape(shape)
            call = functools.partial(tw.reduce, x, "sum", axis)
            seconds = quiet_times({"ours": call})["ours"]
            tracemalloc.start()
            call()
            figures.append((seconds, tracemalloc.get_traced_memory()[1] + STACK_SCRATCH))
            tracemalloc.stop()
        (short, little), (long, much) = figures
        worst = max(long / short, much / little)
        cells = (long / short, much / little, 100 * much / x.nbytes, verdict(worst, at_most=13))
        yield (f"{shape} axis {axis}".replace("-1", "N"), *cells)


def main(pattern=""):
    tw.set_threads(THREADS)
    torch.set_num_threads(THREADS)
    if results := grid(pattern):
        header = ("size", "read limit", "geometric mean", "if thinwire ran at the limit")
        header += ("2x where the peer is not at the limit", "slower")
        print_table("Targets", header, summary(results))
    if re.search(pattern, "tiny"):
        print_table("Tiny arrays", ("case", "thinwire µs", "NumPy µs", "ratio", "target"), tiny())
    if re.search(pattern, "growth"):
        header = ("float32 sum", "time ratio", "memory ratio", "memory, % of input", "target")
        print_table("Growth from 72 MB to 720 MB", header, growth())


if __name__ == "__main__":
    main(*sys.argv[1:])
