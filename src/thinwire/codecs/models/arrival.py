"""A client's packet, seen as values for each of the server's arrays."""

from collections import defaultdict
from collections.abc import Container, Iterator

import numpy as np

from thinwire._kernels.cpu.scattered import NOT_FINITE, NOT_ZERO
from thinwire._kernels.dtypes import FLOATS, Array
from thinwire.codecs.models import coding, lossy
from thinwire.codecs.models.division import in_waves, surveyed
from thinwire.codecs.models.model import Blank, Model, view_of
from thinwire.codecs.models.outline import matching_arrays, shown
from thinwire.codecs.models.packet import ModelPacket
from thinwire.errors import DecodeError


class Arrival:
    """All of it is checked first. Decoding it twice, a wave at a time, spares a model's memory."""

    def __init__(self, packet: ModelPacket, model: Model, few: int) -> None:
        """Arrays of up to `few` values always come whole, and not as changes."""
        self._packet, self._outline, self._model = packet, packet.division.outline, model
        arrays, self._own = matching_arrays(self._outline, model.outline, "the model")
        self._base = model.addresses[self._own]
        self._fed = defaultdict(list)  # the model's arrays, for each of the packet's
        sources = dict(zip(arrays.tolist(), self._outline.array_of, strict=True))
        for array, source in sources.items():
            self._fed[source].append(array)
        # Adding the base to a lossy difference would only be undone, unless its array is tied.
        is_untied = np.array([self._fed[s] == [a] for s, a in enumerate(self._own.tolist())], bool)
        is_difference = packet.division.is_lossy & bool(packet.digests)
        self._is_change = is_difference & is_untied & (self._outline.counts > few)
        self.changed: set[int] = set()  # the model's arrays that may differ in the packet
        self._waves = in_waves(self._outline, np.arange(len(self._base)))
        for wave in self._waves:
            self._last = self._checked(wave)

    def _decoded(self, sources: Array) -> tuple[Array, Array, Blank]:
        """Which of these arrays are whole, which are changes, and their values."""
        (chosen := np.zeros(len(self._base), bool))[sources] = True
        scratch, packet = Blank(self._outline, chosen), self._packet
        whole, changes = chosen & ~self._is_change, chosen & self._is_change
        if whole.any():
            coding.decode_arrays(packet, whole, scratch.addresses, packet.digests and self._base)
        if changes.any():
            lossy.decode(packet, changes, scratch.addresses, None)
        return whole, changes, scratch

    def _checked(self, wave: Array) -> Blank:
        whole, changes, scratch = self._decoded(wave)
        survey = surveyed(self._outline, whole, scratch.addresses, self._base)
        survey |= surveyed(self._outline, changes, scratch.addresses, None)
        for source in wave.tolist():
            for array in self._fed[source]:
                is_known = (
                    self._outline.forms[source].dtype in FLOATS and array == self._own[source]
                )
                flags = survey[source] if is_known else NOT_FINITE | NOT_ZERO
                if flags & NOT_FINITE:
                    self._check_finite(array, scratch.array(source))
                if flags:
                    self.changed.add(array)
        return scratch

    @np.errstate(invalid="ignore")
    def _check_finite(self, array: int, theirs: Array) -> None:
        outline = self._model.outline
        ours = view_of(outline.forms[array], int(self._model.addresses[array]))
        where = ~(np.isfinite(theirs) & np.isfinite(ours))
        if not np.array_equal(theirs[where], ours[where], equal_nan=True):
            path = outline.path_of(array)
            raise DecodeError(f"{shown(path)} is not finite just where the model's is")

    def values(self, wanted: Container[int]) -> Iterator[tuple[int, Array, bool]]:
        """Each of these arrays of the model, the packet's values, and whether they are changes."""
        for wave in self._waves:
            due = {a: s for s in wave.tolist() for a in self._fed[s] if a in wanted}
            if due:
                is_last = wave is self._waves[-1]
                scratch = self._last if is_last else self._decoded(np.array([*due.values()]))[-1]
                for array, source in due.items():
                    yield array, scratch.array(source), self._is_change.item(source)
