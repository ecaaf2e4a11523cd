"""What stateful codecs carry from step to step.

State belongs to pieces of tensors, not to buffers, so it follows a parameter when buckets are
rearranged. A step writes beside the old state, which is replaced only if the step was finite.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from thinwire._kernels.device import Device, Flags
from thinwire._kernels.devices import HOST
from thinwire._kernels.dtypes import FLOAT64, FLOATS, Array, Buffer, DType, working
from thinwire._kernels.layout import Blend, Layout
from thinwire.arrays.interop import as_numpy

type Piece = tuple[int, int, int]  # tensor, position, count
type Slot = tuple[str, Piece]  # a piece's state of one role

RESIDUAL, REPLY_RESIDUAL = "residual", "reply residual"
DECAY = "weight decay"  # follows from the weights alone, and so is the same on all ranks

_LARGEST_UNIT = 1e100  # far past any rate over any loss scale, yet safe to divide by another
# What using a foreign object as saved state can raise; PyTorch's errors are RuntimeErrors.
MALFORMED = (AttributeError, LookupError, OverflowError, RuntimeError, TypeError, ValueError)


class Step(NamedTuple):
    """The state that a step continues, and its settings: one number, or one per tensor."""

    state: "State"
    momentum: Array | float = 0.0
    learning_rate: Array | float = 1.0
    loss_scale: Buffer | float = 1.0
    weight_decay: Array | float = 0.0
    weights: Callable[[int], Buffer] = [].__getitem__  # a tensor's, flat, if it has any decay


def per_segment(setting: Array | float, layout: Layout) -> Array:
    """A tensor that travels twice has a second number, one model further on."""
    tensors = layout.segments["tensor"]
    if isinstance(setting, np.ndarray):
        return setting[tensors % len(setting)]
    return np.full(len(tensors), setting)


class Entry(NamedTuple):
    values: Buffer
    unit: float  # what one of these values is worth; see `Store.blend`


class Store:
    """One kind of state for the segments of one layout, packed into one buffer."""

    def __init__(self, layout: Layout, device: Device) -> None:
        self.pieces, self.device = layout.pieces, device
        self._layout, self._dtype = layout, working(layout.dtype)
        self.units = device.zeros(len(self.pieces), FLOAT64)
        self._next_units: Buffer | None = None

    @functools.cached_property
    def values(self) -> Buffer:
        return self.device.zeros(self._layout.count, self._dtype)

    @functools.cached_property
    def next_values(self) -> Buffer:
        return self.device.empty(self._layout.count, self._dtype)

    @functools.cached_property
    def scratch(self) -> Buffer:
        """Kept between steps, since fresh pages cost more than a pass over the values."""
        return self.device.empty(self._layout.count, self._dtype)

    def unscaled(self, setting: Array | float, step: Step) -> Buffer:
        """Each segment's `setting` over the loss scale."""
        settings = per_segment(setting, self._layout)
        if isinstance(step.loss_scale, float):  # which spares a GPU an upload and a launch
            return self.device.put(settings / step.loss_scale)
        return self.device.put(settings) / self.device.put(step.loss_scale)

    def blend(self, units: Buffer, held: Buffer, decay: Buffer | float = 1.0) -> Blend:
        """Begin a step in which a value is worth `units`; segments in `held` sit it out.

        The old state is converted to the new units, so it keeps its worth when the loss scale or
        the learning rate changes.
        """
        self._next_units = self.device.where(held, 0.0, units)
        weights = self.units * decay / self.device.where(held, math.inf, units)
        return Blend(weights, self.values, self.next_values)

    def renew(self) -> None:
        """In place of `blend`, for a step that kept its units and is known to be finite."""
        self._next_units = self.units

    def finish(self, verdict: Callable[[Device], Buffer]) -> None:
        """End the step, if one has begun. The host need not know whether it is kept."""
        if (units := self._next_units) is None:
            return
        self._next_units = None
        if units is not self.units:
            unchanged = (units == 0) | ~verdict(self.device)
            self.device.copy_segments(self.values, self._layout, unchanged, self.next_values)
            self.units = self.device.where(unchanged, self.units, units)
        self.values, self.next_values = self.next_values, self.values

    def entries(self) -> dict[Piece, Entry]:
        rows = zip(self.pieces, self._layout.state_spans, self.units.tolist(), strict=True)
        return {piece: Entry(self.values[span], unit) for piece, span, unit in rows}

    def adopt(self, loose: dict[Piece, Entry]) -> None:
        units = np.zeros(len(self.pieces))
        for index, piece in enumerate(self.pieces):
            if piece in loose:
                values, units[index] = loose.pop(piece)
                if values.itemsize > self._dtype.itemsize:  # infinite state would never recover
                    values = values.clip(np.finfo(self._dtype).min, np.finfo(self._dtype).max)
                self.values[self._layout.state_spans[index]] = self.device.put(values)
        self.units = self.device.put(units)


class State:
    """Every kind of state (its role: "residual", "momentum", ...) for one set of tensors."""

    def __init__(self, saved: Iterable["Saved"] = ()) -> None:
        self._stores: dict[str, dict[tuple[Device, DType, tuple[Piece, ...]], Store]] = {}
        self._loose: dict[str, dict[Piece, Entry]] = {}
        self._finite: list[Flags] = []
        for each in saved:
            self._loose.setdefault(each.role, {})[each.piece] = Entry(each.values.copy(), each.unit)

    def store(self, role: str, layout: Layout, device: Device) -> Store:
        """The state of these segments, gathered from wherever it was."""
        stores, key = self._stores.setdefault(role, {}), (device, layout.dtype, layout.pieces)
        if (store := stores.get(key)) is None:
            loose, wanted = self._loose.setdefault(role, {}), set(layout.pieces)
            for old_key, old in list(stores.items()):
                if not wanted.isdisjoint(old.pieces):
                    loose.update(stores.pop(old_key).entries())
            store = stores[key] = Store(layout, device)
            store.adopt(loose)
        return store

    def note(self, finite: Flags) -> None:
        """Report on part of the current step."""
        self._finite.append(finite)

    @property
    def is_finite(self) -> bool:
        """Whether the current step has been finite so far. This waits for a GPU."""
        return bool(HOST.all_true(self._finite))

    def finish_step(self) -> None:
        """Keep the step's state if all of it was finite; otherwise forget the step."""
        finite, self._finite = self._finite, []
        verdicts: dict[Device, Buffer] = {}

        def verdict(device: Device) -> Buffer:
            if device not in verdicts:
                verdicts[device] = device.all_true(finite)
            return verdicts[device]

        for stores in self._stores.values():
            for store in stores.values():
                store.finish(verdict)

    def entries(self, role: str) -> dict[Piece, Entry]:
        """One kind of state, on the host."""
        found = dict(self._loose.get(role, {}))
        for store in self._stores.get(role, {}).values():
            found.update(store.entries())
        return {piece: Entry(as_numpy(values), unit) for piece, (values, unit) in found.items()}

    def save(self) -> dict[str, list[dict[str, Any]]]:
        """A copy, as plain containers and NumPy arrays."""
        return {
            role: [
                {"tensor": tensor, "position": position, "unit": unit, "values": values.copy()}
                for (tensor, position, _), (values, unit) in sorted(self.entries(role).items())
            ]
            for role in sorted(self._stores | self._loose)
        }


class Saved(NamedTuple):
    """An entry of a checkpoint. A hook's also has the share and view of `holdings.py`."""

    role: str
    piece: Piece
    values: Array
    unit: float
    share: Any = None
    view: Any = None

    @property
    def slot(self) -> Slot:
        return self.role, self.piece


def checked(saved: Saved) -> Saved:
    role, _, values, unit, *_ = saved
    if not isinstance(role, str):
        raise TypeError(f"{role!r} names no kind of state")
    is_vector = values.ndim == 1 and values.dtype in FLOATS
    if not (is_vector and np.isfinite(values).all() and abs(unit) < _LARGEST_UNIT):
        raise ValueError(f"{role} is not a vector of finite floats")
    return saved


def read_saved(saved: Any) -> list[Saved]:
    """Undo `State.save`. Arrays may have become tensors meanwhile."""
    found = []
    try:
        for role, entries in saved.items():
            for entry in map(dict, entries):
                values, tags = as_numpy(entry["values"]), map(entry.get, ("share", "view"))
                piece = int(entry["tensor"]), int(entry["position"]), values.size
                found.append(checked(Saved(role, piece, values, float(entry["unit"]), *tags)))
    except MALFORMED as error:
        raise ValueError(f"this is not saved codec state: {error!r}") from error
    return found
