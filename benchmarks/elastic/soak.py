"""Faults at random moments. No worker may hang, fail or diverge."""

import random
from collections import Counter

from benchmarks.elastic.farm import Farm
from benchmarks.elastic.small_job import SmallJob, end, have_met

KINDS = "kill", "freeze", "partition", "donor dies"
_WORKERS, _MBIT = 4, 10


def soak(codec, faults, seed=0):
    """Return how many of each kind there were, and the marks at which workers were compared."""
    draw, counts = random.Random(seed), Counter()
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
            # Half of the faults strike while the last is being mended, if two others hold the state.
            if draw.random() < 0.5 or sum(bool(each.events) for each in workers) < 3:
                _recover(farm, workers)
            elif not all(each.events for each in workers):
                farm.until(lambda: all(each.events for each in workers))
        _recover(farm, workers)
        work = [e["mark"][0] for each in workers for e in each.events if "mark" in e]
        assert max(work) == max(e["mark"][0] for w in farm.workers for e in w.events if "mark" in e)
        return counts, end(farm, workers)


def _recover(farm, workers):
    steps = max(each.steps for each in workers)
    farm.until(lambda: min(each.steps for each in workers) > steps + 10 and have_met(workers))


def _donor_in_mid_transfer(farm, workers, newcomer):
    """The worker that sends most once the newcomer has begun to receive."""
    received = workers[newcomer].link_bytes()[0]
    farm.until(lambda: workers[newcomer].link_bytes()[0] > received + 30_000)
    before = [each.link_bytes()[1] for each in workers]
    farm.wait(0.08)
    sent = [each.link_bytes()[1] - count for each, count in zip(workers, before, strict=True)]
    return max((slot for slot in range(_WORKERS) if slot != newcomer), key=sent.__getitem__)
