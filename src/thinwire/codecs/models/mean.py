"""A server's weighted mean of its clients' packets."""

import math
from typing import Any

import numpy as np

from thinwire._kernels.cpu import running_mean
from thinwire._kernels.dtypes import BOOL, BYTE, FLOAT32, FLOAT64, FLOATS, INTEGERS, Array
from thinwire.arrays.uncompiled import uncompiled
from thinwire.codecs import wire
from thinwire.codecs.models import coding
from thinwire.codecs.models.arrival import Arrival
from thinwire.codecs.models.model import Blank, Model, view_of
from thinwire.codecs.models.packet import ModelPacket
from thinwire.codecs.settings import number
from thinwire.errors import DecodeError

_SMALL = 1 << 15  # values in an array that can afford more memory
_KNOWN = {*FLOATS, *INTEGERS}


def checked_weight(weight: Any) -> float:
    value = number("weight", weight.item() if hasattr(weight, "item") else weight)
    if not 0 <= value < math.inf:
        raise ValueError(f"weight must be finite and at least 0, not {weight!r}")
    return float(value)


class MeanChange:
    """The running mean of how arrays differ from `base`. What none changes stays bit for bit."""

    def __init__(self, base: Array) -> None:
        is_narrow_float = base.dtype.kind not in "biuc" and base.itemsize <= 4
        dtype = FLOAT32 if is_narrow_float and base.size > _SMALL else FLOAT64
        self._base = base
        self._mean = np.zeros(base.size * (2 if base.dtype.kind == "c" else 1), dtype)

    def add(self, values: Array, share: float, is_change: bool = False) -> None:
        """`share` is its weight over that of all so far, itself included."""
        running_mean.add(self._mean, self._reals(self._base), self._reals(values), share, is_change)

    def write(self, out: Array) -> None:
        running_mean.write(self._mean, self._reals(self._base), reals := self._reals(out))
        if not np.may_share_memory(reals, out):
            out.ravel()[:] = reals
            np.copyto(out.ravel(), self._base.ravel(), where=self._mean == 0)

    def _reals(self, values: Array) -> Array:
        """Flat, in a type that kernels know. Booleans and floats of 8 bits are copied."""
        flat = values.ravel()
        if flat.dtype.kind == "c":
            return flat.view(flat.real.dtype)
        if flat.dtype in _KNOWN:
            return flat
        with np.errstate(invalid="ignore"):
            return flat.astype(BYTE if flat.dtype == BOOL else self._mean.dtype)


class PacketMean:
    """The weighted mean of packets that are added one at a time, in the memory of one model.

    `model` is the server's own, such as its `state_dict()`; `result` raises if it has changed,
    unless it was copied, as strided arrays and a GPU's are. A packet holds a model like it, or a
    difference from it. Integers are rounded to the nearest.
    """

    @uncompiled
    def __init__(self, model: Any) -> None:
        self._model = base = Model(model)
        self._bases = [*map(view_of, base.outline.forms, base.addresses.tolist())]
        self._means: dict[int, MeanChange] = {}
        self._digest = 0  # of the model, when the first packet was added
        self._total, self._offered = 0.0, 0

    @uncompiled
    def add(self, packet: Any, weight: float = 1, *, name: object = None) -> None:
        """Add a packet or its bytes.

        A bad one changes nothing, and raises `DecodeError` with its `name`, or else its number. So
        does one that is finite in other places than the model.
        """
        self._offered += 1
        label = f"packet {self._offered if name is None else repr(name)}"
        try:
            weight = checked_weight(weight)
            arrival = Arrival(self._checked(packet), self._model, _SMALL)
        except (DecodeError, TypeError, ValueError) as error:
            raise type(error)(f"{label}: {error}") from None
        if weight:
            self._total += weight
            for array, values, is_change in arrival.values({*arrival.changed, *self._means}):
                if array not in self._means:
                    # A server may be far from its clients. The first one's values lose fewer bits.
                    is_own = weight == self._total and values.size <= _SMALL
                    self._means[array] = MeanChange(values.copy() if is_own else self._bases[array])
                self._means[array].add(values, weight / self._total, is_change)

    def _checked(self, packet: Any) -> ModelPacket:
        if not (isinstance(packet, ModelPacket) or wire.holds_model(packet)):
            wire.check_start(b"" if isinstance(packet, wire.Packet) else wire.as_bytes(packet))
            raise DecodeError("it holds no model; encode a dict, or a difference from base=")
        packet = coding.checked(packet, 0, self._model)
        if not self._total:
            self._digest = self._present_digest()
        coding.arrays_in_base(packet, self._model, self._digest)
        return packet

    def _present_digest(self) -> int:
        return coding.digest_of(self._model.outline, self._model.addresses)

    @uncompiled
    def result(self) -> Any:
        """A new model like the one given. More packets may be added afterwards."""
        if not self._total:
            raise ValueError("no packet with a weight above 0 has been added")
        if self._present_digest() != self._digest:  # the means are of changes from it
            raise RuntimeError(
                "the model has changed since the first packet was added; make a new PacketMean "
                "for each round, or give it a copy of the model"
            )
        blank = Blank(self._model.outline)
        for array, base in enumerate(self._bases):
            if array in self._means:
                self._means[array].write(blank.array(array))
            else:
                blank.array(array)[...] = base
        return blank.model(self._model.devices)
