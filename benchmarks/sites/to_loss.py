"""The time to plain DDP's loss on a link with latency, start-up included."""

import time

import torch.distributed as dist

from benchmarks import methods, powersgd
from benchmarks.jobs import JOBS
from benchmarks.methods import DEFAULT, NO_OP, PLAIN
from benchmarks.runs import launch
from benchmarks.sites.pace import steady_seconds
from benchmarks.study import Study
from benchmarks.time_to_loss import described, gain

HEADER = ["Job", "No traffic", "Plain DDP", "PyTorch's best", "Added", "Default", "Times less"]
_SETTLING_STEPS = 25  # by which the default has come down


class FarStudy(Study):
    def __init__(self, results, name, mbit, round_trip):
        self._round_trip = round_trip
        super().__init__(results, name, mbit, [DEFAULT])

    def _time(self, compared):
        if (key := (self.name, "far", self.mbit, self._round_trip)) not in self._results:
            call = "benchmarks.sites.to_loss:measure", self.name, compared
            [self._results[key]] = launch(*call, mbit=self.mbit, round_trip=self._round_trip)
        return self._results[key]

    def seconds(self, method, stretch):
        starting = self.timing["starting"][powersgd.without_warm_up(method)]
        return starting + super().seconds(method, stretch)

    def row(self):
        added = [each.seconds - self.no_traffic for each in (self.plain, self.best_of_pytorch)]
        ours = self.default.seconds - self.no_traffic
        ratio = gain(added[1], ours) if self.default.reached else 0.0
        plain, theirs = added
        return (
            self.name,
            self.no_traffic,
            plain,
            described(self.best_of_pytorch),
            theirs,
            ours,
            ratio,
        )


def measure(name, compared):
    """On each rank. All methods get init_sync=False, so none is charged for DDP's broadcast."""
    job, found = JOBS[name][0](), {"starting": {}, "seconds": {}, "shares": {}}
    for method in DEFAULT, *compared:  # the first loads the kernels
        dist.barrier()
        began = time.perf_counter()
        training, hook = methods.start(job, method, 10_000, init_sync=False)
        found["starting"][method] = time.perf_counter() - began
        if method == NO_OP:  # which has no traffic at all
            training.model.broadcast_buffers = False
        if powersgd.is_named_by(method):
            hook.iter = hook.start_powerSGD_iter  # its plain steps are charged apart
        for _ in range(_SETTLING_STEPS * (method == DEFAULT)):
            training.step()
        before = method == DEFAULT and hook.stats()
        found["seconds"][method] = steady_seconds(training.step, 1 if method == PLAIN else 2)
        if before:
            sent, plain = (hook.stats()[key] - before[key] for key in ("bytes_sent", "bytes_plain"))
            found["shares"][method] = sent / plain
    building = found["starting"][NO_OP]
    found["starting"] = {
        method: max(each - building, 0) for method, each in found["starting"].items()
    }
    yield found | {"parameters": sum(each.numel() for each in training.model.parameters())}
