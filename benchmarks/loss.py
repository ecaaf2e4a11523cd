"""Final held-out loss against plain DDP at equal steps, through the real hook in real processes."""

import argparse
import itertools
import statistics
from pathlib import Path

from benchmarks.methods import DEFAULT, PLAIN
from benchmarks.runs import ALL_JOBS, Results
from benchmarks.timing import print_table, verdict


def rows(results, name, ranks, codecs, seeds):
    plain = [run["loss"] for run in results.runs(name, PLAIN, seeds, ranks=ranks)]
    for codec in dict.fromkeys([PLAIN, *codecs]):
        runs = results.runs(name, codec, seeds, ranks=ranks)
        losses = [run["loss"] for run in runs]
        changes = [100 * (loss / base - 1) for loss, base in zip(losses, plain, strict=True)]
        change = statistics.fmean(changes)
        against_plain = (
            f"{statistics.fmean(run['saving'] for run in runs):.1f}x",
            ", ".join(f"{each:+.2f}" for each in changes),
            f"{change:+.2f}",
            verdict(change, at_most=1),
        )
        loss = f"{statistics.fmean(losses):.4f}"
        yield name, codec, loss, *([""] * 4 if codec == PLAIN else against_plain)


def main(arguments=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("codecs", nargs="*", default=[DEFAULT], help="such as rotated:bits=2")
    parser.add_argument("--jobs", nargs="+", choices=ALL_JOBS, default=list(ALL_JOBS))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--log", type=Path, help="append each run here; skip those already here")
    options = parser.parse_args(arguments)
    results, seeds = Results(options.log), range(options.seeds)
    compared = dict.fromkeys([PLAIN, *options.codecs])
    results.of(list(itertools.product(options.jobs, compared, seeds)), ranks=options.ranks)
    print_table(
        f"Held-out loss on {options.ranks} ranks",
        ["Job", "Codec", "Loss", "Fewer bytes", "Change by seed, %", "Mean change, %", "Target"],
        (
            row
            for name in options.jobs
            for row in rows(results, name, options.ranks, options.codecs, seeds)
        ),
    )


if __name__ == "__main__":
    main(None)
