"""Whole training runs in real processes, and a log that lets a long study resume."""

import functools
import json
import os
from unittest import mock

from benchmarks import methods
from benchmarks.jobs import JOBS
from benchmarks.links import on_links
from benchmarks.quick_jobs import QUICK_JOBS
from thinwire.harness.network import this_machine
from thinwire.harness.ranks import run_ranks

ALL_JOBS = JOBS | QUICK_JOBS


def train(runs):
    """On each rank: train once for each job, method, seed and length of the schedule."""
    job_of = functools.lru_cache(maxsize=1)(lambda name: ALL_JOBS[name][0]())
    for name, method, seed, stretch in runs:
        steps = round(ALL_JOBS[name][1] * stretch)
        training, hook = methods.start(job_of(name), method, steps, seed)
        for _ in range(steps):
            training.step()
        yield {"loss": training.held_out_loss(), "saving": methods.saving(method, hook)}


class Results(dict):
    """Finished measurements by key. With a log file they outlast the process."""

    def __init__(self, log):
        lines = log.read_text().splitlines() if log and log.exists() else []
        super().__init__((tuple(key), result) for key, result in map(json.loads, lines))
        self._log = log

    def __setitem__(self, key, result):
        super().__setitem__(key, result)
        if self._log:
            with self._log.open("a") as log:
                print(json.dumps([key, result]), file=log)

    def runs(self, name, method, seeds, **setting):
        """One result per seed, trained now unless it is known."""
        return self.of([(name, method, seed) for seed in seeds], **setting)

    def of(self, runs, *, ranks=2, stretch=1, mbit=None):
        """The result of each job, method and seed, from one launch. `mbit` shapes the links."""
        variation = () if (stretch, mbit) == (1, None) else (stretch, mbit)
        keys = {run: (run[0], ranks, *run[1:], *variation) for run in runs}
        if missing := [run for run in runs if keys[run] not in self]:
            stretched = [(*run, stretch) for run in missing]
            results = launch("benchmarks.runs:train", stretched, ranks=ranks, mbit=mbit)
            for run, result in zip(missing, results, strict=True):
                self[keys[run]] = result
        return [self[key] for key in keys.values()]


def launch(*call, ranks=2, mbit=None, round_trip=0):
    """What rank 0 yields, on shaped links or else over loopback."""
    if mbit:
        # These ranks reach only each other, and would spend minutes trying to reach the hub.
        with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
            yield from on_links(*call, mbit=mbit, machines=ranks, round_trip=round_trip)
    else:
        with run_ranks([this_machine()] * ranks, *call) as results:
            yield from results
