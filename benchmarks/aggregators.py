"""Small aggregator calls beside each transport's bare all-reduce, and the sparse mean."""

import json
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

import thinwire as tw
from benchmarks.timing import print_table, verdict

TABLE_ROWS, WIDTH = 10_000_000, 64


def time_small_calls(group, x, bare, repeats, rounds=15):
    """Median microseconds per call. All ranks repeat alike, and the calls take turns."""
    calls = [bare, lambda: group.sum(x), lambda: group.max(0.5), lambda: group.ratio(0.5, 3)]
    times = [[] for _ in calls]
    for _ in range(rounds):
        for call, each in zip(calls, times, strict=True):
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            each.append((time.perf_counter() - start) / repeats * 1e6)
    return list(map(statistics.median, times))


def on_gloo():
    import torch

    x = torch.zeros(8, dtype=torch.float64)
    yield time_small_calls(tw.Group.torch(), x, lambda: torch.distributed.all_reduce(x), 20)


def on_mpi():
    from mpi4py import MPI

    x, out, world = np.zeros(8), np.zeros(8), MPI.COMM_WORLD
    times = time_small_calls(tw.Group.mpi(), x, lambda: world.Allreduce(x, out), 200)
    if world.rank == 0:
        print(json.dumps(times))


def launch_mpi(*options):
    mpiexec = Path(sys.executable).with_name("mpiexec")
    program = "from benchmarks.aggregators import on_mpi; on_mpi()"
    return json.loads(
        subprocess.check_output([mpiexec, *options, "-n", "2", sys.executable, "-c", program])
    )


def on_threads(ranks):
    """Threads have no all-reduce of their own, so the peer is the plainest one possible."""
    rows, barrier = np.zeros((ranks, 8)), threading.Barrier(ranks)

    def run(group):
        def bare():
            rows[group.rank] = x
            barrier.wait()
            rows.sum(0)
            barrier.wait()

        x = np.zeros(8)
        return time_small_calls(group, x, bare, 100)

    return tw.run_local(run, ranks)[0]


def small_call_rows():
    from benchmarks.links import on_links

    over_tcp = "-genv", "MPIR_CVAR_NOLOCAL", "1", "-genv", "FI_PROVIDER", "tcp"
    over_tcp += "-genv", "FI_TCP_IFACE", "lo", "-genv", "MPIR_CVAR_CH4_NETMOD", "ofi"
    for name, ranks, measure in (
        ("gloo, 1 Gbit/s", 2, lambda: on_links("benchmarks.aggregators:on_gloo")[0]),
        ("gloo, 1 Gbit/s", 4, lambda: on_links("benchmarks.aggregators:on_gloo", machines=4)[0]),
        ("MPI, TCP loopback", 2, lambda: launch_mpi(*over_tcp)),
        ("MPI, shared memory", 2, launch_mpi),
        ("threads", 2, lambda: on_threads(2)),
        ("threads", 4, lambda: on_threads(4)),
    ):
        bare, *ours = measure()
        slowest = max(ours) / bare
        times = (f"{each:.1f}" for each in (bare, *ours))
        yield name, ranks, *times, slowest, verdict(slowest, at_most=2)


def time_sparse_mean(lookups, exponents):
    """On each rank, per skew: rows touched, then seconds and bytes for gloo and for thinwire."""
    import torch
    import torch.distributed as dist

    from benchmarks.links import busiest_link_bytes, median_times

    group = tw.Group.torch()
    rng = np.random.default_rng(group.rank)
    values = torch.from_numpy(rng.standard_normal((lookups, WIDTH), np.float32))
    for exponent in exponents:
        ids = torch.from_numpy(tw.mix_hash(rng.zipf(exponent, lookups), TABLE_ROWS))

        def with_gloo(ids=ids):
            shape = TABLE_ROWS, WIDTH
            gradient = torch.sparse_coo_tensor(ids[None], values, shape, check_invariants=False)
            dist.all_reduce(gradient.div(group.size))  # as DDP does

        calls = {"gloo": with_gloo, "ours": lambda ids=ids: group.sparse_mean(ids[:, None], values)}
        seconds = median_times(calls, rounds=5).values()
        yield exponent, len(ids.unique()), list(seconds), [*map(busiest_link_bytes, calls.values())]


def sparse_rows(lookups=1 << 16):
    from benchmarks.links import on_links

    target = "benchmarks.aggregators:time_sparse_mean"
    for ranks in 2, 4:
        for exponent, rows, seconds, sent in on_links(target, lookups, (1.1, 1.3), machines=ranks):
            megabytes, milliseconds = (n / 1e6 for n in sent), (each * 1e3 for each in seconds)
            gain = seconds[0] / seconds[1]
            yield ranks, exponent, rows, *megabytes, *milliseconds, gain, verdict(gain, at_least=2)


def print_small_calls():
    header = ["Transport", "Ranks", "Bare", "sum", "max", "ratio", "Slowest / bare", "Target"]
    print_table("Microseconds per small call", header, small_call_rows())


def print_sparse_mean():
    header = ["Ranks", "Zipf exponent", "Rows per rank", "gloo MB", "thinwire MB", "gloo ms"]
    header += ["thinwire ms", "gloo / thinwire", "Target"]
    print_table("Sparse mean at 1 Gbit/s", header, sparse_rows())


def main():
    print_small_calls()
    print_sparse_mean()


if __name__ == "__main__":
    main()
