"""`group.mean` and sparse gradients over 1 Gbit/s links: their time, and their true bytes."""

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import TensorDataset

import thinwire as tw
from benchmarks.jobs import Recommender
from benchmarks.links import HOOKS, busiest_link_bytes, median_times, on_links
from benchmarks.timing import print_table, verdict
from thinwire.harness.training_loop import Job, TrainingLoop

CODEC = "rotated:bits=4"
TABLE_ROWS, TABLE_WIDTH, PAIRS_PER_RANK = 1_000_000, 64, 8192
SPARSE_HOOKS = {
    "no-op": HOOKS["no-op"],
    "DDP": HOOKS["plain"],
    "thinwire": tw.register,
    "thinwire, sparse_codec": lambda model: tw.register(model, sparse_codec=CODEC),
}


def time_mean():
    """On each rank: seconds for a plain all-reduce and for the compressed mean."""
    group, x = tw.Group.torch(), torch.randn(1 << 24)
    total = x.clone()
    calls = {"plain": lambda: dist.all_reduce(total), "thinwire": lambda: group.mean(x, CODEC)}
    yield median_times(calls, rounds=5, warm_ups=1)


def speed_row(ranks):
    [seconds] = on_links("benchmarks.mean:time_mean", machines=ranks)
    gain = seconds["plain"] / seconds["thinwire"]
    milliseconds = (f"{each * 1e3:.0f}" for each in seconds.values())
    return ranks, *milliseconds, gain, verdict(gain, at_least=4)


def weigh_mean():
    """On each rank: what the busiest link carries for one mean, in payloads."""
    group, x = tw.Group.torch(), torch.randn(1 << 22)
    group.mean(x, CODEC)
    yield busiest_link_bytes(lambda: group.mean(x, CODEC)) / tw.encode(x, CODEC).nbytes


def traffic_row(machines, ranks_each):
    [payloads] = on_links("benchmarks.mean:weigh_mean", machines=machines, ranks_each=ranks_each)
    return machines, ranks_each, f"{payloads:.2f}", verdict(payloads, at_most=2.2)


def sparse_job():
    """A recommender with a large sparse table, whose ids follow Zipf's law with exponent 1."""
    random = np.random.default_rng(0)
    popularity = 1 / np.arange(1, TABLE_ROWS + 1)
    pairs = random.choice(TABLE_ROWS, (1 << 20, 2), p=popularity / popularity.sum())
    examples = TensorDataset(torch.from_numpy(pairs), torch.randn(len(pairs)))
    return Job(
        model=lambda: Recommender(TABLE_ROWS, TABLE_WIDTH, sparse=True),
        optimizer=lambda parameters, _: torch.optim.SGD(parameters, lr=0.01),
        loss=F.mse_loss,
        examples=examples,
        held_out=examples,
        batch=PAIRS_PER_RANK * dist.get_world_size(),
    )


def time_sparse():
    """On each rank: seconds per step, and the busiest link's bytes, under each hook."""
    job, steps = sparse_job(), {}
    for name, register in SPARSE_HOOKS.items():
        training = TrainingLoop(job, steps=10_000)
        register(training.model)
        steps[name] = training.step
    yield median_times(steps, rounds=21)
    yield {name: busiest_link_bytes(step) for name, step in steps.items()}


def sparse_rows(ranks):
    seconds, sent = on_links("benchmarks.mean:time_sparse", machines=ranks)
    base = seconds.pop("no-op")
    for name, each in seconds.items():
        gain = (seconds["DDP"] - base) / (each - base)
        against_ddp = ("", "") if name == "DDP" else (gain, verdict(gain, at_least=2))
        yield ranks, name, base * 1e3, (each - base) * 1e3, sent[name] / 1e6, *against_ddp


def print_speed():
    print_table(
        "Milliseconds for the mean of 2^24 float32 values",
        ["Ranks", "All-reduce", "Rotated, 4 bits", "Speed-up", "Target"],
        map(speed_row, (2, 4)),
    )


def print_traffic():
    print_table(
        "Traffic of the busiest machine",
        ["Machines", "Ranks on each", "Payloads sent", "Target"],
        (traffic_row(*case) for case in [(2, 1), (4, 1), (8, 1), (2, 2), (2, 4)]),
    )


def print_sparse():
    print_table(
        "Milliseconds that traffic adds to a step with a sparse table",
        ["Ranks", "Hook", "No-op step", "Added", "MB sent", "Ratio", "Target"],
        (row for ranks in (2, 4) for row in sparse_rows(ranks)),
    )


def main():
    print_speed()
    print_traffic()
    print_sparse()


if __name__ == "__main__":
    main()
