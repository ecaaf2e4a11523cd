"""`thinwire advise`: will compression make this job faster?"""

import functools
from collections.abc import Mapping

import torch
import torch.distributed as dist
from rich import box
from rich.console import Console
from rich.table import Column, Table

from thinwire.cli.advise_model import Cost, Embedding, Setting
from thinwire.cli.advise_probes import (
    DEFAULT,
    FP16,
    PLAIN,
    default_for,
    measure_costs,
    measure_link,
)
from thinwire.cli.advise_units import show
from thinwire.errors import ThinwireError

# A smaller gain is lost in the error of the prediction.
_WORTHWHILE = 1.05
# The steps that Trickle needs differ by about this much between jobs.
_WORTH_MORE_STEPS = 1.3

_count = functools.partial(show, units={"k": 1e3, "M": 1e6, "B": 1e9, "T": 1e12})
_time = functools.partial(show, units={" ms": 1e-3, " s": 1})
_bytes = functools.partial(show, units={" kB": 1e3, " MB": 1e6, " GB": 1e9, " TB": 1e12})
_speed = functools.partial(show, units={" kbit/s": 1e3, " Mbit/s": 1e6, " Gbit/s": 1e9})


def run_advise(
    parameters: int,
    step_time: float,
    workers: int,
    link: float | None,
    device: str,
    embedding: Embedding | None,
) -> None:
    """Print the predictions. Without `link`, torchrun's ranks measure it, and one prints."""
    try:
        torch.zeros(1, device=device).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ThinwireError(f"cannot use the device {device!r}: {error}") from None
    console = Console(markup=False, highlight=False)
    if link is None:
        dist.init_process_group("gloo")
        link, rank = measure_link(), dist.get_rank()
        dist.destroy_process_group()
        if rank:
            return
        console.print(f"Measured the link between these ranks: {_speed(link)}.")
    setting = Setting(parameters, step_time, workers, link)
    console.print(
        f"{_count(parameters)} parameters with float32 gradients, {_time(step_time)} of computing "
        f"per step, {workers} workers, {_speed(link)} each."
    )
    with console.status("Timing the codecs; their first use compiles them"):
        costs = measure_costs(parameters, workers, device, embedding)
    console.print(_predictions(setting, costs))
    console.print(verdict(setting, costs), style="bold")
    console.print("\nCodecs with fewer bits than the default can need more steps to the same loss.")
    if torch.device(device).type == "cpu":
        console.print("Coding was timed on this CPU. If you train on a GPU, pass --device cuda.")


def _predictions(setting: Setting, costs: Mapping[str, Cost]) -> Table:
    titles = ("Sent", "Step", "Speed-up", "Break-even")
    table = Table("", *(Column(title, justify="right") for title in titles), box=box.SIMPLE_HEAD)
    default = f"default ({default_for(setting.workers)})"
    labels = {PLAIN: "plain DDP", FP16: "PyTorch's fp16 hook", DEFAULT: default}
    plain = setting.step_seconds(costs[PLAIN])
    for name, cost in costs.items():
        step = setting.step_seconds(cost)
        against_plain = f"{plain / step:.2f}x", _speed(setting.break_even(cost, costs[PLAIN]))
        table.add_row(
            labels.get(name, name),
            _bytes(setting.payload_bytes(cost)),
            _time(step),
            *(() if name == PLAIN else against_plain),
        )
    return table


def verdict(setting: Setting, costs: Mapping[str, Cost]) -> str:
    """Whether to use the default codec or Trickle, in a few sentences."""
    plain, fp16, default = (setting.step_seconds(costs[name]) for name in (PLAIN, FP16, DEFAULT))
    limit = _speed(setting.break_even(costs[DEFAULT], costs[PLAIN]))
    if plain / default >= _WORTHWHILE:
        answer = (
            f"Compression will help: tw.register(model) makes a step {plain / default:.2f}x as "
            f"fast, and gains on any link below {limit}."
        )
    elif plain / setting.compute_seconds < _WORTHWHILE:
        share = 1 - setting.compute_seconds / plain
        answer = f"Compression will not help: waiting for the link is {share:.1%} of a step."
    else:
        answer = (
            "Compression with the default codec will not help: coding takes about as long as the "
            f"traffic that it saves, or longer. It breaks even at {limit}."
        )
    if min(plain, default) / fp16 >= _WORTHWHILE:
        answer += f" PyTorch's fp16 hook is the better choice here, at {plain / fp16:.2f}x."
    return answer + _on_trickle(setting, min(plain, fp16, default))


def _on_trickle(setting: Setting, best_step: float) -> str:
    """Nothing, unless it should reach the loss clearly sooner than exchanging gradients."""
    multiple = setting.trickle_multiple()
    gain = best_step / (multiple * setting.compute_seconds)
    if gain < _WORTH_MORE_STEPS:
        return ""
    return (
        ' Choose tw.register(model, "trickle"), which never waits for the link. Plain DDP\'s '
        f"traffic takes {setting.slowness:,.0f} times as long as the computing here. Trickle needs "
        f"more steps, and roughly {multiple:.1f}x the time of a perfect link. It still reaches the "
        f"loss about {gain:,.1f}x as soon as the best of plain DDP, fp16 and the default."
    )
