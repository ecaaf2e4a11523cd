"""Timing and weighing collective calls from inside ranks that sit behind shaped links."""

import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

import thinwire as tw
from thinwire.harness.network import link_bytes_sent, shaped_machines
from thinwire.harness.ranks import run_ranks

HOOKS = {
    "no-op": lambda model: model.register_comm_hook(None, noop_hook),
    "plain": lambda model: None,
    "fp16": lambda model: model.register_comm_hook(None, fp16_compress_hook),
    "thinwire": tw.register,
}


def on_links(target, *arguments, mbit=1000, machines=2, ranks_each=1, round_trip=0):
    """List what rank 0 of the generator `target` yields, with one shaped link per machine."""
    with shaped_machines(machines, mbit, round_trip) as built:
        places = [machine for machine in built for _ in range(ranks_each)]
        with run_ranks(places, target, *arguments) as reports:
            return list(reports)


def median_times(calls, rounds, warm_ups=2):
    """The median seconds per call of each named function."""
    times = all_times(calls, rounds, warm_ups)
    return {name: statistics.median(each) for name, each in times.items()}


def all_times(calls, rounds, warm_ups=2):
    """The seconds of each call of each named function. They take turns, so ratios hold."""
    times = {name: [] for name in calls}
    dist.barrier()
    for _ in range(warm_ups + rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            dist.barrier()  # a rank can finish while its own bytes are still queued
            times[name].append(time.perf_counter() - start)
    return {name: each[warm_ups:] for name, each in times.items()}


def busiest_link_bytes(call):
    """The most bytes that any machine sends during one call, as its kernel counts them."""
    dist.barrier()
    before = link_bytes_sent()
    dist.barrier()
    call()
    dist.barrier()
    sent = torch.tensor(link_bytes_sent() - before)
    dist.all_reduce(sent, dist.ReduceOp.MAX)
    return sent.item()
