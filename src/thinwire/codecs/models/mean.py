"""A server's weighted mean of its clients' packets."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from thinwire._kernels.cpu.scattered import NOT_FINITE, NOT_ZERO
from thinwire._kernels.dtypes import FLOAT32, Array, DType
from thinwire.arrays.uncompiled import uncompiled
from thinwire.codecs import wire
from thinwire.codecs.models import coding
from thinwire.codecs.models.division import WAVE, in_waves, surveyed
from thinwire.codecs.models.model import Blank, Model, view_of
from thinwire.codecs.models.outline import shown
from thinwire.codecs.models.packet import ModelPacket
from thinwire.codecs.settings import number
from thinwire.errors import DecodeError

_PIECE = 1 << 15  # values that stay in the cache
type _Decoded = tuple[int, Array, int]  # an array's number, its values, its survey's flags


def checked_weight(weight: Any) -> float:
    value = number("weight", weight.item() if hasattr(weight, "item") else weight)
    if not 0 <= value < math.inf:
        raise ValueError(f"weight must be finite and at least 0, not {weight!r}")
    return float(value)


class MeanChange:
    """The running mean of how arrays differ from `base`. What none changes stays bit for bit."""

    def __init__(self, base: Array) -> None:
        dtype = np.promote_types(_precise(base.dtype), "f8" if base.size <= _PIECE else "f4")
        self._base, self._mean = base.ravel(), np.zeros(base.size, dtype)

    def _pieces(self, values: Array) -> Iterator[tuple[Array, Array, Array]]:
        flat = values.ravel()
        for at in range(0, len(flat), _PIECE):
            yield self._mean[piece := slice(at, at + _PIECE)], self._base[piece], flat[piece]

    @np.errstate(all="ignore")
    def add(self, values: Array, share: float, is_finite: bool = False) -> None:
        """`share` is its weight over that of all so far, itself included."""
        for mean, base, own in self._pieces(values):
            change = np.subtract(own, base, dtype=mean.dtype)
            if not (is_finite or np.isfinite(change).all()):
                change[~np.isfinite(base)] = 0
            change -= mean
            change *= share
            mean += change

    @np.errstate(all="ignore")
    def write(self, out: Array) -> None:
        for mean, base, own in self._pieces(out):
            total = np.add(base, mean, dtype=mean.dtype)
            if base.dtype.kind in "iu":
                limits = np.iinfo(base.dtype)
                total = np.rint(total).clip(limits.min, math.nextafter(limits.max + 1, 0))
            own[...] = total > 0.5 if base.dtype == bool else total
            np.copyto(own, base, where=mean == 0)


def _precise(dtype: DType) -> DType:
    is_narrow_float = dtype.kind not in "biuc" and dtype.itemsize <= 4
    return FLOAT32 if is_narrow_float else np.promote_types(dtype, np.float64)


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
        does one that is not finite where the model is.
        """
        self._offered += 1
        label = f"packet {self._offered if name is None else repr(name)}"
        try:
            weight, decoded = checked_weight(weight), self._checked(packet)
        except (DecodeError, TypeError, ValueError) as error:
            raise type(error)(f"{label}: {error}") from None
        if weight:
            self._total += weight
            for array, values, flags in decoded:
                if array not in self._means and flags:
                    # A server may be far from its clients. The first one's values lose fewer bits.
                    is_own = weight == self._total and values.size <= _PIECE
                    self._means[array] = MeanChange(values.copy() if is_own else self._bases[array])
                if array in self._means:
                    self._means[array].add(values, weight / self._total, not flags & NOT_FINITE)

    def _checked(self, packet: Any) -> Iterable[_Decoded]:
        """A large one is decoded for this and again for the mean, to spare a model's memory."""
        if not (isinstance(packet, ModelPacket) or wire.holds_model(packet)):
            wire.check_start(b"" if isinstance(packet, wire.Packet) else wire.as_bytes(packet))
            raise DecodeError("it holds no model; encode a dict, or a difference from base=")
        packet = coding.checked(packet, 0, self._model)
        if not self._total:
            self._digest = self._present_digest()
        coding.arrays_in_base(packet, self._model, self._digest)
        kept = [*self._decoded(packet)] if packet.division.outline.nbytes.sum() < WAVE else []
        for array, values, flags in kept or self._decoded(packet):
            if flags & NOT_FINITE:
                theirs, ours = map(_without_finite, (values, self._bases[array]))
                if not np.array_equal(theirs, ours, equal_nan=True):
                    path = self._model.outline.path_of(array)
                    raise DecodeError(f"{shown(path)} is not finite just where the model's is")
        return kept or self._decoded(packet)

    def _present_digest(self) -> int:
        return coding.digest_of(self._model.outline, self._model.addresses)

    def _decoded(self, packet: ModelPacket) -> Iterator[_Decoded]:
        """Each of the model's arrays as the packet has it, and what its change may be."""
        outline, model = packet.division.outline, self._model
        arrays = model.arrays_for(outline, "the model")
        base, fed = model.addresses[arrays[outline.first_leaves]], defaultdict(list)
        for array, source in dict(zip(arrays.tolist(), outline.array_of, strict=True)).items():
            fed[source].append(array)
        is_surveyed = np.zeros(len(base), bool)
        for floats in outline.floats.values():
            is_surveyed[floats] = True
        for wave in in_waves(outline, np.arange(len(base))):
            (chosen := np.zeros(len(base), bool))[wave] = True
            scratch = Blank(outline, chosen)
            coding.decode_arrays(packet, chosen, scratch.addresses, packet.digests and base)
            flags = surveyed(outline, chosen, scratch.addresses, base)
            for source in wave.tolist():
                is_known = is_surveyed[source] and len(fed[source]) == 1
                for array in fed[source]:
                    yield array, scratch.array(source), flags[source] if is_known else _ANY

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


_ANY = NOT_FINITE | NOT_ZERO


def _without_finite(values: Array) -> Array:
    """Zeros in place of the finite values, and so what is infinite or NaN."""
    wide = values.astype(_precise(values.dtype))
    return np.where(np.isfinite(wide), 0, wide)
