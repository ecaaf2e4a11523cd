"""How long a user waits: for the import, for help, and for the first training step."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from benchmarks.timing import print_table, verdict
from thinwire.harness.network import this_machine
from thinwire.harness.ranks import run_ranks

ROUNDS = 3
CODECS = [None, "onebit:ef=vanilla"]


def command_row(label, *command):
    """The best time of a whole process, Python's own start included."""
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        times.append(time.perf_counter() - start)
    return label, min(times), verdict(min(times), at_most=0.5)


def time_first_step(codec):
    """On each rank: the seconds from `tw.register` to the end of step one, and of step two."""
    import torch.distributed as dist

    import thinwire as tw
    from thinwire.harness.text_job import text_job
    from thinwire.harness.training_loop import TrainingLoop

    assert "numba" not in sys.modules  # importing it is part of the wait
    training = TrainingLoop(text_job(width=96, layers=2, batch=32), steps=10)
    dist.barrier()
    start = time.perf_counter()
    tw.register(training.model, codec, optimizer=training.optimizers)
    training.step()
    first = time.perf_counter()
    training.step()
    yield first - start, time.perf_counter() - first


def step_row(codec, cache, target):
    with run_ranks([this_machine()] * 2, "benchmarks.startup:time_first_step", codec) as results:
        [(first, second)] = results
    return codec or "default", cache, first, verdict(first, at_most=target), second


def step_rows():
    for codec in CODECS:
        with (
            tempfile.TemporaryDirectory() as cache,
            mock.patch.dict(os.environ, NUMBA_CACHE_DIR=cache),
        ):
            yield step_row(codec, "empty", 10)
            yield step_row(codec, "warm", 1)


def main():
    commands = [
        command_row("`import thinwire`", sys.executable, "-c", "import thinwire"),
        command_row("`thinwire --help`", Path(sys.executable).with_name("thinwire"), "--help"),
    ]
    print_table("A fresh process", ("Command", "Seconds", "Target"), commands)
    header = ("Codec", "Compile cache", "First step, s", "Target", "Second step, s")
    print_table("From tw.register on, with two ranks", header, step_rows())


if __name__ == "__main__":
    main()
