"""`thinwire demo`: sets up the link, follows the two ranks, and shows what they found."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import rich.progress
from rich.console import Console

from thinwire import extras
from thinwire.cli.results import RUNNERS, TRICKLE, Progress, comparison, save_chart
from thinwire.harness.network import ShapingError, shaped_machines, this_machine
from thinwire.harness.ranks import run_ranks


def run_demo(steps: int, mbit: int, codec: str | None, picture: Path) -> None:
    """Train with plain DDP, with thinwire and with Trickle, and print the three side by side."""
    console = Console(markup=False, highlight=False)
    console.print(
        "Two processes train a small transformer on Python's language reference,\n"
        f"for {steps} steps with plain DDP, then with tw.register(model),\n"
        'and then with tw.register(model, "trickle").\n'
    )
    with ExitStack() as stack:
        try:
            machines, shaped = stack.enter_context(shaped_machines(2, mbit)), True
            console.print(
                f"Each has a real {mbit} Mbit/s link in a private network namespace.\n"
                "Times are measured, and bytes are the kernel's count.\n"
            )
        except ShapingError as error:
            machines, shaped = [this_machine()] * 2, False
            console.print(
                f"No slow link can be built here ({error}).\n"
                "Times are computed, not measured: the measured time without a slow link,\n"
                f"plus the time that the gradients' bytes would take at {mbit} Mbit/s.\n"
                "Trickle sends while it computes, so it gets the longer of the two.\n",
                style="yellow",
            )
        reports = stack.enter_context(
            run_ranks(machines, "thinwire.cli.race:race", steps, codec, shaped)
        )
        if not shaped:
            reports = (_with_link_time(report, mbit) for report in reports)
        runs = _follow(reports, steps, console)

    time_label = "Training time" if shaped else "Training time (computed)"
    console.print(comparison([run[-1] for run in runs.values()], time_label))
    if not extras.is_installed("matplotlib"):
        console.print(extras.advice("matplotlib", "A chart of loss against time"), soft_wrap=True)
    else:
        save_chart(runs, f"The same {steps} steps over a {mbit} Mbit/s link", time_label, picture)
        console.print(f"Chart of loss against time: {picture}", soft_wrap=True)


def _with_link_time(report: Progress, mbit: int) -> Progress:
    traffic = report.bytes_sent * 8 / (mbit * 1e6)
    is_hidden = report.name == TRICKLE
    return report._replace(
        seconds=max(report.seconds, traffic) if is_hidden else report.seconds + traffic
    )


def _follow(reports: Iterable[Progress], steps: int, console: Console) -> dict[str, list[Progress]]:
    """Show progress bars; return the reports with a fresh loss, by run."""
    runs: dict[str, list[Progress]] = {name: [] for name in RUNNERS}
    with rich.progress.Progress(
        "{task.description}",
        rich.progress.BarColumn(bar_width=30),
        "{task.fields[status]}",
        console=console,
        refresh_per_second=5,
    ) as bars:
        starting = bars.add_task("starting", total=None, status="the first run compiles kernels")
        tasks = {name: bars.add_task(name, total=steps, status="") for name in runs}
        for report in reports:
            if report.fresh:
                runs[report.name].append(report)
            status = f"step {report.step}/{steps}, loss {report.loss:.3f}"
            bars.update(starting, visible=False)
            bars.update(tasks[report.name], completed=report.step, status=status)
    return runs
