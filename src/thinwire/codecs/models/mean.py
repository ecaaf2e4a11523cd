"""A server's weighted mean of its clients' packets."""

import math
from collections import defaultdict
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from thinwire._kernels.cpu import running_mean
from thinwire._kernels.cpu.scattered import NOT_FINITE, NOT_ZERO
from thinwire._kernels.dtypes import BOOL, BYTE, FLOAT32, FLOAT64, FLOATS, INTEGERS, Array, DType
from thinwire.arrays.uncompiled import uncompiled
from thinwire.codecs import wire
from thinwire.codecs.models import coding
from thinwire.codecs.models.division import in_waves, surveyed
from thinwire.codecs.models.model import Blank, Model, view_of
from thinwire.codecs.models.outline import matching_arrays, shown
from thinwire.codecs.models.packet import ModelPacket
from thinwire.codecs.settings import number
from thinwire.errors import DecodeError

_SMALL = 1 << 15  # values in an array that can afford more memory
_KNOWN = {*FLOATS, *INTEGERS}
_ANY = NOT_FINITE | NOT_ZERO


def checked_weight(weight: Any) -> float:
    value = number("weight", weight.item() if hasattr(weight, "item") else weight)
    if not 0 <= value < math.inf:
        raise ValueError(f"weight must be finite and at least 0, not {weight!r}")
    return float(value)


class MeanChange:
    """The running mean of how arrays differ from `base`. What none changes stays bit for bit."""

    def __init__(self, base: Array) -> None:
        reals = _as_reals(base)
        dtype = FLOAT64 if base.size <= _SMALL else _precise(reals.dtype)
        self._base, self._mean = base, np.zeros(len(reals), dtype)

    def add(self, values: Array, share: float) -> None:
        """`share` is its weight over that of all so far, itself included."""
        running_mean.add(self._mean, _as_reals(self._base), _as_reals(values), share)

    def write(self, out: Array) -> None:
        running_mean.write(self._mean, _as_reals(self._base), reals := _as_reals(out))
        if not np.may_share_memory(reals, out):
            out.ravel()[:] = reals
            np.copyto(out.ravel(), self._base.ravel(), where=self._mean == 0)


def _as_reals(values: Array) -> Array:
    """Flat, in a type that kernels know. Booleans and floats of 8 bits are copied."""
    flat = values.ravel()
    if flat.dtype.kind == "c":
        return flat.view(flat.real.dtype)
    if flat.dtype in _KNOWN:
        return flat
    return flat.astype(BYTE if flat.dtype == BOOL else FLOAT32)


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
            weight, arrival = checked_weight(weight), _Arrival(self._checked(packet), self._model)
            changed = self._changed(arrival)
        except (DecodeError, TypeError, ValueError) as error:
            raise type(error)(f"{label}: {error}") from None
        if weight:
            self._total += weight
            for array, values in arrival.again({*changed, *self._means}):
                if array not in self._means:
                    # A server may be far from its clients. The first one's values lose fewer bits.
                    is_own = weight == self._total and values.size <= _SMALL
                    self._means[array] = MeanChange(values.copy() if is_own else self._bases[array])
                self._means[array].add(values, weight / self._total)

    def _checked(self, packet: Any) -> ModelPacket:
        if not (isinstance(packet, ModelPacket) or wire.holds_model(packet)):
            wire.check_start(b"" if isinstance(packet, wire.Packet) else wire.as_bytes(packet))
            raise DecodeError("it holds no model; encode a dict, or a difference from base=")
        packet = coding.checked(packet, 0, self._model)
        if not self._total:
            self._digest = self._present_digest()
        coding.arrays_in_base(packet, self._model, self._digest)
        return packet

    def _changed(self, arrival: "_Arrival") -> list[int]:
        changed = []
        for array, values, flags in arrival.surveyed():
            if flags & NOT_FINITE and values.dtype.kind not in "biu":
                theirs, ours = map(_without_finite, (values, self._bases[array]))
                if not np.array_equal(theirs, ours, equal_nan=True):
                    path = self._model.outline.path_of(array)
                    raise DecodeError(f"{shown(path)} is not finite just where the model's is")
            if flags:
                changed.append(array)
        return changed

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


class _Arrival:
    """A packet's values for each of a model's arrays, decoded a wave at a time."""

    def __init__(self, packet: ModelPacket, model: Model) -> None:
        self._packet, self._outline = packet, packet.division.outline
        arrays, self._own = matching_arrays(self._outline, model.outline, "the model")
        self._base, self._fed = model.addresses[self._own], defaultdict(list)
        for array, source in dict(
            zip(arrays.tolist(), self._outline.array_of, strict=True)
        ).items():
            self._fed[source].append(array)
        self._waves = in_waves(self._outline, np.arange(len(self._base)))
        self._last: Blank | None = None

    def _decoded(self, wave: Array) -> tuple[Array, Blank]:
        (chosen := np.zeros(len(self._base), bool))[wave] = True
        scratch, packet = Blank(self._outline, chosen), self._packet
        coding.decode_arrays(packet, chosen, scratch.addresses, packet.digests and self._base)
        return chosen, scratch

    def surveyed(self) -> Iterator[tuple[int, Array, int]]:
        """Each array's number and values, and what its change may be."""
        for wave in self._waves:
            chosen, scratch = self._decoded(wave)
            flags, self._last = (
                surveyed(self._outline, chosen, scratch.addresses, self._base),
                scratch,
            )
            for source in wave.tolist():
                is_known = self._outline.forms[source].dtype in FLOATS
                for array in self._fed[source]:
                    is_own = is_known and array == self._own[source]
                    yield array, scratch.array(source), flags[source] if is_own else _ANY

    def again(self, wanted: Container[int]) -> Iterator[tuple[int, Array]]:
        """After `surveyed`. Decoding all but its last wave twice spares a model's memory."""
        for wave in reversed(self._waves):
            due = [(a, s) for s in wave.tolist() for a in self._fed[s] if a in wanted]
            scratch, self._last = self._last, None
            if due:
                scratch = scratch or self._decoded(np.array([s for _, s in due]))[1]
                yield from ((array, scratch.array(source)) for array, source in due)


def _without_finite(values: Array) -> Array:
    """Zeros in place of the finite values, and so what is infinite or NaN."""
    wide = values.astype(_precise(values.dtype))
    return np.where(np.isfinite(wide), 0, wide)
