"""Time to plain DDP's loss, as a multiple of the time with no traffic. It takes about two hours."""

import argparse
import itertools
import math
from pathlib import Path

from benchmarks.runs import Results
from benchmarks.timing import print_table
from benchmarks.trickle import cost
from benchmarks.trickle.diloco import ROUND_TRIP
from benchmarks.trickle.step_time import on_link
from benchmarks.trickle.steps import ALONE, LONGEST, ask

# Trickle's constants were chosen on the first four.
JOBS = ("text", "images", "fine-tuning", "muon", "lstm", "diffusion")
SLOWNESS = (10, 100, 1000)
ACCUMULATION = 8


def shown(multiple, least=LONGEST):
    return f"{multiple:.2f}" if math.isfinite(multiple) else f"over {least:.0f}"


def row(results, name, machines, slowness):
    link = on_link(results, name, machines, slowness)
    trickle = f"trickle:bits={link['bits']},every={link['every']}"
    stretch = ask(results, name, machines, "stretch", trickle)
    unsynced, synced = ask(results, name, machines, "gaps", trickle)
    _, diloco, _ = ask(results, name, machines, "best_diloco", slowness)
    waiting = 1 + (slowness + ROUND_TRIP) / ACCUMULATION
    return (
        *(name, machines, slowness, f"{link['saving']:.0f}x", link["every"]),
        *(f"{synced:+.1%}", f"{unsynced:+.1%}", shown(stretch), shown(link["multiple"])),
        *(shown(stretch * link["multiple"]), shown(diloco)),
        shown(ask(results, name, machines, "stretch", ALONE)),
        shown(waiting * ask(results, name, 2, "stretch", ACCUMULATION), waiting * LONGEST),
    )


def many_machines(results, name="text"):
    """At the bits that a link would carry, as so many ranks cannot be timed on two cores."""
    for machines, (slowness, every) in itertools.product((8, 16), [(100, 5), (1000, 12)]):
        bits = 0.8 * 64 * (machines - 1) / machines / slowness
        methods = f"trickle:bits={bits:.3g},every={every}", ALONE
        gaps = (ask(results, name, machines, "gaps", method)[1] for method in methods)
        yield machines, slowness, *(f"{gap:+.1%}" for gap in gaps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--log", type=Path, help="append each run here; skip those already here")
    options = parser.parse_args()
    results = Results(options.log)
    print_table(
        "Time to plain DDP's loss",
        [
            *("Job", "Machines", "Slowness", "Fewer bytes", "Every", "Loss", "Without sync"),
            *("Steps", "Step time", "Trickle", "DiLoCo", "Alone", "Accumulating"),
        ],
        (row(results, *cell) for cell in itertools.product(options.jobs, (2, 4), SLOWNESS)),
    )
    print_table(
        "Loss at equal steps on the text job",
        ["Machines", "Slowness", "Trickle", "Alone"],
        many_machines(results),
    )
    print_table(
        "Trickle's own work",
        ["Link", "Step, ms", "Every", "Fewer bytes", "Work, %", "Waiting, %"],
        cost.rows(),
    )


if __name__ == "__main__":
    main()
