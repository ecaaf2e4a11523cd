"""The sparse routines beside NumPy and PyTorch, on two threads.

Arguments pick tables by name: sort, uneven, coalesce, rows, ravel, small, scaling.
"""

import sys
import tracemalloc
from functools import partial

import numpy as np
import torch

import thinwire as tw
from benchmarks.timing import best_times, print_table, verdict

ENTRIES = 4_000_000
SHAPES = [(10**6,) * 2, (2000,) * 2, (1000,) * 3, (10**6,) * 3, (300,) * 4, (100,) * 5, (4000,) * 5]
HEADER = ["Case", "thinwire, ms", "Fastest peer", "Peer, ms", "Speed-up", "Target"]


def entries(nnz, shape):
    rng = np.random.default_rng(0)
    return rng.integers(0, shape, (nnz, len(shape))), rng.random(nnz, np.float32)


def describe(shape):
    return f"{shape[0]:,}^{len(shape)}"


def sort_calls(coords, values, shape):
    def with_numpy():
        order = np.ravel_multi_index(coords.T, shape).argsort(kind="stable")
        return coords.take(order, axis=0), values.take(order)

    def with_torch():
        # NumPy ravels faster than PyTorch, and PyTorch has a parallel radix sort.
        order = torch.from_numpy(np.ravel_multi_index(coords.T, shape)).argsort(stable=True)
        return [torch.from_numpy(each).index_select(0, order) for each in (coords, values)]

    return {
        "thinwire": lambda: tw.sparse.sort(coords, values),
        "NumPy": with_numpy,
        "PyTorch": with_torch,
    }


def coalesce_calls(coords, values, shape):
    indices, data = torch.from_numpy(coords.T.copy()), torch.from_numpy(values)
    size = (*shape, *values.shape[1:])

    def with_numpy():
        flat, groups = np.unique(np.ravel_multi_index(coords.T, shape), return_inverse=True)
        return np.unravel_index(flat, shape), np.bincount(groups, values).astype(values.dtype)

    def with_torch():
        return torch.sparse_coo_tensor(indices, data, size, check_invariants=False).coalesce()

    return {
        "thinwire": lambda: tw.sparse.coalesce(coords, values),
        "NumPy": with_numpy,
        "PyTorch": with_torch,
    }


def ravel_calls(coords, shape, mode="raise"):
    return {
        "thinwire": lambda: tw.sparse.ravel(coords, shape, mode=mode),
        "NumPy": lambda: np.ravel_multi_index(coords.T, shape, mode=mode),
    }


def unravel_calls(coords, shape):
    flat = np.ravel_multi_index(coords.T, shape)
    return {
        "thinwire": lambda: tw.sparse.unravel(flat, shape),
        "NumPy": lambda: np.unravel_index(flat, shape),
    }


def compare(case, calls, target, rounds=5):
    times = best_times(calls, rounds=rounds)
    ours = times.pop("thinwire")
    peer = min(times, key=times.get)
    ratio = times[peer] / ours
    return case, ours * 1e3, peer, times[peer] * 1e3, ratio, verdict(ratio, at_least=target)


def sort_rows():
    for shape in SHAPES:
        calls = sort_calls(*entries(ENTRIES, shape), shape)
        yield compare(describe(shape), calls, 6)


def uneven_rows():
    rng, shape = np.random.default_rng(0), (10**6,) * 3
    coords, values = entries(ENTRIES, shape)
    ordered = tw.sparse.sort(coords, values)[0]
    for case, rows in {
        "Zipf 1.2 on each axis": rng.zipf(1.2, coords.shape) % shape,
        "already sorted": ordered,
    }.items():
        yield compare(case, sort_calls(rows, values, shape), 6)

    def copy():
        pairs = ((np.empty_like(each), each) for each in (ordered, values))
        return [torch.from_numpy(new).copy_(torch.from_numpy(old)) for new, old in pairs]

    calls = {"thinwire": partial(tw.sparse.sort, ordered, values), "a bare copy": copy}
    yield compare("already sorted", calls, 0.9)
    for per_id in (1, 30, 1000):
        ids = rng.integers(-(2**63), 2**63 - 1, 10**6)
        rows, data = (
            np.column_stack([rng.choice(ids[: 10**6 // per_id], 10**6), ids]),
            values[: 10**6],
        )

        def with_lexsort(rows=rows, data=data):
            order = np.lexsort(rows.T[::-1])
            return rows.take(order, axis=0), data.take(order)

        calls = {"thinwire": partial(tw.sparse.sort, rows, data), "NumPy": with_lexsort}
        yield compare(f"128-bit rows, {per_id:,} per first id", calls, 2, rounds=2)


def coalesce_rows():
    for shape in SHAPES:
        calls = coalesce_calls(*entries(ENTRIES, shape), shape)
        yield compare(describe(shape), calls, 8)


def wide_rows():
    rng = np.random.default_rng(0)
    values = rng.random((10**6, 64), np.float32)
    for exponent in (1.05, 1.2, 1.5):
        ids = rng.zipf(exponent, (10**6, 1)) % 10**6
        calls = coalesce_calls(ids, values, (10**6,))
        del calls["NumPy"]
        yield compare(f"Zipf {exponent}, {len(np.unique(ids)):,} ids", calls, 2)


def ravel_rows():
    for shape in [(10**6,) * 2, (1000,) * 3, (4000,) * 5]:
        coords, _ = entries(ENTRIES, shape)
        name = describe(shape)
        yield compare(f"ravel {name}", ravel_calls(coords, shape), 3)
        if len(shape) == 3:
            yield compare(f"ravel {name}, by columns", ravel_calls(coords.copy("F"), shape), 3)
            for mode in ("clip", "wrap"):
                yield compare(f"ravel {name}, {mode}", ravel_calls(coords, shape, mode), 3)
        yield compare(f"unravel {name}", unravel_calls(coords, shape), 3)


def small_rows():
    shape = (1000,) * 3
    for nnz in (100, 10_000):
        coords, values = entries(nnz, shape)
        for name, calls in {
            "sort": sort_calls(coords, values, shape),
            "coalesce": coalesce_calls(coords, values, shape),
            "ravel": ravel_calls(coords, shape),
            "unravel": unravel_calls(coords, shape),
        }.items():
            calls.pop("PyTorch", None)
            ours, numpy = best_times(calls, 0.05).values()
            ratio = ours / numpy
            yield f"{name}, {nnz:,}", ours * 1e6, numpy * 1e6, ratio, verdict(ratio, at_most=3)


def scaling_rows():
    for routine in (tw.sparse.sort, tw.sparse.coalesce):
        for nnz in (ENTRIES, 10 * ENTRIES):
            coords, values = entries(nnz, (1000,) * 3)
            calls = {"thinwire": partial(routine, coords, values)}
            seconds = best_times(calls, rounds=2)["thinwire"]
            tracemalloc.start()
            result = routine(coords, values)
            scratch = tracemalloc.get_traced_memory()[1] - sum(each.nbytes for each in result)
            tracemalloc.stop()
            share = scratch / (coords.nbytes + values.nbytes)
            case = f"{routine.__name__}, {nnz:,}"
            yield case, seconds / nnz * 1e9, scratch / nnz, share, verdict(share, at_most=2)


TABLES = {
    "sort": ("Sort", HEADER, sort_rows),
    "uneven": ("Sort, uneven and very wide coordinates", HEADER, uneven_rows),
    "coalesce": ("Coalesce", HEADER, coalesce_rows),
    "rows": ("Coalesce with 64-wide rows", HEADER, wide_rows),
    "ravel": ("Ravel and unravel", HEADER, ravel_rows),
    "small": (
        "Small arrays",
        ["Case", "thinwire, µs", "NumPy, µs", "Time over NumPy's", "Target"],
        small_rows,
    ),
    "scaling": (
        "Ten times the size",
        ["Case", "ns per entry", "Scratch bytes per entry", "Scratch over input", "Target"],
        scaling_rows,
    ),
}


def main():
    tw.set_threads(2)
    torch.set_num_threads(2)
    for name in sys.argv[1:] or TABLES:
        title, header, rows = TABLES[name]
        print_table(title, header, rows())


if __name__ == "__main__":
    main()
