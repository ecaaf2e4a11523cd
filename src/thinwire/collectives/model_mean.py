"""The parts of `Group.mean` that are particular to a whole model."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from thinwire._kernels.cpu.scattered import copy_arrays
from thinwire._kernels.dtypes import BYTE, Array
from thinwire.codecs.base import Codec
from thinwire.codecs.models.coding import steps_of
from thinwire.codecs.models.division import floats_among, lossy_arrays, of_both_signs
from thinwire.codecs.models.mean import MeanChange
from thinwire.codecs.models.model import Blank, Model
from thinwire.codecs.recipe import UNCOMPRESSED
from thinwire.codecs.state import State, Step
from thinwire.codecs.stateful import Stateful, recipe_of
from thinwire.collectives.mean_bundles import Bundles, Part
from thinwire.collectives.transport import Transport, Wait, as_bytes

_MOST_WASTED = 1 / 256  # of the bytes sent, on the gaps between arrays and on what is not floats


class ModelMean:
    """One rank's model, copied to where its mean will be.

    Floats go through the engine. The other arrays go whole to every rank, unless all have the same.
    """

    def __init__(
        self, tree: Any, codec: Codec | Stateful, key: object, where: str, weight: float | None
    ) -> None:
        model, self._recipe = Model(tree), recipe_of(codec)
        self.outline = outline = model.outline
        self._devices = model.devices
        self._blank = blank = Blank(outline)
        blank.clear_gaps()
        copy_arrays(outline.all_blocks, blank.addresses, model.addresses)
        if weight == 0:  # which would not cancel a NaN
            blank.buffer[:] = 0
        self.is_compressed = self._recipe.codec != UNCOMPRESSED.recipe.codec
        self._is_lossy, self.is_usual = np.zeros(len(outline.forms), bool), False
        if self.is_compressed:
            chosen = of_both_signs(outline, self._recipe.codec, blank.addresses)
            self._is_lossy = lossy_arrays(outline, chosen, blank.addresses, None)
            self.is_usual = bool((self._is_lossy == outline.compressible).all())
        self._steps = steps_of(codec, outline, self._is_lossy.nonzero()[0].tolist(), key, where)
        self._others = [*map(blank.array, outline.not_floats)]
        self._message = np.concatenate([np.empty(0, BYTE), *map(as_bytes, self._others)])
        self.digest = xxhash.xxh3_64_digest(self._message.data)

    def as_flat_floats(self) -> Array:
        """All its memory, if nearly all is floats of one type that travel as they are; or none."""
        floats, buffer = self.outline.floats, self._blank.buffer
        if self._recipe == UNCOMPRESSED.recipe and len(floats) == 1:
            [(dtype, arrays)] = floats.items()
            if self.outline.nbytes[arrays].sum() >= (1 - _MOST_WASTED) * len(buffer):
                return buffer.view(dtype)
        return buffer[:0]

    def restore_others(self) -> None:
        """After a mean of `as_flat_floats`, which takes them for floats too."""
        for out, own in self._others_in(self._message):
            out.ravel()[:] = own

    def _others_in(self, messages: Array) -> Iterator[tuple[Array, Array]]:
        """Each of the other arrays, and its values in a message or in rows of them."""
        start = 0
        for out in self._others:
            yield out, messages[..., start : start + out.nbytes].view(out.dtype)
            start += out.nbytes

    def agree_on_lossy_arrays(self, transport: Transport) -> None:
        """Unless all ranks' models are usual: an array that any rank must keep exact stays so."""
        everyones = np.frombuffer(transport.gather(self._is_lossy.tobytes()), bool)
        self._is_lossy = np.logical_and.reduce(everyones.reshape(transport.size, -1))

    def parts(self, bundles: Bundles) -> list[Part]:
        outline, buffer, parts = self.outline, self._blank.buffer, []
        offsets = self._blank.offsets.tobytes()
        kinds = [(UNCOMPRESSED.recipe, ~self._is_lossy)]
        if self._recipe.transforms:  # each array has state of its own
            for array in self._is_lossy.nonzero()[0].tolist():
                values, (_, dtype, shape) = self._blank.array(array).ravel(), outline.forms[array]
                bundle = bundles.of_array(self._recipe, dtype, shape)
                parts.append((bundle, self._steps[array], values, values))
        else:
            kinds.append((self._recipe, self._is_lossy))
        for recipe, chosen in kinds:
            for dtype, arrays in floats_among(outline, chosen):
                bundle = bundles.of_arrays(outline, recipe, dtype, arrays.tobytes(), offsets)
                parts.append((bundle, Step(State()), buffer.view(dtype), buffer.view(dtype)))
        return parts

    def start_others(self, transport: Transport, weights: Array) -> Wait:
        rows = np.empty((transport.size, len(self._message)), BYTE)
        rows[transport.rank], peers = self._message, transport.peers
        arrived = transport.start(dict.fromkeys(peers, self._message), {p: rows[p] for p in peers})

        def average() -> None:
            arrived()
            ranks = np.flatnonzero(weights)
            shares = weights[ranks] / weights[ranks].cumsum()
            for out, everyones in self._others_in(rows[ranks]):
                mean = MeanChange(everyones[0])
                for values, share in zip(everyones, shares.tolist(), strict=True):
                    mean.add(values, share)
                mean.write(out)

        return average

    def result(self) -> Any:
        return self._blank.model(self._devices)
