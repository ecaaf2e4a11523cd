"""What the hook and `group.mean` cost where the link costs nothing: two ranks on loopback."""

import functools
import statistics
import time

import numpy as np
import torch
import torch.distributed as dist

import thinwire as tw
from benchmarks.links import HOOKS
from benchmarks.runs import launch
from benchmarks.timing import print_table
from thinwire.harness.text_job import text_job
from thinwire.harness.training_loop import TrainingLoop

# Width, layers and timed steps. One sequence per rank keeps the computing, and its noise, small.
MODELS = [(32, 1, 1500), (64, 2, 1000), (128, 4, 400), (256, 6, 200)]
SETTLING_STEPS = 240
MEAN_SIZES = [(30_000, 500), (300_000, 300), (1_000_000, 200), (4_000_000, 60), (30_000_000, 12)]


def in_turns(calls, rounds):
    """Each call's seconds. In random order, as a call inherits the caches of the one before."""
    times, order = {name: [] for name in calls}, np.random.default_rng(0)
    for _ in range(rounds):
        for name in order.permutation(list(calls)):
            dist.barrier()
            start = time.perf_counter()
            calls[name]()
            times[name].append(time.perf_counter() - start)
    return times


def trimmed_mean(times):
    """The default's rare, longer steps count, but not the machine's rarer stalls."""
    return 1e3 * statistics.fmean(sorted(times)[: -len(times) // 100])


def time_hooks(width, layers, rounds):
    """On each rank: the model's size, and milliseconds per step."""
    job = text_job(width, layers, batch=2, learning_rate=1e-3)
    loops = {name: TrainingLoop(job, steps=10_000) for name in ("no-op", "plain", "thinwire")}
    for name, loop in loops.items():
        HOOKS[name](loop.model)
        for _ in range(SETTLING_STEPS if name == "thinwire" else 3):
            loop.step()
    yield sum(each.numel() for each in loop.model.parameters())
    times = in_turns({name: loop.step for name, loop in loops.items()}, rounds)
    yield [[1e3 * statistics.median(each), trimmed_mean(each)] for each in times.values()]


def hook_row(*case):
    values, (base, plain, ours) = launch("benchmarks.overhead:time_hooks", *case)
    plain, ours = np.subtract(plain, base), np.subtract(ours, base)
    return (
        f"{values:,}",
        base[1],
        *(x for i in (0, 1) for x in (plain[i], ours[i], ours[i] / plain[i])),
    )


def all_reduce_mean(x):
    dist.all_reduce(mean := x / dist.get_world_size())
    return mean


def time_means():
    """On each rank: a row for each size."""
    group = tw.Group.torch()
    for size, rounds in MEAN_SIZES:
        x, zeros = torch.randn(size), torch.zeros(size)
        calls = {
            "in place": functools.partial(dist.all_reduce, zeros),
            "mean": functools.partial(all_reduce_mean, x),
            "thinwire": functools.partial(group.mean, x),
        }
        ms = [1e3 * statistics.median(each) for each in in_turns(calls, rounds).values()]
        yield f"{size:,}", *ms, ms[0] / ms[2], ms[1] / ms[2]


def print_hooks():
    averages = [
        f"{name}, {kind}" for kind in ("median", "mean") for name in ("DDP", "Default", "Ratio")
    ]
    header = "Parameters", "No-op step", *averages
    print_table("Milliseconds added to a step", header, (hook_row(*case) for case in MODELS))


def print_means():
    header = (
        "Values",
        "All-reduce in place",
        "Its mean",
        "group.mean",
        "Against the first",
        "The second",
    )
    for ranks in 2, 4:
        rows = launch("benchmarks.overhead:time_means", ranks=ranks)
        print_table(f"Milliseconds for an uncompressed mean on {ranks} ranks", header, rows)


def main():
    print_hooks()
    print_means()


if __name__ == "__main__":
    main()
