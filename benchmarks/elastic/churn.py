"""The loss of a job of which one worker in four is killed and restarted every 50 steps."""

import statistics
import time

import torch

from benchmarks.elastic.farm import Farm
from benchmarks.jobs import JOBS
from thinwire.integrations.torchft import register

HEADER = ["Job", "Codec", "Kills", "Undisturbed", "With kills", "Difference"]
_WORKERS, _EVERY = 4, 50


def rows(names=("text", "images"), codecs=("trickle", None), seeds=3):
    for name in names:
        for codec in codecs:
            steps, losses, kills = JOBS[name][1], {False: [], True: []}, 0
            for seed in range(seeds):
                loss, batches, kills = _run(name, codec, steps, seed, disturbs=True)
                losses[True].append(loss)
                losses[False].append(_run(name, codec, batches // _WORKERS, seed, False)[0])
            calm, disturbed = (statistics.fmean(each) for each in losses.values())
            difference = f"{disturbed / calm - 1:+.1%}"
            yield name, codec or "default", kills, f"{calm:.4f}", f"{disturbed:.4f}", difference


def _run(name, codec, steps, seed, disturbs):
    """The loss, the batches that all workers drew, and the kills."""
    with Farm(_WORKERS, mbit=100) as farm:

        def start(slot):
            draw = 1000 * seed + len(farm.workers)
            first = seed if len(farm.workers) <= _WORKERS else draw  # other weights after a restart
            return farm.start(slot, _work, farm.url, name, codec, steps, first, draw)

        workers = [*map(start, range(_WORKERS))]
        moments = range(_EVERY, steps - _EVERY + 1, _EVERY) if disturbs else ()
        for number, moment in enumerate(moments):
            farm.until(lambda at=moment: max(each.steps for each in workers) >= at)
            workers[slot := number % _WORKERS].kill()
            workers[slot] = start(slot)
        farm.until(lambda: workers[0].latest("loss"), 600)
        batches = sum("steps" in event for each in farm.workers for event in each.events)
        return workers[0].latest("loss"), batches, len(moments)


def _work(url, name, codec, steps, seed, draw):
    job = JOBS[name][0]()
    torch.manual_seed(seed)
    model = job.model()
    optimizer = job.optimizer(model.parameters(), job.momentum)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: max(min(1, 10 * (step + 1) / steps, (1 - step / steps) / 0.9), 0)
    )
    options = {"lighthouse": url, "extras": {"schedule": schedule}, "min_workers": 2}
    hook = register(model, codec, optimizer=optimizer, **options)
    torch.manual_seed(draw)
    hook.join()
    while hook.steps < steps:
        began = time.monotonic()
        inputs, targets = job.examples[torch.randint(len(job.examples), [job.batch // _WORKERS])]
        optimizer.zero_grad()
        job.loss(model(inputs), targets).backward()
        optimizer.step()
        schedule.step()
        time.sleep(max(began + 0.04 - time.monotonic(), 0))  # four workers share two cores
        yield {"steps": hook.steps}
    hook.sync()
    with torch.no_grad():
        inputs, targets = job.held_out[:]
        yield {"loss": job.loss(model(inputs), targets).item()}
    hook.close()
