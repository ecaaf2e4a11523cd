"""The demo's results, as a table and as a picture."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rich import box
from rich.table import Column, Table

from thinwire.errors import ThinwireError

PLAIN, THINWIRE, TRICKLE = RUNNERS = "plain DDP", "thinwire", "Trickle"


class Progress(NamedTuple):
    """One run's totals after some steps. `loss` is the latest one, `fresh` if from this step."""

    name: str
    step: int
    seconds: float
    bytes_sent: int
    loss: float
    fresh: bool


def comparison(results: Sequence[Progress], time_label: str) -> Table:
    """The runs' final loss, bytes and time side by side, each against the first."""
    plain, *others = results
    columns = (Column(run.name, justify="right") for run in results)
    table = Table("", *columns, box=box.SIMPLE_HEAD)

    def add(label: str, figures: Iterable[str], gains: Iterable[str]) -> None:
        table.add_row(label, *figures)
        table.add_row("", "", *gains, style="bold")

    add(
        "Held-out loss",
        (f"{run.loss:.3f}" for run in results),
        (f"{run.loss / plain.loss - 1:+z.1%}" for run in others),
    )
    add(
        "Sent per rank",
        (f"{run.bytes_sent / 1e6:.1f} MB" for run in results),
        (_gain(plain.bytes_sent / run.bytes_sent, "less", "more") for run in others),
    )
    add(
        time_label,
        (f"{run.seconds:.1f} s" for run in results),
        (_gain(plain.seconds / run.seconds, "faster", "slower") for run in others),
    )
    return table


def _gain(ratio: float, better: str, worse: str) -> str:
    return f"{ratio:.1f}x {better}" if ratio >= 1 else f"{1 / ratio:.1f}x {worse}"


def save_chart(
    runs: Mapping[str, Sequence[Progress]], title: str, time_label: str, path: Path
) -> None:
    """Draw each run's loss against time."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    for name, colour in zip(RUNNERS, ("#777777", "#0b6fd6", "#d9730d"), strict=True):
        run, last = runs[name], runs[name][-1]
        axes.plot(
            [point.seconds for point in run],
            [point.loss for point in run],
            color=colour,
            linewidth=2,
            marker="o",
            markevery=[-1],
            label=f"{name}: loss {last.loss:.3f} after {last.seconds:.1f} s",
        )
    axes.set(title=title, xlabel=f"{time_label}, seconds", ylabel="Held-out loss")
    axes.set_xlim(left=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise ThinwireError(f"cannot save the chart as {path}: {error}") from error
