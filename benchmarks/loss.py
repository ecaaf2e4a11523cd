"""Final held-out loss against plain DDP at equal steps, through the real hook in real processes."""

import argparse
import dataclasses
import json
import statistics
from pathlib import Path

import thinwire as tw
from benchmarks.jobs import JOBS
from benchmarks.timing import print_table, verdict
from thinwire.cli.network import this_machine
from thinwire.cli.ranks import run_ranks
from thinwire.cli.training import Training

PLAIN, DEFAULT = "plain", "default"


def train(name, runs):
    """On each rank: train job `name` once for each codec and seed."""
    make, steps = JOBS[name]
    job = make()
    for codec, seed in runs:
        # Such a codec brings its own momentum, in place of the optimizer's.
        momentum = 0.0 if "nesterov" in codec.lower() else job.momentum
        training = Training(dataclasses.replace(job, momentum=momentum), steps, seed)
        hook = None
        if codec != PLAIN:
            chosen = None if codec == DEFAULT else codec
            hook = tw.register(training.model, chosen, optimizer=training.optimizer)
        for _ in range(steps):
            training.step()
        saving = hook.stats()["bytes_plain"] / hook.stats()["bytes_sent"] if hook else 1.0
        yield codec, seed, {"loss": training.held_out_loss(), "saving": saving}


class Results:
    """Finished runs. With a log file they outlast the process, so long studies can resume."""

    def __init__(self, log):
        self._log = log
        lines = log.read_text().splitlines() if log and log.exists() else []
        self._known = {tuple(key): result for key, result in map(json.loads, lines)}

    def get(self, name, ranks, codec, seeds):
        """One result per seed, trained now unless it is known."""
        runs = [(codec, seed) for seed in seeds if (name, ranks, codec, seed) not in self._known]
        if runs:
            with run_ranks([this_machine()] * ranks, "benchmarks.loss:train", name, runs) as done:
                for *run, result in done:
                    self._add((name, ranks, *run), result)
        return [self._known[name, ranks, codec, seed] for seed in seeds]

    def _add(self, key, result):
        self._known[key] = result
        if self._log:
            with self._log.open("a") as log:
                print(json.dumps([key, result]), file=log)


def rows(results, name, ranks, codecs, seeds):
    plain = [run["loss"] for run in results.get(name, ranks, PLAIN, seeds)]
    for codec in dict.fromkeys([PLAIN, *codecs]):
        runs = results.get(name, ranks, codec, seeds)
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
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--log", type=Path, help="append each run here; skip those already here")
    options = parser.parse_args(arguments)
    results, seeds = Results(options.log), range(options.seeds)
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
