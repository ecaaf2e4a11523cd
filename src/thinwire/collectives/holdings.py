"""The state that a rank keeps, told in terms of parameters, so that it can move.

It can move to another order in memory, and with all ranks' states at hand to other ranks. What a
residual has not yet sent is then still sent.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from thinwire._kernels.dtypes import Array
from thinwire.codecs.state import MALFORMED, REPLY_RESIDUAL, RESIDUAL, Saved, Slot, State, checked


class View(NamedTuple):
    """Where a tensor's values lie in its parameter, if that is stored in C order."""

    parameter: int
    offset: int
    shape: Sequence[int]
    strides: Sequence[int]  # in values

    def plain(self) -> list[Any]:
        return [self.parameter, self.offset, [*self.shape], [*self.strides]]

    def window(self, values: Array) -> Any:
        offset, *strides = np.multiply([self.offset, *self.strides], values.itemsize).tolist()
        return np.ndarray(tuple(self.shape), values.dtype, values, offset, strides).flat


def strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


class Holdings(NamedTuple):
    """`slots` are as in a plan. `views` has each tensor's, beginning with the whole parameters."""

    slots: dict[Slot, float]
    views: Sequence[View]

    def tag(self, saved: dict[str, list[dict[str, Any]]]) -> None:
        """Add its share and view to each entry of a saved state."""
        for role, entries in saved.items():
            for entry in entries:
                slot = role, (entry["tensor"], entry["position"], len(entry["values"]))
                entry["share"], entry["view"] = self._tags(slot)

    def check_own(self, entries: Sequence[Saved]) -> None:
        """Refuse what no rank in this place can have saved. Shards' owners change with freezing."""
        for each in entries:
            tensor, position, count = each.piece
            view = self.views[tensor] if tensor in range(len(self.views)) else None
            may_move = view and (view.parameter != tensor or repr(each.view) != repr(view.plain()))
            if each.slot not in self.slots and not may_move:
                raise ValueError(
                    f"the state has a {each.role} for {count} values from {position} on in tensor "
                    f"{tensor}, and this rank keeps none such"
                )

    def take_over(self, entries: Sequence[Saved], of_all_ranks: bool = False) -> State:
        """The state that goes on from this rank's own `entries`, or from all earlier ranks'."""
        if not of_all_ranks and self._fit(entries):
            return State(entries)
        try:
            with np.errstate(all="ignore"):
                return State([*map(checked, self._moved(entries, of_all_ranks))])
        except MALFORMED as error:
            raise ValueError(f"the state does not fit this rank's tensors: {error}") from error

    def _fit(self, entries: Sequence[Saved]) -> bool:
        """Whether they can be used as they are. Those of format 1 do not say where they lay."""
        return all(
            each.slot in self.slots
            and repr((each.share, each.view)) in ("(None, None)", repr(self._tags(each.slot)))
            for each in entries
        )

    def _tags(self, slot: Slot) -> tuple[float, list[Any]]:
        return self.slots[slot], self.views[slot[1][0]].plain()

    def _moved(self, entries: Sequence[Saved], of_all_ranks: bool) -> Iterator[Saved]:
        shares = {(role, tensor): share for (role, (tensor, *_)), share in self.slots.items()}
        found, wanted = defaultdict(list), defaultdict(list)
        for entry in entries:
            tensor, role = entry.piece[0], RESIDUAL if entry.role == REPLY_RESIDUAL else entry.role
            if entry.view is None and of_all_ranks:
                raise ValueError("it has format 1, so each rank must load its own")
            if entry.view is None:
                share = shares[role, tensor] if role == entry.role else 1.0
                entry = entry._replace(share=share, view=self.views[tensor])
            if entry.share:  # a warm start has none, and begins again
                found[role, entry.view[0]].append(entry)
        for (role, piece), share in sorted(self.slots.items()):
            wanted[role, self.views[piece[0]].parameter].append((piece, share))

        for (role, parameter), parts in found.items():
            mean = np.zeros(math.prod(self.views[parameter].shape))  # what these entries add to it
            for part in parts:
                _, at, count = part.piece
                added = part.values.astype(float) * (part.unit * part.share)
                View(*part.view).window(mean)[at : at + count] += added
            for (tensor, at, count), share in wanted[role, parameter]:
                if tensor == wanted[role, parameter][0][0][0]:  # where the values first travel
                    window = self.views[tensor].window(mean)
                    values = window[at : at + count] / (1 if of_all_ranks else share)
                    window[at : at + count] = 0
                    yield Saved(
                        role, (tensor, at, count), values.astype(parts[0].values.dtype), 1.0
                    )
            if not of_all_ranks and mean.any():
                raise ValueError(
                    "other ranks now send some of it; load a list of all ranks' states"
                )
