"""The predictions of `thinwire advise` against measured steps, on links with latency."""

import itertools
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw
from benchmarks.links import HOOKS, on_links
from benchmarks.sites.pace import steady_seconds
from thinwire.cli.advise_model import Cost, Setting
from thinwire.cli.advise_probes import DEFAULT, FP16, PLAIN, measure_costs

METHODS = PLAIN, FP16, DEFAULT, "lowrank:rank=16,bits=4"
HEADER = [
    "Workers",
    "Round trip, ms",
    "Mbit/s",
    "Parameters",
    "Plain",
    "fp16",
    "Default",
    "Rank 16",
]
_SLEEP = 0.03  # seconds, in place of a longer forward pass


def rows(results, mbit=150, widths=(192, 896)):
    """The formulas were worked out at 100 Mbit/s, with widths of 256 and 640."""
    for workers, round_trip in itertools.product((2, 3, 4), (0, 0.03, 0.15)):
        if (key := ("advice", workers, round_trip, mbit, *widths)) not in results:
            results[key] = on_links(
                "benchmarks.sites.advice:measure",
                widths,
                mbit=mbit,
                machines=workers,
                round_trip=round_trip,
            )
        for parameters, costs, seconds in results[key]:
            setting = Setting(parameters, seconds["no-op"], workers, mbit * 1e6, round_trip)
            errors = {m: setting.step_seconds(Cost(*costs[m])) / seconds[m] - 1 for m in METHODS}
            cells = (f"{1e3 * seconds[m]:.0f} ({errors[m]:+.0%})" for m in METHODS)
            yield workers, round(1e3 * round_trip), mbit, f"{parameters / 1e6:.2f}M", *cells


def measure(widths):
    """On each rank. Only the first times the codecs, as the ranks share cores."""
    for width in widths:
        parameters = 4 * width * (width + 1)
        seconds = {method: _step_seconds(width, method) for method in ("no-op", *METHODS)}
        if dist.get_rank() == 0:
            yield parameters, measure_costs(parameters, dist.get_world_size()), seconds
        dist.barrier()


def _step_seconds(width, method):
    torch.manual_seed(0)
    layers = (each for _ in range(4) for each in (nn.Linear(width, width), nn.Tanh()))
    model = DistributedDataParallel(nn.Sequential(*layers), init_sync=False)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    torch.manual_seed(dist.get_rank())
    if method in HOOKS:
        HOOKS[method](model)
    else:
        tw.register(model, None if method == DEFAULT else method)

    def step():
        optimizer.zero_grad()
        time.sleep(_SLEEP)
        (model(torch.randn(16, width)) * torch.randn(16, width)).sum().backward()
        optimizer.step()

    return steady_seconds(step, 14 if method == DEFAULT else 2, 0.5 if method == "no-op" else 1.5)
