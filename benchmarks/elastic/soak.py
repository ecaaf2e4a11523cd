"""Faults at random moments. No worker may hang, fail or diverge."""

import random
import time
from collections import Counter

from benchmarks.elastic.farm import Farm
from benchmarks.elastic.small_job import SmallJob, end, have_met

KINDS = "kill", "freeze", "partition", "donor dies"
_WORKERS, _MBIT = 4, 10


def soak(codec, faults, seed=0):
    """Return the faults by kind, the marks at which workers were compared, and recovery times."""
    draw, counts, recoveries = random.Random(seed), Counter(), []
    job = SmallJob(codec, width=192, sleep=0.04, options={"patience": 10})
    kinds = [KINDS[number % len(KINDS)] for number in range(faults)]
    draw.shuffle(kinds)
    with Farm(_WORKERS, _MBIT, heartbeat_timeout=1.0) as farm:
        workers = [farm.start(slot, job.run, farm.url) for slot in range(_WORKERS)]

        def restart(slot):
            workers[slot].kill()
            workers[slot] = farm.start(slot, job.run, farm.url)

        farm.until(lambda: have_met(workers))
        for kind in kinds:
            farm.wait(draw.uniform(0, 0.5))
            slot, seconds = draw.randrange(_WORKERS), draw.uniform(0.1, 2.5)
            if kind == "kill":
                workers[slot].kill()
                farm.wait(seconds / 2)
                restart(slot)
            elif kind == "donor dies":
                restart(slot)
                restart(_donor_in_mid_transfer(farm, workers, slot))
            else:
                befall = workers[slot].freeze if kind == "freeze" else workers[slot].cut_off
                befall(True)
                farm.wait(seconds)
                befall(False)
            counts[kind] += 1
            # Half of the faults strike before the last is mended, once all have held the state.
            if draw.random() < 0.5:
                recoveries.append(_recover(farm, workers))
            farm.until(lambda: all(each.events for each in workers))
        recoveries.append(_recover(farm, workers))
        for each in farm.workers:  # none was ever set back
            work = [event["mark"][0] for event in each.events if "mark" in event]
            assert work == sorted(work)
        return counts, end(farm, workers), recoveries


def _recover(farm, workers):
    """Seconds until all take part again, and the job has gone on."""
    steps, began = max(each.steps for each in workers), time.monotonic()
    farm.until(lambda: min(each.steps for each in workers) > steps and have_met(workers))
    return time.monotonic() - began


def _donor_in_mid_transfer(farm, workers, newcomer):
    """The worker that sends most once the newcomer has begun to receive."""
    received = workers[newcomer].link_bytes()[0]
    farm.until(lambda: workers[newcomer].link_bytes()[0] > received + 30_000)
    before = [each.link_bytes()[1] for each in workers]
    farm.wait(0.08)
    sent = [each.link_bytes()[1] - count for each, count in zip(workers, before, strict=True)]
    return max((slot for slot in range(_WORKERS) if slot != newcomer), key=sent.__getitem__)
