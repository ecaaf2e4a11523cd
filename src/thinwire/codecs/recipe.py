"""One step of a codec with its momentum and error feedback, for packets and means alike."""

from typing import NamedTuple

import numpy as np

from thinwire._kernels.cpu.row_masks import idle_segments
from thinwire._kernels.cpu.tile_encoder import scan
from thinwire._kernels.dtypes import Array
from thinwire._kernels.layout import Blend, Layout, one_source
from thinwire.codecs.base import Codec
from thinwire.codecs.onebit import OneBit
from thinwire.codecs.state import State


class Step(NamedTuple):
    """The state that a step continues, and its settings: one number, or one per tensor."""

    state: State
    momentum: Array | float = 0.0
    learning_rate: Array | float = 1.0
    loss_scale: float = 1.0
    weight_decay: Array | float = 0.0


class Recipe(NamedTuple):
    """Momentum comes first, then feedback, then the codec."""

    codec: Codec
    feedback: bool = False
    momentum: bool = False

    @property
    def is_stateful(self) -> bool:
        return self.feedback or self.momentum

    @property
    def keeps_decay_momentum(self) -> bool:
        """Whether the rule in `weight_decay.py` applies."""
        return self.momentum and isinstance(self.codec, OneBit)

    def for_reply(self) -> "Recipe":
        return Recipe(self.codec.for_reply(), self.feedback)

    def encode(
        self,
        values: Array,
        layout: Layout,
        payload: Array,
        seed: int,
        step: Step,
        merged: Array | None = None,
    ) -> None:
        """Encode, and prepare the next state. `merged` marks a reply, with its own residual."""
        if not self.is_stateful:
            self.codec.encode(values, layout, payload, seed, merged=merged)
            return
        # DDP drops the mean of a parameter that no rank used, and with it whatever was sent.
        idle = np.zeros(len(layout.segments), bool)
        if layout.between_ranks:
            idle = idle_segments(values, layout)
        if not self.feedback:
            blend = _look_ahead(values, layout, step, idle)
            self.codec.encode(values, layout, payload, seed, blend)
            return
        store = step.state.store("residual" if merged is None else "reply residual", layout)
        if self.momentum:
            scan(values, layout, blend=_look_ahead(values, layout, step, idle, store.next_values))
            values, layout = store.next_values, layout.packed
        # A residual is a step that is owed to the weights; at a rate of zero none can be paid.
        units = per_segment(step.learning_rate, layout) / step.loss_scale
        blend = store.blend(units, held=idle | (units == 0))
        self.codec.encode(values, layout, payload, seed, blend, merged)
        sent = (payload[None], one_source(seed))
        step.state.note(self.codec.decode(*sent, layout.packed, blend.result, subtract=True))


def per_segment(setting: Array | float, layout: Layout) -> Array:
    tensors = layout.segments["tensor"]
    return setting[tensors] if isinstance(setting, np.ndarray) else np.full(len(tensors), setting)


def _look_ahead(
    values: Array, layout: Layout, step: Step, idle: Array, result: Array | None = None
) -> Blend:
    """Set m = mu * m + g, and return the blend g + mu * m."""
    store, momentum = step.state.store("momentum", layout), per_segment(step.momentum, layout)
    units = np.full(len(momentum), 1 / step.loss_scale)
    blend = store.blend(units, held=idle, decay=momentum)
    step.state.note(bool(np.isfinite(scan(values, layout, blend=blend, norm="max")).all()))
    return Blend(momentum, blend.result, store.scratch if result is None else result)
