"""The demo's results, as a table and as a picture."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rich import box
from rich.table import Column, Table

from thinwire.errors import ThinwireError

PLAIN, THINWIRE = "plain DDP", "thinwire"


class Progress(NamedTuple):
    """One run's totals after some steps. `loss` is the latest one, `fresh` if from this step."""

    name: str
    step: int
    seconds: float
    bytes_sent: int
    loss: float
    fresh: bool


def comparison(plain: Progress, thin: Progress, time_label: str) -> Table:
    """The two runs' final loss, bytes and time, side by side."""
    columns = (Column(name, justify="right") for name in (PLAIN, THINWIRE))
    table = Table("", *columns, Column(style="bold"), box=box.SIMPLE_HEAD)
    table.add_row(
        "Held-out loss",
        *(f"{run.loss:.3f}" for run in (plain, thin)),
        f"{thin.loss / plain.loss - 1:+z.1%}",
    )
    table.add_row(
        "Sent per rank",
        *(f"{run.bytes_sent / 1e6:.1f} MB" for run in (plain, thin)),
        _gain(plain.bytes_sent / thin.bytes_sent, "less", "more"),
    )
    table.add_row(
        time_label,
        *(f"{run.seconds:.1f} s" for run in (plain, thin)),
        _gain(plain.seconds / thin.seconds, "faster", "slower"),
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
    for name, colour in ((PLAIN, "#777777"), (THINWIRE, "#0b6fd6")):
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
