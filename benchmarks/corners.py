"""Every public feature beside its best peer, at sizes that nothing was tuned to; worst gap first.

`python -m benchmarks.corners [PATTERN]` runs the cases whose names match a regular expression,
such as "topk.*transposed", "gloo" or "growth".
"""

import itertools
import math
import re
import statistics
import sys
import threading
import time
import tracemalloc
from functools import cache, partial

import numpy as np
import torch

import thinwire as tw
from benchmarks import (
    aggregators,
    dense_codecs,
    hashing,
    model_corners,
    reductions,
    sparse,
    sparse_codecs,
)
from benchmarks.timing import best_times, print_table, verdict
from thinwire._kernels.cpu.crew import STACK_SCRATCH
from thinwire.arrays.interop import as_tensor
from thinwire.harness.network import this_machine
from thinwire.harness.ranks import run_ranks

ROW = 13 * 16
SIZES = {"small": 16 * ROW, "medium": 1456 * ROW, "large": 14_512 * ROW}  # whole tiles, for peers
GROWTH = 120_000 * ROW, 1_200_000 * ROW  # both far larger than the last-level cache
CODECS = ["rotated:bits=4", "onebit", "dither:7", "cast:bfloat16", "topk:0.01", "randomk:0.01"]
GROUP_CALLS = ["sum", "max", "mean", "mean strided", "mean rotated", "mean dict", "sparse_mean"]
SPARSE_ROUTINES = ["sort", "coalesce", "ravel", "unravel"]
SHAPE = 1201, 977, 5003  # of sparse arrays
_WORDS_IN_A_FEATURE = {"codec": 3, "sparse": 2, "group": 2, "model": 2, "difference": 2}
TRIES = 3  # for both sides, where thinwire seems the slower: a noisy spell outlasts one

# How a flat array is laid out, and how it is passed.
VIEWS = {
    "transposed": lambda flat: flat.reshape(ROW, -1).T,
    "sliced": lambda flat: np.pad(flat.reshape(-1, ROW), ((0, 0), (0, 5)))[:, :ROW],
    "every other": lambda flat: flat.repeat(2)[::2],
    "narrow": lambda flat: flat.reshape(-1, 2),
}
FLOATS = ["float32", "float16", "bfloat16", "float64"]


def given(flat, how):
    array = VIEWS.get(how, np.asarray)(flat)
    return array, as_tensor(array) if how == "torch" else array


@cache
def _sample():
    return np.random.default_rng(0).standard_normal(SIZES["large"], np.float32) * 20


def values(size, how):
    return np.resize(_sample()[:size], size).astype(
        how if how in [*FLOATS, "int32"] else "float32", copy=False
    )


def ids(size, how):
    return (values(size, "float64") * 1e7).astype("int32" if how == "int32" else "int64")


def codec_calls(direction, text, how, size):
    flat, codec = values(size, how), tw.codec(text)
    (array, x), (out, into) = given(flat, how), given(np.empty_like(flat), how)
    packet, spec = tw.encode(x, codec), text if how == "string" else codec
    if how == "bytes":
        ours = lambda: bytes(tw.encode(x, spec)), partial(tw.decode, bytes(packet), into)
    else:
        ours = partial(tw.encode, x, spec), partial(tw.decode, packet, into)
    yield ours[direction == "decode"]

    spare = np.empty_like(flat)
    if codec.name in dense_codecs.PEERS:
        both = dense_codecs.PEERS[codec.name](flat, as_tensor(flat), spare, as_tensor(spare))
        peers = both[direction == "decode"]
    elif direction == "encode":
        peers = itertools.chain(*sparse_codecs.encoding_peers(codec, flat, size // 100))
    else:
        positions = np.sort(np.random.default_rng(0).choice(size, size // 100, replace=False))
        peers = itertools.chain(*sparse_codecs.decoding_peers(flat, positions, spare))
    if array.flags.c_contiguous:
        yield from peers
        return
    # The peers work on flat arrays, so they copy too.
    ordered = spare.reshape(array.shape)
    pair = (ordered, array) if direction == "encode" else (out, ordered)
    copies = partial(np.copyto, *pair), partial(torch.Tensor.copy_, *map(as_tensor, pair))
    for copy, peer in itertools.product(copies, peers):
        yield lambda copy=copy, peer=peer: (copy(), peer())


def low_rank_calls(direction, text, how, size):
    """The peer is one step of PowerSGD with feedback, which leaves its factors in float32."""
    (array, x), codec = given(values(size, how).reshape(-1, ROW), how), tw.codec(text)
    packet, out = tw.encode(x, codec, key="x"), np.empty(array.shape, array.dtype)
    ours = partial(tw.encode, x, codec, key="x"), partial(tw.decode, packet, out)
    yield ours[direction == "decode"]
    tensor, residual, right = as_tensor(array), torch.zeros(array.shape), torch.randn(ROW, 4)

    def encode():
        left = torch.linalg.qr(residual.add_(tensor) @ right).Q
        residual.addmm_(left, found := left.T @ residual, alpha=-1)
        return left, found

    factors = [factor.to(tensor.dtype) for factor in encode()]
    yield encode if direction == "encode" else partial(torch.mm, *factors, out=as_tensor(out))


def reduce_calls(op, axis, how, size):
    array, x = given(values(size, how), how)
    if array.ndim == 1:
        array, x = array.reshape(-1, ROW), x.reshape(-1, ROW)
    axis = {"all": None, "columns": 0, "rows": 1}[axis]
    yield partial(tw.reduce, x, op, axis)
    peers = reductions.formulations(array, op, axis)
    yield from (call for name, call in peers.items() if how != "torch" or "PyTorch" in name)


def sparse_calls(routine, how, size):
    coords, data = sparse.entries(size // 4, SHAPE)
    if how == "Zipf":
        coords = np.random.default_rng(0).zipf(1.2, coords.shape) % SHAPE
    elif how == "sorted":
        coords = tw.sparse.sort(coords, data)[0]
    coords = np.array(coords, "int32" if how == "int32" else "int64", order="CF"[how == "columns"])
    if routine in ("sort", "coalesce"):
        arguments, calls = (coords, data), getattr(sparse, f"{routine}_calls")(coords, data, SHAPE)
    else:
        first = coords if routine == "ravel" else np.ravel_multi_index(coords.T, SHAPE)
        arguments, calls = (first, SHAPE), getattr(sparse, f"{routine}_calls")(coords, SHAPE)
    if how == "torch":
        arguments = [as_tensor(each) for each in arguments]
    yield partial(getattr(tw.sparse, routine), *arguments)
    yield from (call for name, call in calls.items() if name != "thinwire")


def hash_calls(name, how, size):
    flat = ids(size, how)
    yield partial(getattr(tw, name), given(flat, how)[1], hashing.MODULO)
    yield from list(getattr(hashing, f"{name}_calls")(flat).values())[1:]


def embedding_calls(how, size):
    """The peer takes remainders, which do not mix."""
    table, x = tw.HashedEmbedding(100_003, 24), as_tensor(given(ids(size // 16, how), how)[0])
    yield partial(table, x)
    yield lambda: torch.nn.Embedding.forward(table, x % 100_003)


def on_a_model(calls):
    return lambda *chosen: calls(*chosen[:-1], values(chosen[-1], "float32").reshape(-1, ROW))


def cases():
    """Each case's name, and a generator that gives, for a size, thinwire's call and its peers."""
    directions, codec_inputs = ["encode", "decode"], [*FLOATS, "torch", "bytes", *VIEWS]
    for name, calls, *choices in [
        ("codec", codec_calls, directions, CODECS, codec_inputs),
        ("codec", codec_calls, ["encode"], CODECS, ["string"]),
        (
            "codec",
            low_rank_calls,
            directions,
            ["lowrank:4"],
            ["float32", "bfloat16", "transposed"],
        ),
        ("codec", codec_calls, directions, ["masked:bits=3", "minifloat:bits=8"], FLOATS[::2]),
        ("model", on_a_model(model_corners.whole_calls), directions, ["none", "cast"]),
        ("difference", on_a_model(model_corners.difference_calls), directions),
        ("PacketMean", on_a_model(model_corners.server_calls)),
        ("reduce", reduce_calls, ["sum", "amax"], ["all", "columns", "rows"], [*FLOATS, "torch"]),
        ("reduce", reduce_calls, ["sum", "min"], ["all", "columns", "rows"], [*VIEWS, "int32"]),
        ("sparse", sparse_calls, ["sort", "coalesce"], ["Zipf", "sorted"]),
        ("sparse", sparse_calls, SPARSE_ROUTINES, ["int64", "int32", "columns", "torch"]),
        ("hash", hash_calls, ["index_hash", "mix_hash"], ["int64", "int32", "torch", *VIEWS]),
        ("embedding", embedding_calls, ["int64", "int32", "every other"]),
    ]:
        for chosen in itertools.product(*choices):
            yield " ".join((name, *chosen)), partial(calls, *chosen)


def local_gaps(pattern):
    for case, calls in cases():
        behind = set()  # peers that sit out the large size
        for label, size in SIZES.items():
            if re.search(pattern, name := f"{case} {label}"):
                ours, *peers = calls(size)
                peers = {i: peer for i, peer in enumerate(peers) if i not in behind}
                own, times = math.inf, dict.fromkeys(peers, math.inf)
                for _ in range(TRIES):
                    own = min(own, reductions.quiet_times({name: ours}, 0.008)[name])
                    again = best_times(peers, 0.003, rounds=2)
                    times = {i: min(times[i], again[i]) for i in peers}
                    if label == "small" or own < min(times.values()):
                        break
                if label == "medium":
                    behind = {i for i in times if times[i] > 3 * min(times.values())}
                yield name, own, min(times.values())


def flattened_mean(state, all_reduce):
    total = all_reduce(torch.cat([each.view(-1) for each in state.values()]).numpy())
    parts = torch.as_tensor(total).div_(2).split([each.numel() for each in state.values()])
    return {name: part.view_as(state[name]) for name, part in zip(state, parts, strict=True)}


def group_gaps(group, transport, pattern, all_reduce, sparse_all_reduce):
    """On each rank, over a link as fast as memory. The peers neither check nor compress."""
    for label, size in SIZES.items():
        x, rng = values(size, "float32"), np.random.default_rng(group.rank)
        rows = x.reshape(-1, 16)
        coords = rng.zipf(1.05, (len(rows), 1)) % 10**6
        entries = torch.from_numpy(coords.T), torch.from_numpy(rows), (10**6, 16)
        tensor = partial(torch.sparse_coo_tensor, *entries, check_invariants=False)
        plain, state = partial(all_reduce, x), model_corners.state_of(x.reshape(-1, ROW))
        for call, *pair in [
            ("sum", partial(group.sum, x), plain),
            ("max", partial(group.max, x), plain),
            ("mean", partial(group.mean, x), plain),
            ("mean strided", partial(group.mean, x[::-1]), lambda x=x: all_reduce(x[::-1].copy())),
            ("mean rotated", partial(group.mean, x, CODECS[0]), plain),
            ("mean dict", partial(group.mean, state), partial(flattened_mean, state, all_reduce)),
            (
                "sparse_mean",
                partial(group.sparse_mean, coords, rows),
                lambda tensor=tensor: sparse_all_reduce(tensor()),
            ),
        ]:
            if re.search(pattern, name := f"group {call} {transport} {label}"):
                best = [math.inf, math.inf]
                for _, (i, each) in itertools.product(range(4), enumerate(pair)):
                    repeats = min(10**6 // size + 1, 10)  # the same on all ranks
                    group.max(0)
                    start = time.perf_counter()
                    for _ in range(repeats):
                        each()
                    best[i] = min(best[i], group.max(time.perf_counter() - start) / repeats)
                yield name, *best


def on_threads(pattern):
    posted, barrier = [None, None], threading.Barrier(2)

    def run(group):
        def add(x):
            posted[group.rank] = x
            barrier.wait()
            total = posted[0] + posted[1]
            barrier.wait()
            return total

        add_sparse = lambda x: add(x.coalesce()).coalesce()  # noqa: E731
        return list(group_gaps(group, "threads", pattern, add, add_sparse))

    tw.set_threads(1)  # for each rank, as the peer has
    torch.set_num_threads(1)
    return tw.run_local(run, 2)[0]


def on_gloo(pattern):
    reduce = torch.distributed.all_reduce

    def add(x):
        reduce(total := torch.from_numpy(x).clone())
        return total

    yield from group_gaps(tw.Group.torch(), "gloo", pattern, add, reduce)


def on_mpi(pattern):
    from mpi4py.MPI import COMM_WORLD

    def add(x):
        COMM_WORLD.Allreduce(x, total := np.empty_like(x))
        return total

    def add_sparse(x):
        torch.add(*COMM_WORLD.allgather(x.coalesce())).coalesce()

    torch.set_num_threads(1)
    return list(group_gaps(tw.Group.mpi(), "MPI", pattern, add, add_sparse))


def transport_gaps(pattern):
    def is_wanted(transport):
        names = itertools.product(["group"], GROUP_CALLS, [transport], SIZES)
        return any(re.search(pattern, " ".join(name)) for name in names)

    if is_wanted("threads"):
        yield from on_threads(pattern)
    if is_wanted("gloo"):
        with run_ranks([this_machine()] * 2, "benchmarks.corners:on_gloo", pattern) as reports:
            yield from reports
    if is_wanted("MPI"):
        yield from aggregators.launch_mpi("benchmarks.corners:on_mpi", [pattern])


def growth(pattern):
    """Time and peak memory at ten times the size."""
    chosen = r"^codec.*float32|encode rotated.*transposed|sum \w+ float32|sparse.* int64|hash int64"
    copy = "PyTorch's copy", lambda n: iter([partial(torch.empty(n).copy_, torch.ones(n))])
    for case, calls in [copy, *cases()]:
        if re.search(f"copy|{chosen}", case) and re.search(pattern, f"growth {case}"):
            figures = []
            for size in GROWTH:
                call = next(calls(size))
                seconds = best_times({case: call}, 0.02, rounds=2)[case]
                tracemalloc.start()
                call()
                figures.append((seconds, tracemalloc.get_traced_memory()[1] + STACK_SCRATCH))
                tracemalloc.stop()
            ratios = [after / before for before, after in zip(*figures, strict=True)]
            yield case, *ratios, verdict(max(ratios), at_most=13)


def bare_calls(pattern):
    """Microseconds on 16 values, which leave a kernel next to nothing to do."""
    x, out = values(16, "float32"), np.empty(16, np.float32)
    tensor, into = as_tensor(x), as_tensor(out)
    for text in filter(lambda text: re.search(pattern, f"bare {text}"), CODECS):
        packet = tw.encode(x, codec := tw.codec(text))
        calls = [partial(tw.encode, each, codec) for each in (x, tensor)]
        calls += [partial(tw.encode, x, tw.ErrorFeedback(codec), key="x")]
        calls += [partial(tw.decode, packet, each) for each in (out, into)]
        calls += [partial(tw.decode, bytes(packet), out)]
        times = best_times(dict(enumerate(calls)), rounds=20).values()
        yield text, *(f"{1e6 * each:.1f}" for each in times)


def summary(gaps):
    """Per feature and size: the geometric mean of the speed-ups, and the cases that are behind."""
    features = {}
    for gain, name, *_ in gaps:
        words = name.split(":")[0].split()
        feature = " ".join(words[: _WORDS_IN_A_FEATURE.get(words[0], 1)])
        features.setdefault(feature, {size: [] for size in SIZES})[name.split()[-1]].append(gain)
    for feature, sizes in sorted(features.items()):
        cells = (
            f"{statistics.geometric_mean(gains):.2f}x; "
            f"{sum(gain < 1 for gain in gains)} of {len(gains)} slower; least {min(gains):.2f}x"
            if gains
            else ""
            for gains in sizes.values()
        )
        yield feature, *cells


def main(pattern=""):
    tw.set_threads(2)
    torch.set_num_threads(2)
    found = [*local_gaps(pattern), *transport_gaps(pattern)]
    tw.set_threads(2)
    torch.set_num_threads(2)
    gaps = sorted((peer / ours, name, ours * 1e6, peer * 1e6) for name, ours, peer in found)
    rows = (
        (name, *(f"{each:,.1f}" for each in times), gain, verdict(gain, at_least=1))
        for gain, name, *times in gaps
    )
    print_table("Worst first", ("Case", "thinwire, µs", "Peer, µs", "Speed-up", "Target"), rows)
    print_table("Speed-up by feature", ("Feature", *SIZES), summary(gaps))
    header = "Codec", "Encode", "a tensor", "with feedback", "Decode", "into a tensor", "from bytes"
    print_table("Microseconds for a call on 16 values", header, bare_calls(pattern))
    print_table("Ten times the size", ("Case", "Time", "Memory", "Target"), growth(pattern))


if __name__ == "__main__":
    main(*sys.argv[1:])
