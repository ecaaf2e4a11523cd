"""Taking over DDP's sum of which parameters were used, so that it travels with the gradients.

DDP's reducer starts that all-reduce right after the last bucket, on its process group. Over gloo
it would take two round trips or more of its own.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.futures import Future

from thinwire.private_names import private


class ReducersGroup(dist.ProcessGroup):
    """Stands in for `group` in the reducer. `add_up` may do its sum, and says whether it did."""

    def __init__(self, group: dist.ProcessGroup, add_up: Callable[[Tensor], bool]) -> None:
        super().__init__(group.rank(), group.size())
        self._group, self._add_up = group, add_up
        self._work_of = private(c10d, "_create_work_from_future")

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def allreduce(self, tensors: list[Tensor], options: Any) -> Any:
        if not self._add_up(tensors[0]):
            return self._group.allreduce(tensors, options)
        (done := Future[list[Tensor]]()).set_result(tensors)
        return self._work_of(done)

    def broadcast(self, tensors: list[Tensor], options: Any) -> Any:  # type: ignore[override]
        return self._group.broadcast(tensors, options)

    def getBackendName(self) -> str:
        return self._group.name()
