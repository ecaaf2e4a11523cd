"""Timing calls that only queue their work."""

import time
from typing import NamedTuple

import torch

from thinwire._kernels import devices

_CYCLES_PER_SECOND = 2e9  # no GPU's clock is much faster


class Times(NamedTuple):
    call: float  # seconds per call, back to back: the host's or the GPU's, whichever is slower
    gpu: float  # the GPU's alone, when all calls are queued before it starts


def setting():
    """Describe the machine, or end the run if its GPU cannot be measured."""
    if not (torch.cuda.is_available() and devices.has_kernels(torch.device("cuda"))):
        raise SystemExit("The kernels cannot run on a GPU here, so nothing was measured.")
    import triton

    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"


def _once(call, repeats):
    torch.cuda.synchronize()
    began = time.perf_counter()
    for number in range(repeats):
        call(number)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - began

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))
    start.record()
    for number in range(repeats):
        call(number)
    end.record()
    end.synchronize()
    return seconds / repeats, start.elapsed_time(end) / 1e3 / repeats


def best_times(calls, repeats, rounds=3):
    """The best `Times` of each named function, which is passed a running number. All take turns."""
    runs = [{name: _once(call, repeats) for name, call in calls.items()} for _ in range(rounds)]
    return {name: Times(*map(min, *(run[name] for run in runs))) for name in calls}
