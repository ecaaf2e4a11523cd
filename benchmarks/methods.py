"""The ways of exchanging gradients that the loss benchmarks compare, each named by a string."""

import dataclasses
from functools import partial

from torch.nn.parallel import DistributedDataParallel

import thinwire as tw
from benchmarks import powersgd
from benchmarks.links import HOOKS
from thinwire.harness.training_loop import TrainingLoop

NO_OP, PLAIN, FP16, DEFAULT, AUTO = "no-op", "plain", "fp16", "default", "auto"


def start(job, method, steps, seed=0, **options):
    """A training and its hook: thinwire's, PowerSGD's state, or `None`.

    `method` is one of the names above, one like "powersgd:rank=4", or a codec. `options` are DDP's.
    """
    if powersgd.is_named_by(method):
        training = TrainingLoop(job, steps, seed, partial(powersgd.in_one_bucket, **options))
        return training, powersgd.register(training.model, method, steps)
    if "nesterov" in method.lower():  # brings its own momentum, in place of the optimizer's
        job = dataclasses.replace(job, momentum=0.0)
    training = TrainingLoop(job, steps, seed, partial(DistributedDataParallel, **options))
    if not is_thinwire(method):
        HOOKS[method](training.model)
        return training, None
    if method == DEFAULT:
        return training, tw.register(training.model)
    return training, tw.register(training.model, method, optimizer=training.optimizers)


def is_thinwire(method):
    return method not in (NO_OP, PLAIN, FP16) and not powersgd.is_named_by(method)


def saving(method, hook):
    """How many times fewer bytes than plain DDP's a run has sent."""
    if is_thinwire(method):
        return hook.stats()["bytes_plain"] / hook.stats()["bytes_sent"]
    return {PLAIN: 1.0, FP16: 2.0}.get(method) or powersgd.saving(hook)
