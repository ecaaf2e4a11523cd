"""One job on one link: how long each method takes to reach plain DDP's final loss."""

import functools
import math
import statistics

from benchmarks import powersgd, search
from benchmarks.jobs import JOBS
from benchmarks.methods import AUTO, DEFAULT, FP16, NO_OP, PLAIN, is_thinwire
from benchmarks.runs import launch

POWERSGD = [f"powersgd:rank={rank}" for rank in (1, 4, 16)]


def step_times(results, name, mbit, compared):
    """What `step_times.measure` finds. Times from different runs are never mixed."""
    key = (name, "step times", mbit, *compared)
    if key not in results:
        (results[key],) = launch("benchmarks.step_times:measure", name, compared, mbit=mbit)
    return results[key]


class Study:
    """Measures what it is asked for, unless `results` holds it. `recipes` are thinwire's."""

    def __init__(self, results, name, mbit, recipes):
        self.name, self.mbit = name, mbit
        self._results, self._recipes, self._steps = results, recipes, JOBS[name][1]
        self.runs(PLAIN)  # on an open network, where a pretrained model can be fetched
        candidates = [NO_OP, PLAIN, FP16, *POWERSGD, *recipes]
        near = [each for method in candidates for each in search.neighbours(method)]
        self.timing = self._time(sorted({*candidates, *near}))
        self.step = self.timing["seconds"]
        self.no_traffic = self._steps * self.step[NO_OP]

    def _time(self, compared):
        return step_times(self._results, self.name, self.mbit, compared)

    @functools.cached_property
    def plain(self):
        return search.Outcome(self.seconds(PLAIN, 1), PLAIN, 1, reached=True)

    @functools.cached_property
    def fp16(self):
        return self._fastest([FP16])[0]

    @functools.cached_property
    def default(self):
        return self._fastest([DEFAULT])[0]

    @functools.cached_property
    def powersgd(self):
        """All its outcomes, the best first. A rank that cannot beat the other hooks gets no run."""
        ceiling = search.ranked([self.plain, self.fp16])[0].seconds
        return self._fastest_nearby(POWERSGD, ceiling)

    @functools.cached_property
    def best_of_pytorch(self):
        return search.ranked([self.plain, self.fp16, *self.powersgd])[0]

    @functools.cached_property
    def recipes(self):
        """All their outcomes, the best first."""
        return self._fastest_nearby(self._recipes)

    def _fastest(self, candidates, ceiling=math.inf):
        return search.fastest(candidates, self.gap, self.seconds, ceiling)

    def _fastest_nearby(self, candidates, ceiling=math.inf):
        """Search, and then again with the neighbours of the best rank."""
        found = self._fastest(candidates, ceiling)
        near = []
        if low_rank := [each for each in found if search.neighbours(each.method)]:
            # If no rank reached the loss, the slowest came closest.
            centre = low_rank[0 if low_rank[0].reached else -1].method
            near = search.neighbours(centre)
            if powersgd.is_named_by(centre):
                near += [powersgd.with_warm_up(each) for each in (near[0], centre)]
        return self._fastest([*candidates, *near], ceiling)

    def runs(self, method, stretch=1, seeds=1):
        # No other method's arithmetic depends on the link.
        mbit = self.mbit if method == AUTO else None
        return self._results.runs(self.name, method, range(seeds), stretch=stretch, mbit=mbit)

    def gap(self, method, stretch, seeds):
        loss, plain = (
            statistics.fmean(run["loss"] for run in self.runs(*which, seeds))
            for which in ((method, stretch), (PLAIN, 1))
        )
        return loss / plain - 1

    def bits_per_value(self, method):
        return 32 / self.runs(method)[0]["saving"]

    def seconds(self, method, stretch):
        """The time of a whole run, with what its early steps cost beyond the timed ones."""
        steps = self._steps * stretch
        if powersgd.is_named_by(method):
            plain = powersgd.plain_steps(method, steps)
            compressed = self.step[powersgd.without_warm_up(method)]
            return plain * self.step[PLAIN] + (steps - plain) * compressed
        step = self.step[method]
        if is_thinwire(method):
            untimed_bits = self.bits_per_value(method) - 32 * self.timing["shares"][method]
            step += max(untimed_bits, 0) * self.timing["parameters"] / (self.mbit * 1e6)
        return steps * step
