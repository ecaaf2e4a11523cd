"""What a killed worker costs the survivors, and what its return costs the link."""

import tempfile
from dataclasses import replace

from benchmarks.elastic import peers
from benchmarks.elastic.farm import Farm
from benchmarks.elastic.small_job import SmallJob

HEADER = [
    "",
    "Heartbeat timeout, s",
    "Step, ms",
    "Seconds lost",
    "A newcomer's bytes per value",
    "Of which the state",
]
JOB = SmallJob(width=768, sleep=0.1, reports_digests=False)
WAYS = {
    "Trickle": ([5], lambda farm, slot, folder: (JOB.run, farm.url)),
    "the default": ([5], lambda farm, slot, folder: (replace(JOB, codec=None).run, farm.url)),
    "torchft's DiLoCo": ([5, 1], lambda farm, slot, folder: (peers.diloco, JOB, farm.url)),
    "torchrun's restart": (
        [5],
        lambda farm, slot, folder: (peers.torchrun, JOB, "192.0.2.1", slot == 0, folder),
    ),
}
_SECONDS = 12  # of steady steps


def rows(names=WAYS, mbit=100, round_trip=0.05):
    values = sum(each.numel() for each in JOB.model().parameters())
    for name in names:
        heartbeats, call = WAYS[name]
        for heartbeat in heartbeats:
            # The join timeout is that of the Lighthouse's command.
            farm = Farm(4, mbit, round_trip, heartbeat, join_timeout=60)
            with farm, tempfile.TemporaryDirectory() as folder:
                step, lost, nbytes = _measure(farm, lambda s, c=call, f=farm: c(f, s, folder))
                state = farm.workers[-1].latest("bytes_fetched", "")
            yield (
                name,
                heartbeat if "torchrun" not in name else "",
                1e3 * step,
                lost,
                nbytes / values,
                state and state / values,
            )


def _count(worker):
    return worker.latest("count") or len(worker.latest("workers", ()))


def _progress(worker):
    """Its clock, and the job's steps if it knows them."""
    return worker.events[-1]["time"], worker.steps or len(worker.events)


def _measure(farm, call):
    workers = [farm.start(slot, *call(slot)) for slot in range(4)]
    farm.until(lambda: all(_count(each) == 4 and len(each.events) > 95 for each in workers), 240)
    survivors, before = workers[:3], [*map(_progress, workers[:3])]
    workers[3].kill()
    farm.until(lambda: all(_count(each) == 3 for each in survivors))
    farm.wait(3)
    middle = [*map(_progress, survivors)]
    farm.wait(_SECONDS)
    lost = steps = 0
    for (t0, s0), (t1, s1), (t2, s2) in zip(before, middle, map(_progress, survivors), strict=True):
        step = (t2 - t1) / (s2 - s1)
        lost, steps = lost + (t1 - t0 - (s1 - s0) * step) / 3, steps + step / 3
    return steps, lost, _newcomers_bytes(farm, farm.start(3, *call(3)))


def _newcomers_bytes(farm, newcomer):
    """All that its link carries until it has taken a step with the job's state."""
    before = sum(newcomer.link_bytes())
    farm.until(lambda: _count(newcomer) == 4 and newcomer.latest("step", 1))
    return sum(newcomer.link_bytes()) - before
