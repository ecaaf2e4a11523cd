"""Making sure that momentum is applied once: by Nesterov in the hook, or by the optimizer."""

import weakref
from typing import Any

import torch
from torch.optim import SGD, Optimizer

from thinwire.pytorch.optimizers import Optimizers, ParameterGroup

# The key under which a parameter group keeps the momentum that was switched off in it.
_TAKEN = "thinwire_momentum"

# The parameters to which some hook applies momentum, by id. Two models may share an optimizer.
_given_momentum: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


class Momentum:
    """`value` is the codec's own, or None if it takes the optimizer's."""

    def __init__(self, value: float | None, optimizers: Optimizers) -> None:
        if not optimizers.each:
            raise ValueError(
                "Nesterov needs optimizer=, to make sure that momentum is not applied twice"
            )
        self._value, self._optimizers = value, optimizers
        for group in optimizers.groups:
            self._check(group)
        _given_momentum.update({id(each): each for each in optimizers.parameters})
        if value is None:
            for optimizer in optimizers.each:
                optimizer.register_state_dict_post_hook(_save_with_momentum)

    def _check(self, group: ParameterGroup) -> None:
        if self._value is not None:
            if own := float(group.get("momentum") or group.get("betas", (0,))[0] or 0):
                raise ValueError(
                    f"momentum would be applied twice: {self._value} by Nesterov and "
                    f"{own} by the optimizer; set the optimizer's to 0, or leave out Nesterov's"
                )
        elif "nesterov" not in group or not (group["momentum"] or _TAKEN in group):
            raise ValueError(
                "Nesterov without a value takes it from SGD(momentum=...); none is set"
            )
        elif group.get("dampening"):
            raise ValueError("Nesterov's momentum has no dampening; set SGD's to 0")

    def take(self, group: ParameterGroup) -> float:
        """This step's momentum for `group`, which is left with none of its own."""
        self._check(group)
        if self._value is not None:
            return self._value
        if group["momentum"]:
            if any(p.requires_grad and id(p) not in _given_momentum for p in group["params"]):
                raise ValueError(
                    "Nesterov would take the momentum from parameters outside this model too; "
                    "give those a parameter group of their own"
                )
            group.update({_TAKEN: group["momentum"], "momentum": 0, "nesterov": False})
        return group[_TAKEN]

    def leave_to_optimizer(self) -> None:
        """With no hook to apply the codec's momentum, the optimizer must."""
        if self._value is None:
            return
        if not all(isinstance(each, SGD) for each in self._optimizers.each):
            raise ValueError("outside distributed training, Nesterov works only with SGD")
        self._switch_on()
        for optimizer in self._optimizers.each:  # a distributed run's checkpoint has none
            optimizer.register_load_state_dict_post_hook(self._switch_on)

    def _switch_on(self, *_: object) -> None:
        for group in self._optimizers.groups:
            group.update(momentum=self._value, nesterov=True)


def _save_with_momentum(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """A checkpoint may be resumed without the hook. With it, the momentum is taken again."""
    for group in state["param_groups"]:
        if _TAKEN in group:
            taken = group.pop(_TAKEN)
            group.update(momentum=group["momentum"] or taken, nesterov=True)
