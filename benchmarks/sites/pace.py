"""Seconds per step where latency counts. A barrier after each step would add a round trip."""

import time

import torch
import torch.distributed as dist


def steady_seconds(step, settling, least_seconds=1.5, least_steps=4):
    """The mean over steps that follow one another, once `settling` of them have passed."""
    for _ in range(settling):
        began = time.perf_counter()
        step()
    count = torch.tensor(max(int(least_seconds / (time.perf_counter() - began)), least_steps))
    dist.all_reduce(count, dist.ReduceOp.MIN)
    step()  # the ranks left that call at different times
    began, count = time.perf_counter(), int(count + count % 2)  # they may lead in turn
    for _ in range(count):
        step()
    return (time.perf_counter() - began) / count
