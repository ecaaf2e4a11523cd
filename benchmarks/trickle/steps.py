"""How many steps each method needs to come within 1% of plain DDP's loss, in real processes."""

import dataclasses
import functools
import math
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

import thinwire as tw
from benchmarks.runs import ALL_JOBS, launch
from benchmarks.search import SEEDS, TOLERANCE
from benchmarks.trickle.diloco import DiLoCo
from thinwire.harness.training_loop import TrainingLoop

PLAIN, ALONE = "plain", "alone"
LONGEST = 4.0  # times plain DDP's steps
_MOST_FRAGMENTS = 8
_OUTER_STEPS = ((1.0, 0.0), (0.8, 0.5), (0.7, 0.8))


def ask(results, name, machines, question, *arguments):
    """The answer of one of `Runs`' methods. Its runs are kept in `results`."""
    if (key := (name, machines, question, repr(arguments))) not in results:
        call = "benchmarks.trickle.steps:answer", dict(results), key, arguments
        for finished, result in launch(*call, ranks=machines):
            results[finished] = result
    return results[key]


def muon_in_float32():
    """Without bfloat16 instructions, Muon's own iteration would take most of a step."""
    return mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone)


def answer(known, key, arguments):
    """On each rank. All see the same losses, and so choose the same runs."""
    runs, before = Runs(known, key[0]), set(known)
    with muon_in_float32():
        known[key] = getattr(runs, key[2])(*arguments)
    yield from ((each, known[each]) for each in known if each not in before)


class Runs:
    def __init__(self, known, name):
        self._known, self._name, self._steps = known, name, ALL_JOBS[name][1]

    @functools.cached_property
    def _job(self):
        return ALL_JOBS[self._name][0]()

    def _losses(self, method, stretch, seed):
        """Of the replicas as training left them, and once they are the same."""
        steps = round(self._steps * stretch)
        ranks = 2 if method == PLAIN else dist.get_world_size()  # which does not change DDP's loss
        key = self._name, ranks, repr(method), steps, seed
        if key not in self._known:
            self._known[key] = _train(self._job, method, steps, seed)
        return self._known[key]

    def gaps(self, method, stretch=1, seed=0):
        """Those losses over plain DDP's, less one."""
        [_, plain] = self._losses(PLAIN, 1, seed)
        losses = self._losses(method, stretch, seed)
        return [loss / plain - 1 if math.isfinite(loss) else math.inf for loss in losses]

    def stretch(self, method, is_synced=True):
        """The multiple of plain DDP's steps that it needs, or infinity past `LONGEST`.

        Each seed runs once, at the stretch that those before it suggest. The answer is where a
        line through them reaches the loss. Its slope is plain DDP's own, from half its steps to
        all, unless the runs lie far enough apart to show a flatter one.
        """
        steepest, points, stretch = self.gaps(PLAIN, 0.5)[1] / math.log(2), [], 1.0
        for seed in range(SEEDS):
            points.append((math.log(stretch), self.gaps(method, stretch, seed)[is_synced]))
            logs, gaps = np.array(points).T
            if not np.isfinite(gaps).all() or (stretch == LONGEST and gaps[-1] > TOLERANCE):
                return math.inf
            slope = -np.polyfit(logs, gaps, 1)[0] if np.ptp(logs) > 0.2 else steepest
            slope = np.clip(slope, steepest / 4, steepest)
            found = math.exp(min(logs.mean() + (gaps.mean() - TOLERANCE) / slope, 9))
            stretch = round(min(max(found, 0.8), LONGEST), 2)
        return found if found <= LONGEST else math.inf

    def best_diloco(self, slowness):
        """Its settings, the multiple of the time with no traffic, and its gap at equal steps."""
        model = self._job.model()
        parts = min(len([*model.parameters()]), _MOST_FRAGMENTS)
        shares = DiLoCo.streaming(slowness, parts).shares(model)
        slope = self.gaps(PLAIN, 0.5)[1] / math.log(2)

        def time(method, is_synced, stretch):
            last_mean = is_synced * (slowness + 0.5) / self._steps
            return stretch * method.step_time(shares, slowness) + last_mean

        def guess(method):
            stretches = (math.exp(min((gap - TOLERANCE) / slope, 9)) for gap in self.gaps(method))
            return min((time(method, i, each), i, method) for i, each in enumerate(stretches))

        outer = _OUTER_STEPS if slowness < self._steps / 2 else _OUTER_STEPS[:1]
        tries = [
            DiLoCo.streaming(slowness, parts, outer_rate=a, outer_momentum=b) for a, b in outer
        ]
        best = min(map(guess, tries))
        best = min(best, guess(best[2]._replace(keeps=0.5)))
        # A period that is twice as long loses less to the delay, and a shorter one waits.
        method = best[2]
        period = 2 * method.period if slowness < 50 else method.period // (2 * parts) * parts
        delay = min(method.delay, period // method.fragments - 1)
        _, is_synced, method = min(best, guess(method._replace(period=period, delay=delay)))
        multiple = time(method, is_synced, self.stretch(method, is_synced))
        return [repr(method), multiple, self.gaps(method)[is_synced]]


def _train(job, method, steps, seed):
    hook, machines = None, dist.get_world_size()
    if isinstance(method, DiLoCo):
        training = method.start(job, steps, seed)
    elif method == ALONE:
        training = TrainingLoop(job, steps, seed, distribute=lambda module: module)
    else:
        if isinstance(method, int):  # plain DDP, with this many batches for each step
            job, steps = dataclasses.replace(job, batch=job.batch * method), steps // method
        training = TrainingLoop(job, steps, seed)
        if isinstance(method, str) and method != PLAIN:
            hook = tw.register(training.model, method, optimizer=training.optimizers)
    for _ in range(steps):
        training.step()
    apart = training.held_out_loss()
    if hook:
        hook.sync()
    elif isinstance(method, DiLoCo):
        for parameter in training.model.parameters():
            dist.all_reduce(parameter.data.div_(machines))
    else:
        return [apart, apart]
    return [apart, training.held_out_loss()]
