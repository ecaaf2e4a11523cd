"""One step of a codec with its momentum and error feedback, for packets and means alike."""

from typing import NamedTuple

import numpy as np

from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import BOOL, Array, Buffer
from thinwire._kernels.layout import Blend, Layout, one_source
from thinwire.codecs.base import Codec
from thinwire.codecs.onebit import OneBit
from thinwire.codecs.state import State


class Step(NamedTuple):
    """The state that a step continues, and its settings: one number, or one per tensor."""

    state: State
    momentum: Array | float = 0.0
    learning_rate: Array | float = 1.0
    loss_scale: Buffer | float = 1.0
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
        values: Buffer,
        layout: Layout,
        payload: Buffer,
        seed: int,
        step: Step,
        merged: Buffer | None = None,
    ) -> None:
        """Encode, and prepare the next state. `merged` marks a reply, with its own residual."""
        if not self.is_stateful:
            self.codec.encode(values, layout, payload, seed, merged=merged)
            return
        # DDP drops the mean of a parameter that no rank used, and with it whatever was sent.
        device = device_of(values)
        if layout.between_ranks:
            idle = device.idle_segments(values, layout)
        else:
            idle = device.zeros(len(layout.segments), BOOL)
        if not self.feedback:
            blend = _look_ahead(values, layout, step, idle)
            self.codec.encode(values, layout, payload, seed, blend)
            return
        store = step.state.store("residual" if merged is None else "reply residual", layout, device)
        if self.momentum:
            blend = _look_ahead(values, layout, step, idle, store.next_values)
            device.scan(values, layout, blend=blend)
            values, layout = store.next_values, layout.packed
        # A residual is a step that is owed to the weights; at a rate of zero none can be paid.
        units = device.put(per_segment(step.learning_rate, layout)) / device.put(step.loss_scale)
        blend = store.blend(units, held=idle | (units == 0))
        self.codec.encode(values, layout, payload, seed, blend, merged)
        sent = (payload[None], one_source(seed))
        step.state.note(self.codec.decode(*sent, layout.packed, blend.result, subtract=True))


def per_segment(setting: Array | float, layout: Layout) -> Array:
    tensors = layout.segments["tensor"]
    return setting[tensors] if isinstance(setting, np.ndarray) else np.full(len(tensors), setting)


def _look_ahead(
    values: Buffer, layout: Layout, step: Step, idle: Buffer, result: Buffer | None = None
) -> Blend:
    """Set m = mu * m + g, and return the blend g + mu * m."""
    device = device_of(values)
    store = step.state.store("momentum", layout, device)
    momentum = device.put(per_segment(step.momentum, layout))
    units = device.put(np.ones(len(momentum))) / device.put(step.loss_scale)
    blend = store.blend(units, held=idle, decay=momentum)
    step.state.note(device.isfinite(device.scan(values, layout, blend=blend, norm="max")))
    return Blend(momentum, blend.result, store.scratch if result is None else result)
