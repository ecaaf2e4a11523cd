"""Momentum and error feedback, for packets and means alike."""

import sys
from collections.abc import Callable

import numpy as np

from thinwire._kernels.dtypes import FLOAT16, Buffer
from thinwire._kernels.layout import Blend
from thinwire.codecs.recipe import Outgoing, Transform
from thinwire.codecs.state import REPLY_RESIDUAL, RESIDUAL, Step, Store, per_segment

_FLOAT16_MAX = float(np.finfo(FLOAT16).max)


class Momentum(Transform):
    """Set m = mu * m + g, and send g + mu * m."""

    role, needs_scratch = "momentum", True

    def before_encoding(self, outgoing: Outgoing, store: Store, step: Step) -> None:
        device, layout = store.device, outgoing.layout
        momentum = device.put(per_segment(step.momentum, layout))
        blend = store.blend(store.unscaled(1.0, step), held=outgoing.idle, decay=momentum)
        largest = device.scan(outgoing.values, layout, blend=blend, norm="max")
        step.state.note(device.at_most(largest, sys.float_info.max))
        outgoing.blend = Blend(momentum, blend.result, None)


class Feedback(Transform):
    """Add the residual to the values, and keep what is not sent of their sum as the next one."""

    role, needs_compression = RESIDUAL, True

    @staticmethod
    def blend(store: Store, step: Step, idle: Buffer) -> Blend:
        """Begin a step of the residual, and return the blend that adds it."""
        # A residual is kept times the learning rate, so it moves the weights equally far whenever
        # it is sent. At a rate of zero it would move nothing, and so it waits.
        units = store.unscaled(step.learning_rate, step)
        return store.blend(units, held=idle | (units == 0))

    def before_encoding(self, outgoing: Outgoing, store: Store, step: Step) -> None:
        blend = self.blend(store, step, outgoing.idle)
        if earlier := outgoing.blend:
            earlier = earlier._replace(result=blend.result)
            store.device.scan(outgoing.values, outgoing.layout, blend=earlier)
            outgoing.values, outgoing.layout = blend.result, outgoing.layout.packed
        outgoing.blend = blend
        if outgoing.layout.dtype == FLOAT16:
            _limit_to_float16(outgoing, blend, store)

    def after_encoding(
        self, subtract_sent: Callable[[Buffer], None], store: Store, step: Step
    ) -> None:
        subtract_sent(store.next_values)

    def for_reply(self) -> Transform:
        return _ReplyFeedback()


class _ReplyFeedback(Feedback):
    role = REPLY_RESIDUAL


def _limit_to_float16(outgoing: Outgoing, blend: Blend, store: Store) -> None:
    """Apply `blend`, and send what fits of it. The rest stays in the residual.

    A residual past float16's range would otherwise make this step, and all later ones, infinite.
    """
    device, sums = store.device, blend.result
    largest = device.scan(outgoing.values, outgoing.layout, blend=blend, norm="max")
    outgoing.values, outgoing.layout, outgoing.blend = sums, outgoing.layout.packed, None
    if device.is_host and device.at_most(largest, _FLOAT16_MAX):  # looking would stall a GPU
        return
    limited = device.where(device.isfinite(sums), sums.clip(-_FLOAT16_MAX, _FLOAT16_MAX), sums)
    # This blend changes nothing, but obliges a codec to show what is not finite.
    outgoing.values, outgoing.blend = limited, Blend(0 * blend.weights, limited, limited)
