"""The picture of `time_to_loss`: a panel of bars for each link and job."""

from matplotlib.figure import Figure

_COLOURS = ["#b4b9c0", "#8b929c", "#5d6570", "#62a8f0", "#0b6fd6"]
_INK = "#24292f"


def link_name(mbit):
    return f"{mbit / 1000:g} Gbit/s" if mbit >= 1000 else f"{mbit} Mbit/s"


def save_chart(panels, path):
    """`panels` maps (Mbit/s, job) to the seconds without traffic, and outcomes by label."""
    links, jobs = (list(dict.fromkeys(each)) for each in zip(*panels, strict=True))
    size = (max(2.2 + 1.8 * len(jobs), 8), 1.1 + 1.5 * len(links))
    figure = Figure(figsize=size, dpi=140, layout="constrained")
    figure.get_layout_engine().set(hspace=0.1)
    grid = figure.subplots(len(links), len(jobs), sharey=True, squeeze=False)
    for (mbit, job), panel in panels.items():
        _draw(grid[links.index(mbit), jobs.index(job)], *panel)
    grid[0, 0].invert_yaxis()
    for axes, job in zip(grid[0], jobs, strict=True):
        axes.set_title(job.capitalize(), loc="left", fontsize=11, color=_INK, weight="bold")
    for axes, mbit in zip(grid[:, 0], links, strict=True):
        axes.set_ylabel(link_name(mbit), fontsize=11, color=_INK, weight="bold", labelpad=10)
    figure.suptitle("Seconds to plain DDP's final loss, on 2 ranks", fontsize=14, color=_INK)
    figure.supxlabel(
        "Dotted line: a run with no traffic.   Hollow bar: a lower bound.   "
        "Each panel has its own scale.",
        fontsize=9,
        color=_COLOURS[2],
    )
    figure.savefig(path)


def _draw(axes, no_traffic, outcomes):
    found = outcomes.values()
    bars = axes.barh(
        list(outcomes),
        [each.seconds for each in found],
        height=0.72,
        color=[c if each.reached else "white" for c, each in zip(_COLOURS, found, strict=True)],
        edgecolor=_COLOURS,
    )
    labels = [
        f"{'' if each.reached else '> '}{each.seconds:.{int(each.seconds < 100)}f}"
        for each in found
    ]
    axes.bar_label(bars, labels, padding=3, fontsize=9, color=_INK)
    axes.axvline(no_traffic, color=_INK, linewidth=0.9, linestyle=":")
    axes.set(xlim=(0, 1.35 * max(each.seconds for each in found)), xticks=[])
    axes.tick_params(length=0, labelsize=9, labelcolor=_INK)
    axes.spines[:].set_visible(False)
