"""Small aggregator calls beside each transport's bare all-reduce."""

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
    return time_small_calls(tw.Group.mpi(), x, lambda: world.Allreduce(x, out), 200)


def launch_mpi(target="benchmarks.aggregators:on_mpi", arguments=(), options=()):
    """What the function `target` returns on the first of two ranks."""
    mpiexec = Path(sys.executable).with_name("mpiexec")
    program = (
        "import json, pkgutil; from mpi4py.MPI import COMM_WORLD\n"
        f"result = pkgutil.resolve_name({target!r})(*{arguments!r})\n"
        "if COMM_WORLD.rank == 0: print(json.dumps(result))"
    )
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
    from benchmarks.links import on_links  # loads torch, which the MPI ranks do without

    over_tcp = "-genv", "MPIR_CVAR_NOLOCAL", "1", "-genv", "FI_PROVIDER", "tcp"
    over_tcp += "-genv", "FI_TCP_IFACE", "lo", "-genv", "MPIR_CVAR_CH4_NETMOD", "ofi"
    for name, ranks, measure in (
        ("gloo, 1 Gbit/s", 2, lambda: on_links("benchmarks.aggregators:on_gloo")[0]),
        ("gloo, 1 Gbit/s", 4, lambda: on_links("benchmarks.aggregators:on_gloo", machines=4)[0]),
        ("MPI, TCP loopback", 2, lambda: launch_mpi(options=over_tcp)),
        ("MPI, shared memory", 2, launch_mpi),
        ("threads", 2, lambda: on_threads(2)),
        ("threads", 4, lambda: on_threads(4)),
    ):
        bare, *ours = measure()
        slowest = max(ours) / bare
        times = (f"{each:.1f}" for each in (bare, *ours))
        yield name, ranks, *times, slowest, verdict(slowest, at_most=2)


def main():
    header = ["Transport", "Ranks", "Bare", "sum", "max", "ratio", "Slowest / bare", "Target"]
    print_table("Microseconds per small call", header, small_call_rows())


if __name__ == "__main__":
    main()
