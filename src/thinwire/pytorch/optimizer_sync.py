"""Keeping a stateful codec in step with the optimizer and the loss scale."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.optim import SGD, Optimizer

from thinwire._kernels.dtypes import Buffer
from thinwire.arrays.interop import as_buffer
from thinwire.codecs.state import State, Step
from thinwire.codecs.stateful import Stateful
from thinwire.codecs.weight_decay import DecayMomentum
from thinwire.private_names import private
from thinwire.pytorch.loss_scale import LossScale
from thinwire.pytorch.momentum import Momentum
from thinwire.pytorch.optimizers import Optimizers, ParameterGroup
from thinwire.pytorch.parameters import in_memory_order
from thinwire.pytorch.streams import OneStream

_current_backward = private(torch._C, "_current_graph_task_id")


class OptimizerSync:
    """Reads each step's settings afresh, and keeps its state only if the step was not skipped.

    A scaler also skips a step for an overflow that this hook never sees, such as another model's.
    So an exchange's state stays open until `settle`, by when the scaler has decided.
    """

    def __init__(
        self,
        codec: Stateful,
        parameters: Sequence[torch.Tensor],
        optimizer: Any,
        scaler: Any,
        one_stream: OneStream,
    ) -> None:
        self._one_stream = one_stream
        self._decays = DecayMomentum() in codec.recipe.transforms
        self._optimizers = Optimizers(optimizer, parameters)
        self._loss_scale = LossScale(scaler, parameters)
        self.momentum = (
            Momentum(codec.momentum, self._optimizers) if codec.applies_momentum else None
        )
        self._scale: Buffer | float = 1.0  # of the last exchange
        self._open: State | None = None
        self._unapplied: State | None = None  # advanced by an exchange that no step has followed
        if self.momentum or self._loss_scale.varies:
            self._optimizers.after_step(self._stepped)

    def step(self, state: State) -> Step:
        """The settings for the exchange that is about to begin."""
        self.settle()
        if self.momentum and self._unapplied is state:
            raise ValueError(
                "gradients were exchanged twice with no optimizer step between, so Nesterov's "
                "momentum would count the first twice, or keep it though it was discarded; run "
                "every backward pass that no step follows under model.no_sync()"
            )
        self._scale, count = self._loss_scale.now(), len(self._optimizers.parameters)
        rate, momentum, decay = np.ones(count), np.zeros(count), np.zeros(count)
        for optimizer in self._optimizers.each:
            for group in optimizer.param_groups:
                if not (members := self._optimizers.members(group)):
                    continue
                if self.momentum:
                    momentum[members] = self.momentum.take(group)
                    if self._decays and not group.get("decoupled_weight_decay"):
                        sign = -1 if group.get("maximize") else 1  # it negates what the hook adds
                        decay[members] = sign * group.get("weight_decay", 0)
                rate[members] = _residuals_rate(optimizer, group)
        return Step(state, momentum, rate, self._scale, decay, self._weights)

    def _weights(self, tensor: int) -> Buffer:
        return as_buffer(in_memory_order(self._optimizers.parameters[tensor])).ravel()

    def exchanged(self, state: State) -> None:
        """The exchange is over, and has prepared `state`'s next values."""
        self._open, self._unapplied = state, state if in_backward() else None

    def settle(self) -> None:
        """Keep or forget the last exchange's state."""
        state, self._open = self._open, None
        if state is None:
            return
        if self._unapplied is not None:
            if self._loss_scale.varies:
                state.note(self._loss_scale.now() >= self._scale)  # a skipped step lowers it
            if self.momentum and not state.is_finite:
                self._unapplied = None
        state.finish_step()

    def _stepped(self, optimizer: Optimizer) -> None:
        self._unapplied = None
        # A scaler calls a fused optimizer in any case, and leaves the skipping to it.
        found_inf = getattr(optimizer, "found_inf", None)
        if self._open is not None and isinstance(found_inf, torch.Tensor):
            with self._one_stream.again():  # where the flag will be read and freed
                self._open.note(as_buffer(found_inf) == 0)


def _residuals_rate(optimizer: Any, group: ParameterGroup) -> float:
    """A residual grows as the rate falls, but only for an optimizer that remembers no gradient.

    Any other would still hold the inflated ones when the rate rises again, so its rate is constant.
    """
    if isinstance(optimizer, SGD) and not group["momentum"]:
        return float(group["lr"])
    return float(group.get("initial_lr") or getattr(optimizer, "defaults", {}).get("lr") or 1)


def in_backward() -> bool:
    """A rank that has joined calls the hook from outside a backward pass."""
    return _current_backward() != -1
