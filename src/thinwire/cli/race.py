"""What each rank of the demo does: the same run with plain DDP, thinwire and Trickle."""

import time
from collections.abc import Iterator

import torch.distributed as dist

import thinwire as tw
from thinwire.cli.results import PLAIN, RUNNERS, THINWIRE, TRICKLE, Progress
from thinwire.harness.network import link_bytes_sent
from thinwire.harness.text_job import text_job
from thinwire.harness.training_loop import TrainingLoop

_EVALUATIONS = 15
_SETTLING_STEPS = 24  # by which the default has used its codes
_TRICKLES = [tw.Trickle(bits, every=1) for bits in (0.1, 2.5, 4.5)]  # one for each of its codes


def race(steps: int, codec: str | None, shaped: bool) -> Iterator[Progress]:
    """Report after every step. The clock runs during training steps only."""
    job = text_job(width=96, layers=2, batch=32)

    # This compiles the kernels, if it is their first use.
    for each, count in [(codec, min(steps, _SETTLING_STEPS)), *((each, 1) for each in _TRICKLES)]:
        rehearsal = TrainingLoop(job, steps)
        rehearsed = tw.register(rehearsal.model, each)
        for _ in range(count):
            rehearsal.step()
        rehearsed.sync()

    codecs = {THINWIRE: codec, TRICKLE: "trickle"}
    for name in RUNNERS:
        training = TrainingLoop(job, steps)
        hook = None if name == PLAIN else tw.register(training.model, codecs[name])
        # On two ranks, a plain all-reduce sends each gradient once.
        gradient_bytes = sum(parameter.nbytes for parameter in training.model.parameters())
        seconds, sent, loss = 0.0, 0, training.held_out_loss()
        yield Progress(name, 0, seconds, sent, loss, fresh=True)
        for step in range(1, steps + 1):
            sent_before = link_bytes_sent() if shaped else 0
            start = time.perf_counter()
            training.step()
            if hook and step == steps:
                hook.sync()
            if name != TRICKLE:
                dist.barrier()  # a rank can finish while its own bytes are still queued
            seconds += time.perf_counter() - start
            if shaped:
                sent += link_bytes_sent() - sent_before
            else:
                sent = int(hook.stats()["bytes_sent"]) if hook else step * gradient_bytes
            if fresh := (steps - step) % max(1, steps // _EVALUATIONS) == 0:
                loss = training.held_out_loss()
            yield Progress(name, step, seconds, sent, loss, fresh)
