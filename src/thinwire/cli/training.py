"""An ordinary DDP training loop, repeatable from a seed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset


@dataclass(frozen=True)
class Job:
    """What to train, on what, and how. `batch` counts the examples of all ranks together."""

    model: Callable[[], nn.Module]
    optimizer: Callable[[Iterator[nn.Parameter], float], torch.optim.Optimizer]
    loss: Callable[[Tensor, Tensor], Tensor]
    examples: TensorDataset
    held_out: TensorDataset
    batch: int
    momentum: float = 0.9


class Training:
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
        self.optimizer = job.optimizer(self.model.parameters(), job.momentum)
        # Warm up for a tenth of the steps, then decay to zero.
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min(1, 10 * (step + 1) / steps, (1 - step / steps) / 0.9)
        )

    def step(self) -> None:
        """Train on one batch."""
        job = self._job
        chosen = torch.randint(len(job.examples), [job.batch], generator=self._sampler)
        inputs, targets = job.examples[_own_share(chosen)]
        self.optimizer.zero_grad()
        job.loss(self.model(inputs), targets).backward()
        self.optimizer.step()
        self._schedule.step()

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
