"""`thinwire advise`: will compression make this job faster?"""

import math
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
from thinwire.cli.advise_units import show_bytes, show_count, show_speed, show_time
from thinwire.errors import ThinwireError

# A smaller gain is lost in the error of the prediction.
_WORTHWHILE = 1.05
# The steps that Trickle needs differ by about this much between jobs.
_WORTH_MORE_STEPS = 1.3


def run_advise(
    parameters: int,
    step_time: float,
    workers: int,
    link: float | None,
    latency: float | None,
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
        (link, measured), rank = measure_link(), dist.get_rank()
        dist.destroy_process_group()
        if rank:
            return
        found = f"{show_speed(link)}, with a round trip of {show_time(measured)}"
        console.print(f"Measured the link between these ranks: {found}.")
        latency = measured if latency is None else latency
    on_host = torch.device(device).type == "cpu"
    setting = Setting(parameters, step_time, workers, link, latency or 0, on_host)
    away = "no latency (see --latency)" if latency is None else f"{show_time(latency)} round trip"
    console.print(
        f"{show_count(parameters)} parameters with float32 gradients, {show_time(step_time)} of "
        f"computing per step, {workers} workers, {show_speed(link)} each, {away}."
    )
    with console.status("Timing the codecs; their first use compiles them"):
        costs = measure_costs(parameters, workers, device, embedding)
    console.print(_predictions(setting, costs))
    console.print(verdict(setting, costs), style="bold")
    console.print("\nCodecs with fewer bits than the default can need more steps to the same loss.")
    if on_host:
        console.print("Coding was timed on this CPU. If you train on a GPU, pass --device cuda.")


def _predictions(setting: Setting, costs: Mapping[str, Cost]) -> Table:
    titles = ("Sent", "Step", "Speed-up", "Break-even")
    table = Table("", *(Column(title, justify="right") for title in titles), box=box.SIMPLE_HEAD)
    default = f"default ({default_for(setting.workers)})"
    labels = {PLAIN: "plain DDP", FP16: "PyTorch's fp16 hook", DEFAULT: default}
    plain = setting.step_seconds(costs[PLAIN])
    for name, cost in costs.items():
        step = setting.step_seconds(cost)
        even = setting.break_even(cost, costs[PLAIN])
        against_plain = f"{plain / step:.2f}x", show_speed(even) if even < math.inf else "none"
        table.add_row(
            labels.get(name, name),
            show_bytes(setting.payload_bytes(cost)),
            show_time(step),
            *(() if name == PLAIN else against_plain),
        )
    return table


def verdict(setting: Setting, costs: Mapping[str, Cost]) -> str:
    """Whether to use the default codec or Trickle, in a few sentences."""
    plain, fp16, default = (setting.step_seconds(costs[name]) for name in (PLAIN, FP16, DEFAULT))
    even = setting.break_even(costs[DEFAULT], costs[PLAIN])
    limit = f" below {show_speed(even)}" if even < math.inf else " with this latency"
    if plain / default >= _WORTHWHILE:
        answer = (
            f"Compression will help: tw.register(model) makes a step {plain / default:.2f}x as "
            f"fast, and gains on any link{limit}."
        )
    elif plain / setting.compute_seconds < _WORTHWHILE:
        share = 1 - setting.compute_seconds / plain
        answer = f"Compression will not help: waiting for the link is {share:.1%} of a step."
    else:
        answer = (
            "Compression with the default codec will not help: coding takes about as long as the "
            f"traffic that it saves, or longer. It gains only on links{limit}."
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
