"""The time to plain DDP's final loss on slow links: PyTorch's hooks against thinwire."""

import argparse
import math
import os
from pathlib import Path

from benchmarks import search
from benchmarks.jobs import JOBS
from benchmarks.methods import AUTO, DEFAULT, FP16, NO_OP, PLAIN
from benchmarks.runs import Results
from benchmarks.study import Study, step_times
from benchmarks.time_to_loss_chart import link_name, save_chart
from benchmarks.timing import print_table, verdict
from thinwire.cli.advise_model import Cost, Setting

# Tried beside the default. One with a rank also stands for half and twice that rank.
RECIPES = ["lowrank:rank=4", "lowrank:rank=16", "rotated:bits=2", "rotated:bits=1,ef=vanilla"]

COMPARED_JOBS = ["text", "images", "ratings", "fine-tuning", "autoencoder"]
# By Mbit/s: how many times less time thinwire should add.
PER_STEP_TARGETS = {100: 7, 1000: 4, 10_000: 1}
TO_LOSS_TARGETS = {100: 2, 1000: 2, 10_000: 1}


def gain(theirs, ours):
    """How many times less time we add. On a fast link, noise can make either negative."""
    if ours > 0:
        return max(theirs, 0) / ours
    return math.inf if ours <= theirs else 0.0


def per_step_row(study):
    base = study.step[NO_OP]
    added = [study.step[method] - base for method in (PLAIN, FP16, DEFAULT)]
    ratio = gain(*added[1:])
    return (
        *(f"{each * 1e3:.2f}" for each in (base, *added)),
        study.bits_per_value(DEFAULT),
        f"{study.gap(DEFAULT, 1, search.SEEDS):+.2%}",
        ratio,
        verdict(ratio, at_least=PER_STEP_TARGETS[study.mbit]),
    )


def to_loss_row(study):
    theirs, ours = study.best_of_pytorch, study.recipes[0]
    added = [each.seconds - study.no_traffic for each in (theirs, ours)]
    ratio = gain(*added) if ours.reached else 0.0
    return (
        f"{study.no_traffic:.2f}",
        described(theirs),
        f"{added[0]:.2f}",
        described(ours),
        f"{added[1]:.2f}",
        study.bits_per_value(ours.method),
        ratio,
        verdict(ratio, at_least=TO_LOSS_TARGETS[study.mbit]),
    )


def described(outcome):
    steps = f"{outcome.stretch:.2f}x steps" if outcome.reached else "not reached"
    return f"{outcome.method} ({steps})"


def bars(study):
    return {
        "plain DDP": study.plain,
        "fp16 hook": study.fp16,
        "PowerSGD, best rank": study.powersgd[0],
        "thinwire, default": study.default,
        "thinwire, best recipe": study.recipes[0],
    }


def times_row(study):
    """The last cell lists methods that a schedule longer than any tried might yet make fastest."""

    def shown(outcome):
        return f"{'' if outcome.reached else '> '}{outcome.seconds:.1f}"

    undecided = (
        f"{each.method} {shown(each)}"
        for found, best in (
            (study.powersgd, study.best_of_pytorch),
            (study.recipes, study.recipes[0]),
        )
        for each in found
        if not each.reached and each.seconds < best.seconds
    )
    return *map(shown, bars(study).values()), "; ".join(undecided)


def advice_row(study):
    setting = Setting(study.timing["parameters"], study.step[NO_OP], 2, study.mbit * 1e6)
    costs = {name: Cost(*cost) for name, cost in study.timing["costs"].items()}
    predicted = {method: setting.step_seconds(costs[method]) for method in (PLAIN, FP16, DEFAULT)}
    errors = {method: 100 * (each / study.step[method] - 1) for method, each in predicted.items()}
    return (
        *(f"{predicted[method] * 1e3:.1f} ({error:+.0f}%)" for method, error in errors.items()),
        verdict(max(map(abs, errors.values())), at_most=20),
    )


def auto_row(results, name):
    step = step_times(results, name, None, [NO_OP, PLAIN, AUTO])["seconds"]
    slower = 100 * (step[AUTO] / step[PLAIN] - 1)
    times = (f"{step[method] * 1e3:.2f}" for method in (PLAIN, AUTO))
    return name, *times, f"{slower:+.1f}", verdict(slower, at_most=3)


def print_results(studies):
    def table(title, header, row):
        rows = ((link_name(study.mbit), study.name, *row(study)) for study in studies)
        print_table(title, ["Link", "Job", *header], rows)

    table(
        "The default against the fp16 hook: milliseconds added to a step",
        ["No-op step", "Plain", "fp16", "Default", "Bits", "Loss", "Times less", "Target"],
        per_step_row,
    )
    table(
        "The best recipe against PyTorch's best: seconds added on the way to plain DDP's loss",
        ["No traffic", "PyTorch", "Added", "thinwire", "Added", "Bits", "Times less", "Target"],
        to_loss_row,
    )
    table("Seconds to plain DDP's loss", [*bars(studies[0]), "Undecided"], times_row)
    table(
        "Milliseconds per step as `thinwire advise` predicts them, and the error",
        ["Plain", "fp16", "Default", "Target"],
        advice_row,
    )


def fetch(jobs):
    """Download what the jobs need: a rank behind a shaped link reaches only its peer."""
    for name in jobs:
        JOBS[name][0]().model()
    os.environ["HF_HUB_OFFLINE"] = "1"


def main(arguments=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=RECIPES, help="such as rotated:bits=2")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=COMPARED_JOBS)
    links = list(PER_STEP_TARGETS)
    parser.add_argument("--mbit", nargs="+", type=int, choices=links, default=links)
    parser.add_argument("--log", type=Path, help="append each run here; skip those already here")
    parser.add_argument("--picture", type=Path, default="docs/time-to-loss.png")
    options = parser.parse_args(arguments)
    fetch(options.jobs)
    results, recipes = Results(options.log), [DEFAULT, *options.recipes]
    studies = [
        Study(results, name, mbit, recipes) for mbit in options.mbit for name in options.jobs
    ]
    print_results(studies)
    print_table(
        'Milliseconds per step of "auto" on an unshaped link',
        ["Job", "Plain", "auto", "Slower, %", "Target"],
        (auto_row(results, name) for name in options.jobs),
    )
    panels = {(study.mbit, study.name): (study.no_traffic, bars(study)) for study in studies}
    save_chart(panels, options.picture)


if __name__ == "__main__":
    main(None)
