"""What `Trickle()` chooses on a shaped link with latency, and how much longer a run then takes.

The ranks sleep in place of computing, as the link's latency takes a process of its own.
"""

import dataclasses
import os
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw
from benchmarks.links import HOOKS, on_links
from benchmarks.runs import ALL_JOBS, launch
from benchmarks.trickle.diloco import ROUND_TRIP
from benchmarks.trickle.steps import muon_in_float32
from thinwire.cli.advise_model import PAYLOAD_SHARE
from thinwire.harness.network import link_bytes_sent
from thinwire.harness.training_loop import TrainingLoop

_MOST_STEPS = 500  # which charges the longer jobs too much for starting and ending


def computing(results, name):
    """The shapes of a job's parameters, and the seconds of a step by the number of machines."""
    if (key := (name, "computing")) not in results:
        [results[key]] = launch("benchmarks.trickle.step_time:time_alone", name, ranks=1)
    return results[key]


def time_alone(name):
    job, seconds = ALL_JOBS[name][0](), {}
    for machines in (2, 4):
        share = dataclasses.replace(job, batch=job.batch // machines)
        training, times = TrainingLoop(share, 100), []
        HOOKS["no-op"](training.model)
        with muon_in_float32():
            for _ in range(30):
                began = time.perf_counter()
                training.step()
                times.append(time.perf_counter() - began)
        seconds[str(machines)] = statistics.median(times)
    yield [[*each.shape] for each in training.model.parameters() if each.requires_grad], seconds


def on_link(results, name, machines, slowness):
    """The multiple of the time with no traffic, the bytes saved, and the `bits` and `every`."""
    if (key := (name, machines, slowness, "on link")) not in results:
        shapes, seconds = computing(results, name)
        step, values = seconds[str(machines)], sum(torch.Size(each).numel() for each in shapes)
        # All ranks do their own work at the same moment, so with too few cores it takes longer.
        step *= max(machines / os.cpu_count(), 1)
        steps = min(ALL_JOBS[name][1], _MOST_STEPS)
        plain_bits = 64 * values * (machines - 1) / machines / PAYLOAD_SHARE
        [results[key]] = on_links(
            *("benchmarks.trickle.step_time:race", shapes, step, steps),
            mbit=plain_bits / (slowness * step) / 1e6,
            machines=machines,
            round_trip=ROUND_TRIP * step,
        )
    return results[key]


class _Sleeper(nn.Module):
    """Has a job's parameters, and gives them fixed, random gradients."""

    def __init__(self, shapes):
        super().__init__()
        self.weights = nn.ParameterList(map(torch.zeros, shapes))
        self._gradients = [torch.randn(shape) for shape in shapes]
        # Trickle's messages land in an optimizer's step.
        self._optimizer = torch.optim.SGD([min(self.weights, key=torch.numel)], 0)

    def forward(self):
        return [*self.weights]

    def step(self, model, number, seconds):
        began = time.thread_time()
        model.zero_grad()
        torch.autograd.backward(model(), self._gradients)
        if number % 16 == 0:
            torch._foreach_add_([each.data for each in self.weights], self._gradients)
        time.sleep(seconds)
        self._optimizer.step()
        return time.thread_time() - began


def race(shapes, step, steps):
    """On each rank: a run with no traffic, and one with Trickle from `register` to `sync`."""
    torch.manual_seed(dist.get_rank())

    def run(start, steps, pause):
        module = _Sleeper(shapes)
        model = DistributedDataParallel(module, init_sync=False)
        dist.barrier()
        began, sent, paces = time.perf_counter(), link_bytes_sent(), []
        hook, busy = start(model), []
        for number in range(steps):
            busy.append(module.step(model, number, pause))
            if hook and number % (steps // 7) == steps // 14:
                paces.append([hook.stats()[key] for key in ("bits", "every")])
        if hook:
            hook.sync()
        seconds = time.perf_counter() - began
        return seconds, link_bytes_sent() - sent, hook, sorted(paces), statistics.median(busy)

    pause = max(step - run(HOOKS["no-op"], 14, 0)[-1], 0)
    for bits in (0.03, 2.5, 4.5):  # loads the kernels, with too few values to take the link's time
        replica = DistributedDataParallel(nn.Linear(64, 16, bias=False), init_sync=False)
        hook = tw.register(replica, tw.Trickle(bits * (dist.get_world_size() - 1), 1))
        replica(torch.ones(64)).sum().backward()
        hook.sync()
    idle = run(HOOKS["no-op"], steps // 4, pause)[0] * steps / (steps // 4)
    seconds, sent, hook, paces, _ = run(lambda model: tw.register(model, "trickle"), steps, pause)
    stats, (bits, every) = hook.stats(), paces[len(paces) // 2]
    yield {
        "multiple": seconds / idle,
        "saving": stats["bytes_plain"] / sent,
        "bits": float(f"{1.01 * bits:.3g}"),  # rounded up, so that the same code fits
        "every": every,
    }
