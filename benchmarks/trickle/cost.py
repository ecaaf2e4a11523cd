"""Trickle's own work in the real training of a 4.8M-parameter transformer, on two ranks."""

import time

from torch.nn.parallel import DistributedDataParallel

import thinwire as tw
from benchmarks.ddp import MODELS
from benchmarks.links import on_links
from thinwire.harness.text_job import text_job
from thinwire.harness.training_loop import TrainingLoop

_SETTLING_STEPS, _TIMED_STEPS = 40, 40


def rows():
    for mbit in (1, 10, 100):
        [row] = on_links("benchmarks.trickle.cost:train", mbit=mbit)
        yield f"{mbit} Mbit/s", *row


def train():
    """On each rank. The weights start alike, which DDP would take minutes to make sure of."""
    job = text_job(*MODELS["transformer"], learning_rate=1e-3)
    training = TrainingLoop(job, 1000, 0, lambda m: DistributedDataParallel(m, init_sync=False))
    hook = tw.register(training.model, "trickle")
    for steps in (_SETTLING_STEPS, _TIMED_STEPS):
        before, began = hook.stats(), time.perf_counter()
        for _ in range(steps):
            training.step()
    seconds, after = time.perf_counter() - began, hook.stats()
    working, waiting, sent, plain = (
        after[key] - before[key]
        for key in ("coding_seconds", "waiting_seconds", "bytes_sent", "bytes_plain")
    )
    hook.sync()
    computing = seconds - working - waiting
    shares = 100 * working / computing, 100 * waiting / computing
    yield 1e3 * computing / steps, after["every"], plain / sent, *shares
