"""An ordinary DDP training loop, repeatable from a seed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import TensorDataset


@dataclass(frozen=True)
class Job:
    """What to train, on what, and how. `batch` counts the examples of all ranks together."""

    model: Callable[[], nn.Module]
    optimizer: Callable[[Iterator[nn.Parameter], float], Optimizer | list[Optimizer]]
    loss: Callable[[Tensor, Tensor], Tensor]
    examples: TensorDataset
    held_out: TensorDataset
    batch: int
    momentum: float = 0.9
    decays: bool = True  # the learning rate warms up for a tenth of the steps, then falls to zero
    micro_batches: Callable[[int], int] = lambda step: 1  # each has an exchange of its own


class TrainingLoop:
    """One rank's part in a run. Runs with one seed start alike and see the same examples."""

    def __init__(
        self,
        job: Job,
        steps: int,
        seed: int = 0,
        distribute: Callable[[nn.Module], nn.Module] = DistributedDataParallel,
    ) -> None:
        torch.manual_seed(seed)
        self._job = job
        self._module = job.model()
        self.model = distribute(self._module)
        self._sampler = torch.Generator().manual_seed(seed)
        made = job.optimizer(self.model.parameters(), job.momentum)
        self.optimizers = made if isinstance(made, list) else [made]
        self._schedules = [
            LambdaLR(each, lambda step: min(1, 10 * (step + 1) / steps, (1 - step / steps) / 0.9))
            for each in self.optimizers
            if job.decays
        ]
        self._steps = 0

    def step(self) -> None:
        """Train on one batch."""
        job = self._job
        chosen = torch.randint(len(job.examples), [job.batch], generator=self._sampler)
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        parts = _own_share(chosen).chunk(job.micro_batches(self._steps))
        for part in parts:
            inputs, targets = job.examples[part]
            (job.loss(self.model(inputs), targets) / len(parts)).backward()
        for optimizer in self.optimizers:
            optimizer.step()
        for schedule in self._schedules:
            schedule.step()
        self._steps += 1

    @torch.no_grad()
    def held_out_loss(self) -> float:
        """The mean loss on examples that training never sees. All ranks call this together."""
        job = self._job
        total = torch.zeros((), dtype=torch.float64)
        for chosen in _own_share(torch.arange(len(job.held_out))).split(256):
            inputs, targets = job.held_out[chosen]
            total += job.loss(self._module(inputs), targets) * len(chosen)
        dist.all_reduce(total)
        return total.item() / len(job.held_out)


def _own_share(indices: Tensor) -> Tensor:
    return indices[dist.get_rank() :: dist.get_world_size()]
