"""What a newcomer needs beside the weights, as the parts of a packet."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.utils._pytree import MappingKey, tree_flatten_with_path, tree_map_only

from thinwire.codecs.api import decode, encode
from thinwire.pytorch.equalise import bytes_of

# Of running means of gradients a newcomer needs only the sizes, and those roughly: momentum builds
# up again within steps. Other state may hold weights.
_MOMENTA = {"exp_avg", "momentum_buffer"}
_SQUARES = {"exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum"}
_CODES_PER_DOUBLING, _LARGEST_CODE = 4, 255
_ZEROS, _CODES = "thinwire zeros", "thinwire codes"


def packed(value: Any) -> bytes:
    return bytes(encode({"value": value}, "exact"))


def unpacked(packet: Any) -> Any:
    return decode(packet, max_values=None)["value"]


def digest_of(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(
        bytes_of(value).data if isinstance(value, Tensor) else packed(value)
    )


class Belongings:
    """The optimizers, and `extras` with a `state_dict`, by name."""

    def __init__(self, optimizers: Sequence[Any], extras: Mapping[str, Any]) -> None:
        self.optimizers, self.extras = optimizers, extras
        for name, each in extras.items():
            if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
                raise TypeError(f"extras[{name!r}] has no state_dict and load_state_dict")
        self._check_sendable()

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for each in self.optimizers for group in each.param_groups]

    def _check_sendable(self) -> None:
        """Find out now, and not when another worker is in need."""
        named = {f"extras[{name!r}]": each for name, each in self.extras.items()}
        for name, each in [*named.items(), *(("the optimizer", o) for o in self.optimizers)]:
            try:
                packed(each.state_dict())
            except (TypeError, ValueError) as error:
                raise TypeError(
                    f"the state of {name} cannot be sent, as nothing is pickled: {error}"
                ) from None

    def check_has_scheduler(self) -> None:
        """Most of PyTorch's schedulers mark their optimizer's step. One may lie in any extra."""
        if any(hasattr(each.step, "_wrapped_by_lr_sched") for each in self.optimizers):
            leaves, _ = tree_flatten_with_path(self.progress()["extras"])
            if not any(MappingKey("last_epoch") in path for path, _ in leaves):
                raise ValueError(
                    "a worker that joins later would begin the learning rate's schedule anew; "
                    'pass the scheduler to register, as in extras={"scheduler": scheduler}'
                )

    def progress(self) -> dict[str, Any]:
        """What follows from the number of steps, such as the learning rate."""
        return {
            "groups": [{k: v for k, v in each.items() if k != "params"} for each in self.groups],
            "extras": {name: each.state_dict() for name, each in self.extras.items()},
        }

    def load_progress(self, progress: Mapping[str, Any]) -> None:
        progress = _separate(progress)
        for name, each in self.extras.items():
            each.load_state_dict(_with_counters(progress["extras"][name], each.state_dict()))
        for own, given in zip(self.groups, progress["groups"], strict=True):
            own.update(given)

    def memory(self, roughly: bool = False) -> list[Any]:
        """The optimizers' state."""
        states = [each.state_dict() for each in self.optimizers]
        return [_with_moments(each, _roughened) for each in states] if roughly else states

    def load_memory(self, states: Iterable[Any]) -> None:
        for each, state in zip(self.optimizers, states, strict=True):
            each.load_state_dict(_with_moments(_separate(state), _restored))


def _separate(state: Any) -> Any:
    """A packet's tensors share one allocation, which any of them would keep alive."""
    return tree_map_only(Tensor, Tensor.clone, state)


def _with_counters(given: Any, own: Any) -> Any:
    """A packet has plain dicts, where `MultiStepLR` needs a `Counter`."""
    if isinstance(own, Counter):
        return Counter(given)
    if type(given) is dict and isinstance(own, dict):
        return {key: _with_counters(each, own.get(key)) for key, each in given.items()}
    if type(given) is list and isinstance(own, list) and len(given) == len(own):
        return [*map(_with_counters, given, own)]
    return given


def _with_moments(state: Mapping[str, Any], change: Any) -> dict[str, Any]:
    entries = {
        index: {key: change(key, each) for key, each in entry.items()}
        if isinstance(entry, Mapping)
        else entry
        for index, entry in state.get("state", {}).items()
    }
    return {**state, "state": entries} if entries else {**state}


def _roughened(key: object, moment: Any) -> Any:
    """A logarithm in each byte, as Adam divides every entry by its own size."""
    if not (isinstance(moment, Tensor) and moment.is_floating_point() and moment.numel() > 1):
        return moment
    if key in _MOMENTA:
        return {_ZEROS: [*moment.shape], "like": moment.new_empty(0)}
    if key not in _SQUARES or not moment.min() >= 0:
        return moment
    values = moment.float().nan_to_num(posinf=0)
    largest = values.max().clamp(min=torch.finfo().tiny)
    codes = (values / largest).log2_().mul_(_CODES_PER_DOUBLING).round_().add_(_LARGEST_CODE)
    return {_CODES: (codes.clamp_(min=1) * values.sign()).to(torch.uint8), "largest": largest}


def _restored(key: object, moment: Any) -> Any:
    if isinstance(moment, Mapping) and _ZEROS in moment:
        return moment["like"].new_zeros(moment[_ZEROS])
    if isinstance(moment, Mapping) and _CODES in moment:
        codes = moment[_CODES].float()
        sizes = (codes - _LARGEST_CODE).div_(_CODES_PER_DOUBLING).exp2_()
        return sizes.mul_(codes.sign()).mul_(moment["largest"])
    return moment
