"""Round trips in a step, from the time of steps that have almost nothing to compute or send."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw
from benchmarks.links import HOOKS, on_links
from benchmarks.sites.pace import steady_seconds

_UNUSED, _MANY = {"find_unused_parameters": True}, {"bucket_cap_mb": 0.003}
CASES = {
    "plain DDP": ("plain", False, {}),
    "plain DDP, BatchNorm and unused parameters": ("plain", True, _UNUSED),
    "default": (None, False, {}),
    "default, BatchNorm": (None, True, {}),
    "default, unused parameters": (None, False, _UNUSED),
    "default, both, 12 buckets": (None, True, _UNUSED | _MANY),
    "LowRank(4), 12 buckets": ("lowrank:rank=4", False, _MANY),
}
HEADER = ["Round trips per step", "2 machines", "3 machines"]
_ROUND_TRIP = 0.2


def rows(results):
    for machines in (2, 3):
        if (key := ("round trips", machines)) not in results:
            call = "benchmarks.sites.round_trips:measure"
            results[key] = on_links(call, mbit=100, machines=machines, round_trip=_ROUND_TRIP)
    found = [[f"{each:.2f}" for each in results["round trips", n]] for n in (2, 3)]
    return zip(CASES, *found, strict=True)


def measure():
    for codec, has_buffers, options in CASES.values():
        yield _seconds(codec, has_buffers, options) / _ROUND_TRIP


def _seconds(codec, has_buffers, options):
    torch.manual_seed(0)
    layers = [nn.Linear(32, 32, bias=False) for _ in range(12)] + [nn.BatchNorm1d(32)] * has_buffers
    model = DistributedDataParallel(nn.Sequential(*layers), init_sync=False, **options)
    if codec not in HOOKS:
        tw.register(model, codec)

    def step():
        model.zero_grad()
        model(torch.randn(8, 32)).sum().backward()

    return steady_seconds(step, 16, least_steps=16)  # the default first loads its kernels
