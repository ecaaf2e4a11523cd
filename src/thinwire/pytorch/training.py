"""What a stateful codec must know about the optimizer and the loss scale."""

import gc
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.optim import SGD, Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from thinwire._kernels import devices
from thinwire._kernels.device import Flags
from thinwire._kernels.dtypes import Buffer
from thinwire.codecs.recipe import Step
from thinwire.codecs.state import State
from thinwire.codecs.stateful import Stateful

# Kept in the parameter group, so that the optimizer's checkpoints remember it.
_TAKEN = "thinwire_momentum"

# The parameters to which some hook applies momentum, by id. Two models may share an optimizer.
_given_momentum: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


def _own_momentum(group: dict[str, Any]) -> float:
    return float(group.get("momentum") or group.get("betas", (0,))[0] or 0)


class Training:
    """Reads a step's settings afresh each step, since schedulers change them."""

    def __init__(
        self,
        codec: Stateful,
        parameters: Sequence[torch.Tensor],
        optimizer: Optimizer | None,
        scaler: Any,
    ) -> None:
        if codec.recipe.momentum and optimizer is None:
            raise ValueError(
                "Nesterov needs optimizer=, to make sure that momentum is not applied twice"
            )
        if optimizer is not None and not hasattr(optimizer, "param_groups"):
            raise TypeError(f"optimizer must be an optimizer, not {type(optimizer).__name__}")
        if scaler and not hasattr(scaler, "get_scale"):
            raise TypeError(f"scaler must be a GradScaler, not {type(scaler).__name__}")
        self._codec, self._optimizer, self._scaler = codec, optimizer, scaler
        self._indices = {id(parameter): index for index, parameter in enumerate(parameters)}
        self._others: weakref.WeakSet[Any] | None = None  # scalers that were not passed
        if optimizer is not None and not self._groups:
            raise ValueError("optimizer holds none of this model's parameters")
        if codec.recipe.momentum:
            for group in self._groups:
                self._check_momentum(group)
            _given_momentum.update({id(parameter): parameter for parameter in parameters})

    @property
    def _groups(self) -> list[dict[str, Any]]:
        """The optimizer's groups that hold any of this model's parameters."""
        groups = [] if self._optimizer is None else self._optimizer.param_groups
        return [g for g in groups if any(id(each) in self._indices for each in g["params"])]

    def _members(self, group: dict[str, Any]) -> list[int]:
        return [self._indices[key] for key in map(id, group["params"]) if key in self._indices]

    def step(self, state: State) -> Step:
        if self._scaler is None:
            self._refuse_unknown_scaler()
        rate, momentum, decay = np.ones(len(self._indices)), *np.zeros((2, len(self._indices)))
        for group in self._groups:
            members = self._members(group)
            if group.get("lr") is not None:
                rate[members] = float(group["lr"])
            if self._codec.recipe.momentum:
                momentum[members] = self._take_momentum(group)
                if not group.get("decoupled_weight_decay"):
                    sign = -1 if group.get("maximize") else 1  # which negates what the hook adds
                    decay[members] = sign * group.get("weight_decay", 0)
        return Step(state, momentum, rate, self._loss_scale(), decay)

    def _refuse_unknown_scaler(self) -> None:
        """Nothing in a gradient shows that it is scaled, so look for a scaler in use."""
        if self._others is None:
            self._others = weakref.WeakSet(
                each for each in gc.get_objects() if issubclass(type(each), torch.amp.GradScaler)
            )
        # A disabled scaler lacks the attribute.
        if any(getattr(each, "_scale", None) is not None for each in self._others):
            raise ValueError(
                "a GradScaler is in use, and feedback and momentum must follow its scale: pass it "
                "to register as scaler=, or scaler=False if it belongs to another model"
            )

    def _loss_scale(self) -> Buffer | float:
        """`get_scale` would wait for the GPU. A copy, as the scaler updates its own in place."""
        scale = getattr(self._scaler, "_scale", None)
        if scale is not None and devices.has_kernels(scale.device):
            return scale.double()
        return self._scaler.get_scale() if self._scaler else 1.0

    def _check_momentum(self, group: dict[str, Any]) -> None:
        if self._codec.momentum is not None:
            if own := _own_momentum(group):
                raise ValueError(
                    f"momentum would be applied twice: {self._codec.momentum} by Nesterov and "
                    f"{own} by the optimizer; set the optimizer's to 0, or leave out Nesterov's"
                )
        elif "nesterov" not in group or not (group["momentum"] or _TAKEN in group):
            raise ValueError(
                "Nesterov without a value takes it from SGD(momentum=...); none is set"
            )

    def _take_momentum(self, group: dict[str, Any]) -> float:
        self._check_momentum(group)
        if self._codec.momentum is not None:
            return self._codec.momentum
        if group["momentum"]:
            if any(p.requires_grad and id(p) not in _given_momentum for p in group["params"]):
                raise ValueError(
                    "Nesterov would take the momentum from parameters outside this model too; "
                    "give those a parameter group of their own"
                )
            group.update({_TAKEN: group["momentum"], "momentum": 0, "nesterov": False})
        return group[_TAKEN]

    def hand_momentum_back(self, *_: object) -> None:
        """With no hook to apply the codec's momentum, the optimizer must."""
        given = self._codec.momentum
        for group in self._groups:
            momentum = group.pop(_TAKEN, None) if given is None else given
            if momentum is not None:
                if not isinstance(self._optimizer, SGD):
                    raise ValueError("outside distributed training, Nesterov works only with SGD")
                group.update(momentum=momentum, nesterov=True)


class AccumulationWatch:
    """Notices two exchanges with no optimizer step between them.

    DDP then hands the hook its own earlier result, momentum included, and training diverges.
    """

    def __init__(self) -> None:
        self._unapplied: list[Flags] = []  # whether the last exchange was finite, until a step
        unapplied = self._unapplied
        # For all optimizers, as wrappers such as Accelerate's take no hooks of their own.
        handle = register_optimizer_step_post_hook(lambda *_: unapplied.clear())
        weakref.finalize(self, handle.remove)

    def note_exchange(self, finite: Flags) -> None:
        if self._unapplied and self._unapplied.pop():  # a step that is not finite is skipped
            warnings.warn(
                "gradients were exchanged twice with no optimizer step, so Nesterov's momentum "
                "is applied twice; accumulate them under model.no_sync()",
                stacklevel=1,
            )
        self._unapplied.append(finite)
