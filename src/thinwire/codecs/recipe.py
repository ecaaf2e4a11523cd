"""One step of a codec with its momentum and error feedback, for packets and means alike."""

from typing import NamedTuple

import numpy as np

from thinwire._kernels.device import Device
from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import BOOL, FLOAT16, Array, Buffer
from thinwire._kernels.layout import Blend, Layout, one_source
from thinwire.codecs.base import Codec
from thinwire.codecs.onebit import OneBit
from thinwire.codecs.state import State

_FLOAT16_MAX = float(np.finfo(FLOAT16).max)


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
        role = "residual" if merged is None else "reply residual"
        blend = feedback_blend(role, layout, device, step, idle)
        if self.momentum:
            device.scan(values, layout, blend=_look_ahead(values, layout, step, idle, blend.result))
            values, layout = blend.result, layout.packed
        if layout.dtype == FLOAT16:
            values, in_place = _within_float16(values, layout, blend)
            self.codec.encode(values, layout.packed, payload, seed, in_place, merged)
        else:
            self.codec.encode(values, layout, payload, seed, blend, merged)
        sent = (payload[None], one_source(seed))
        step.state.note(self.codec.decode(*sent, layout.packed, blend.result, subtract=True))

    def reply(
        self,
        payloads: Buffer,
        sources: Array,
        layout: Layout,
        scratch: Buffer,
        payload: Buffer,
        seed: int,
        step: Step,
    ) -> None:
        """As the codec's `reply`. Feedback applies to it, but momentum does not."""
        if self.feedback:
            step.state.note(self.codec.decode(payloads, sources, layout, scratch))
            recipe = Recipe(self.codec.for_reply(), feedback=True)
            recipe.encode(scratch, layout, payload, seed, step, payloads)
        else:
            step.state.note(self.codec.reply(payloads, sources, layout, scratch, payload, seed))


def per_segment(setting: Array | float, layout: Layout) -> Array:
    tensors = layout.segments["tensor"]
    return setting[tensors] if isinstance(setting, np.ndarray) else np.full(len(tensors), setting)


def _unscaled(units: Array, device: Device, step: Step) -> Buffer:
    """A scale that the host knows is applied there, which spares a GPU an upload and a launch."""
    if isinstance(step.loss_scale, float):
        return device.put(units / step.loss_scale)
    return device.put(units) / device.put(step.loss_scale)


def feedback_blend(role: str, layout: Layout, device: Device, step: Step, idle: Buffer) -> Blend:
    """Begin a step of the residual in `role`, and return the blend that adds it."""
    # A residual is a step that is owed to the weights; at a rate of zero none can be paid.
    units = _unscaled(per_segment(step.learning_rate, layout), device, step)
    return step.state.store(role, layout, device).blend(units, held=idle | (units == 0))


def _within_float16(values: Buffer, layout: Layout, blend: Blend) -> tuple[Buffer, Blend | None]:
    """Apply `blend`, and return what can be sent of it. The rest stays in the residual.

    A residual past float16's range would otherwise make this step, and all later ones, infinite.
    """
    device, owed = device_of(values), blend.result
    largest = device.scan(values, layout, blend=blend, norm="max")
    if device.is_host and (largest <= _FLOAT16_MAX).all():  # looking would stall a GPU
        return owed, None
    limited = device.where(device.isfinite(owed), owed.clip(-_FLOAT16_MAX, _FLOAT16_MAX), owed)
    # This blend changes nothing, but obliges a codec to show what is not finite.
    return limited, Blend(0 * blend.weights, limited, limited)


def _look_ahead(
    values: Buffer, layout: Layout, step: Step, idle: Buffer, result: Buffer | None = None
) -> Blend:
    """Set m = mu * m + g, and return the blend g + mu * m."""
    device = device_of(values)
    store = step.state.store("momentum", layout, device)
    momentum = device.put(per_segment(step.momentum, layout))
    units = _unscaled(np.ones(len(momentum)), device, step)
    blend = store.blend(units, held=idle, decay=momentum)
    step.state.note(device.isfinite(device.scan(values, layout, blend=blend, norm="max")))
    return Blend(momentum, blend.result, store.scratch if result is None else result)
