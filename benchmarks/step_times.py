"""The time of one training step under each method, all measured in one run."""

import time

import numpy as np
import torch
import torch.distributed as dist

from benchmarks import methods, powersgd
from benchmarks.jobs import JOBS
from thinwire.cli.advise_model import Embedding
from thinwire.cli.advise_probes import measure_costs
from thinwire.pytorch.auto import STEPS_BETWEEN_PROBES

_SETTLING_STEPS = 40  # by which the default has come down, and "auto" has made its choice
_SECONDS_EACH = 0.5
_FEWEST_ROUNDS, _MOST_ROUNDS = 25, 150
_FEWEST_TURNS = 3


def measure(name, compared):
    """On each rank: each method's step, and what `thinwire advise` would know of this job."""
    job = JOBS[name][0]()
    started = {method: _settled(job, method) for method in compared}
    hooks = {method: hook for method, (_, hook) in started.items() if methods.is_thinwire(method)}
    before = {method: hook.stats() for method, hook in hooks.items()}
    seconds = _take_turns({method: training.step for method, (training, _) in started.items()})
    if methods.AUTO in started:  # a median leaves out its rare, slow steps
        probe = _probing_step(*started[methods.AUTO]) - seconds[methods.AUTO]
        seconds[methods.AUTO] += max(probe, 0) / STEPS_BETWEEN_PROBES
    model = started[methods.NO_OP][0].model
    parameters = sum(each.numel() for each in model.parameters())
    embedding = _embedding(job, model, parameters)
    yield {
        "seconds": seconds,
        "shares": {method: _share(before[method], hook.stats()) for method, hook in hooks.items()},
        "parameters": parameters,
        "costs": measure_costs(parameters, dist.get_world_size(), embedding=embedding),
    }


def _embedding(job, model, parameters):
    """What a user would pass as `--embedding`: a table that is most of the model, if any is."""
    lookups = job.examples[0][0].numel() * job.batch // dist.get_world_size()
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding) and 2 * module.weight.numel() > parameters:
            return Embedding(*module.weight.shape, lookups)
    return None


def _settled(job, method):
    """A training that has compiled its kernels, rearranged its buckets and chosen its codec."""
    training, hook = methods.start(job, method, steps=10_000)
    if powersgd.is_named_by(method):
        hook.iter = hook.start_powerSGD_iter  # its plain steps are charged apart
    # On a slow link a plain step takes seconds, and the first timed one is left out anyway.
    for _ in range(_SETTLING_STEPS if method in (methods.DEFAULT, methods.AUTO) else 1):
        training.step()
    return training, hook


def _probing_step(training, hook):
    """The seconds of a step after which "auto" measures the link."""
    times = []
    for _ in range(_FEWEST_TURNS):
        hook.load_state_dict({**hook.state_dict(), "steps": STEPS_BETWEEN_PROBES - 1})
        times.append(_time(training.step))
    return float(np.median(times))


def _share(before, after):
    """The bytes sent between two readings of `stats`, as a share of plain DDP's."""
    sent, plain = (after[key] - before[key] for key in ("bytes_sent", "bytes_plain"))
    return sent / plain


def _take_turns(steps):
    """Median seconds. A method that waits long for the link is steady, and sits out some rounds."""
    dist.barrier()
    first = torch.tensor([_time(step) for step in steps.values()])
    dist.broadcast(first, 0)
    rounds = int((_SECONDS_EACH / first.min()).clamp(_FEWEST_ROUNDS, _MOST_ROUNDS))
    turns = (2 * rounds * first.min() / first).clamp(_FEWEST_TURNS, rounds).int().tolist()
    times = {method: [] for method in steps}
    order = np.random.default_rng(0)  # a step inherits the caches that the one before it left
    for number in range(rounds):
        for i in order.permutation(len(steps)):
            if number * turns[i] % rounds < turns[i]:
                method = list(steps)[i]
                times[method].append(_time(steps[method]))
    return {method: float(np.median(each)) for method, each in times.items()}


def _time(step):
    start = time.perf_counter()
    step()
    dist.barrier()  # a rank can finish while its own bytes are still queued
    return time.perf_counter() - start
