"""torchft's streaming DiLoCo, with a manager that costs it nothing."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from thinwire.harness.training_loop import TrainingLoop

ROUND_TRIP = 0.5  # steps


class DiLoCo(NamedTuple):
    period: int
    fragments: int
    delay: int
    outer_rate: float = 1.0
    outer_momentum: float = 0.0
    keeps: float = 0.0  # the share of a replica's own weights that survives a fragment's update

    @classmethod
    def streaming(cls, slowness, fragments, **outer):
        """The shortest period at which equal fragments never wait for the link."""
        delay = int(-(-(slowness / fragments + ROUND_TRIP) // 1))
        return cls(fragments * (delay + 1), fragments, delay, **outer)

    def start(self, job, steps, seed):
        from torchft import local_sgd

        training = TrainingLoop(job, steps, seed, distribute=lambda module: module)
        parts = _fragments(training.model, self.fragments)
        nesterov = self.outer_momentum > 0
        outer = [
            torch.optim.SGD(each, self.outer_rate, self.outer_momentum, nesterov=nesterov)
            for each in parts
        ]
        local_sgd.DiLoCo(
            *(_Manager(), parts, training.optimizers[-1], outer, self.period),
            pin_memory=False,
            fragment_sync_delay=self.delay,
            fragment_update_alpha=self.keeps,
        ).__enter__()
        return training

    def shares(self, model):
        sizes = [sum(map(torch.numel, part)) for part in _fragments(model, self.fragments)]
        return [size / sum(sizes) for size in sizes]

    def step_time(self, shares, slowness):
        """As a multiple of the computing, if the link is used perfectly."""
        waits = (max(slowness * share + ROUND_TRIP - self.delay, 0) for share in shares)
        return 1 + sum(waits) / self.period


def _fragments(model, count):
    """As equal as whole tensors allow."""
    parts = [[] for _ in range(count)]
    for parameter in sorted(model.parameters(), key=torch.numel, reverse=True):
        min(parts, key=lambda part: sum(map(torch.numel, part))).append(parameter)
    return [*map(nn.ParameterList, parts)]


class _Manager:
    """Averages over the default group, and needs no quorum."""

    _use_async_quorum = False

    def __init__(self):
        self._commits = 0

    def allreduce(self, tensor, should_quantize):
        return dist.all_reduce(tensor.div_(dist.get_world_size()), async_op=True)

    def should_commit(self):
        self._commits += 1
        return True

    def current_step(self):
        return self._commits

    def _nothing(self, *_):
        pass

    start_quorum = register_state_dict_fn = _nothing
    allow_state_dict_read = disallow_state_dict_read = _nothing
