"""What stateful codecs carry from step to step.

State belongs to pieces of tensors, not to buffers, so it follows a parameter when buckets are
rearranged. A step writes beside the old state, which is replaced only if the step was finite.
"""

import functools
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from thinwire._kernels.dtypes import Array, DType, working
from thinwire._kernels.layout import Blend, Layout
from thinwire.arrays.interop import as_numpy

Piece: TypeAlias = tuple[int, int, int]  # tensor, position, count


class Entry(NamedTuple):
    values: Array
    unit: float  # what one of these values is worth; see `Store.blend`


class Store:
    """One kind of state for the segments of one layout, packed into one buffer."""

    def __init__(self, layout: Layout) -> None:
        self.pieces = layout.pieces
        self._spans = [slice(at, at + n) for at, n in layout.segments[["state", "count"]].tolist()]
        self.values = np.zeros(layout.count, working(layout.dtype))
        self.units = np.zeros(len(self.pieces))
        self.next_values = np.empty_like(self.values)
        self._next_units: Array | None = None

    @functools.cached_property
    def scratch(self) -> Array:
        """Kept between steps, since fresh pages cost more than a pass over the values."""
        return np.empty_like(self.values)

    def blend(self, units: Array, held: Array, decay: Array | float = 1.0) -> Blend:
        """Begin a step in which a value is worth `units`; segments in `held` sit it out.

        The old state is converted to the new units, so it keeps its worth when the loss scale or
        the learning rate changes.
        """
        self._next_units = np.where(held, 0.0, units)
        weights = np.divide(self.units * decay, units, out=np.zeros(len(units)), where=~held)
        return Blend(weights, self.values, self.next_values)

    def finish(self, keep: bool) -> None:
        units, self._next_units = self._next_units, None
        if keep and units is not None:
            for index in np.flatnonzero(units == 0):
                self.next_values[self._spans[index]] = self.values[self._spans[index]]
                units[index] = self.units[index]
            self.values, self.next_values, self.units = self.next_values, self.values, units

    def entries(self) -> dict[Piece, Entry]:
        rows = zip(self.pieces, self._spans, self.units.tolist(), strict=True)
        return {piece: Entry(self.values[span], unit) for piece, span, unit in rows}

    def adopt(self, loose: dict[Piece, Entry]) -> None:
        for index, piece in enumerate(self.pieces):
            if piece in loose:
                self.values[self._spans[index]], self.units[index] = loose.pop(piece)


class State:
    """Every kind of state (its role: "residual", "momentum", ...) for one set of tensors."""

    def __init__(self) -> None:
        self._stores: dict[str, dict[tuple[DType, tuple[Piece, ...]], Store]] = {}
        self._loose: dict[str, dict[Piece, Entry]] = {}
        self._finite = True

    def store(self, role: str, layout: Layout) -> Store:
        """The state of these segments, gathered from wherever it was."""
        stores, key = self._stores.setdefault(role, {}), (layout.dtype, layout.pieces)
        if key not in stores:
            loose, tensors = self._loose.setdefault(role, {}), {piece[0] for piece in layout.pieces}
            for old_key, old in list(stores.items()):
                if any(piece[0] in tensors for piece in old.pieces):
                    loose.update(stores.pop(old_key).entries())
            stores[key] = Store(layout)
            stores[key].adopt(loose)
        return stores[key]

    def note(self, finite: bool) -> None:
        """Report on part of the current step."""
        self._finite &= finite

    @property
    def is_finite(self) -> bool:
        """Whether the current step has been finite so far."""
        return self._finite

    def finish_step(self) -> None:
        """Keep the step's state if all of it was finite; otherwise forget the step."""
        for stores in self._stores.values():
            for store in stores.values():
                store.finish(self._finite)
        self._finite = True

    def entries(self, role: str) -> dict[Piece, Entry]:
        found = dict(self._loose.get(role, {}))
        for store in self._stores.get(role, {}).values():
            found.update(store.entries())
        return found

    def save(self) -> dict[str, list[dict[str, Any]]]:
        """A copy, as plain containers and NumPy arrays."""
        return {
            role: [
                {"tensor": tensor, "position": position, "unit": unit, "values": values.copy()}
                for (tensor, position, _), (values, unit) in sorted(self.entries(role).items())
            ]
            for role in sorted(self._stores | self._loose)
        }

    @classmethod
    def load(cls, saved: Any) -> "State":
        """Undo `save`. Arrays may have become tensors meanwhile."""
        state = cls()
        try:
            for role, entries in saved.items():
                loose = state._loose[role] = {}
                for entry in entries:
                    values, unit = as_numpy(entry["values"]).copy(), float(entry["unit"])
                    if values.ndim != 1 or not (np.isfinite(values).all() and np.isfinite(unit)):
                        raise ValueError(f"{role} is not a finite vector")
                    piece = (int(entry["tensor"]), int(entry["position"]), values.size)
                    loose[piece] = Entry(values, unit)
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
            raise ValueError(f"this is not saved codec state: {error!r}") from error
        return state
