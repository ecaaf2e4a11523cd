"""Learning which parameters are updated entry by entry, from the optimizers that take steps."""

import inspect
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, optim

from thinwire._kernels.dtypes import Array
from thinwire.pytorch.optimizers import Optimizers

UNSEEN, BY_ENTRY, OTHERWISE = range(3)

# A subclass that has a step of its own may do anything in it.
_STEPS_BY_ENTRY = {
    inspect.unwrap(each.step)
    for each in (
        *(optim.SGD, optim.ASGD, optim.Rprop, optim.RMSprop, optim.Adagrad, optim.Adadelta),
        *(optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.SparseAdam),
        optim.Adafactor,
    )
}
# Wrappers that leave gradients alone, by their package and their name for what they wrap.
_WRAPPERS = {"torch.distributed.optim.": "optim", "accelerate.": "optimizer"}


class OptimizerKinds:
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._optimizers = Optimizers(None, parameters)
        self.resume(np.full(len(parameters), UNSEEN))
        self._optimizers.after_step(self._stepped)

    def resume(self, kinds: Array) -> None:
        self.kinds = kinds  # of each parameter
        self._sizes: weakref.WeakKeyDictionary[optim.Optimizer, int] = weakref.WeakKeyDictionary()

    def _stepped(self, optimizer: optim.Optimizer) -> None:
        size = sum(len(group["params"]) for group in optimizer.param_groups)
        if self._sizes.get(optimizer) != size:
            self._sizes[optimizer] = size
            # A user's class may change the gradients and then leave the step to SGD.
            kind = BY_ENTRY if _works_by_entry(optimizer) else OTHERWISE
            for members in map(self._optimizers.members, optimizer.param_groups):
                self.kinds[members] = np.maximum(self.kinds[members], kind)


def _works_by_entry(optimizer: Any) -> bool:
    for package, inner in _WRAPPERS.items():
        if type(optimizer).__module__.startswith(package) and inner in vars(optimizer):
            return _works_by_entry(vars(optimizer)[inner])
    return inspect.unwrap(type(optimizer).step) in _STEPS_BY_ENTRY
