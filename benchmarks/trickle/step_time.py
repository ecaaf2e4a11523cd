"""What `Trickle()` chooses on a shaped link with latency, and how much longer a run then takes.

The ranks sleep in place of computing, as the link's latency takes a process of its own.
"""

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


def computing(results, name):
    """The shapes of a job's parameters, and the seconds of a step by the number of machines."""
    if (key := (name, "computing")) not in results:
        [results[key]] = launch("benchmarks.trickle.step_time:time_alone", name, ranks=1)
    return results[key]


def time_alone(name):
    job, seconds = ALL_JOBS[name][0](), {}
    for machines in (2, 4, 8, 16):
        share = type(job)(**vars(job) | {"batch": job.batch // machines})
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
        plain_bits = 64 * values * (machines - 1) / machines / PAYLOAD_SHARE
        [results[key]] = on_links(
            *("benchmarks.trickle.step_time:race", shapes, step, ALL_JOBS[name][1]),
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

    def forward(self):
        return [*self.weights]

    def step(self, model, number, seconds):
        began = time.thread_time()
        model.zero_grad()
        torch.autograd.backward(model(), self._gradients)
        if number % 16 == 0:
            torch._foreach_add_([each.data for each in self.weights], self._gradients)
        time.sleep(seconds)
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
            if hook and number % (steps // 5) == steps // 5 - 1:
                paces.append([hook.stats()[key] for key in ("every", "bits")])
        if hook:
            hook.sync()
        seconds = time.perf_counter() - began
        return seconds, link_bytes_sent() - sent, hook, sorted(paces), statistics.median(busy)

    pause = max(step - run(HOOKS["no-op"], 10, 0)[-1], 0)
    run(lambda model: tw.register(model, "trickle"), 5, pause)  # loads the kernels
    idle = run(HOOKS["no-op"], steps // 2, pause)[0] * steps / (steps // 2)
    seconds, sent, hook, paces, _ = run(lambda model: tw.register(model, "trickle"), steps, pause)
    stats, (every, _) = hook.stats(), paces[2]
    per_step = stats["bytes_sent"] / stats["bytes_plain"] * 64 * (1 - 1 / dist.get_world_size())
    yield {
        "multiple": seconds / idle,
        "saving": stats["bytes_plain"] / sent,
        "bits": float(f"{per_step:.2g}"),
        "every": every,
        "working": stats["coding_seconds"] / idle,
        "waiting": stats["waiting_seconds"] / idle,
    }
