"""BytePS's weight-decay rule for 1-bit with momentum.

Decay must not pass through the signs, yet it should get momentum like any other part of the
gradient. With d = decay * weights, a compressed tensor keeps u = mu * u + d and adds d + mu * u
after decoding. The optimizer adds d as it always does, which leaves mu * u to add here.
"""

from collections.abc import Mapping

import numpy as np

from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import Buffer, working
from thinwire._kernels.layout import Layout, segment_table
from thinwire.arrays.interop import dtype_of
from thinwire.codecs.recipe import Step, per_segment

# This state follows from the weights alone, and must stay the same on all ranks.
ROLE = "weight decay"


def add_decay_momentum(
    gradients: Buffer, weights: Mapping[tuple[int, int], Buffer], step: Step
) -> None:
    """`weights` maps a tensor's index and its start in `gradients` to its present, flat values."""
    rows = [
        (start, len(each), tensor, 0, len(each), 0) for (tensor, start), each in weights.items()
    ]
    device, layout = device_of(gradients), Layout(segment_table(rows), dtype_of(gradients))
    decay, momentum = per_segment(step.weight_decay, layout), per_segment(step.momentum, layout)
    if not decay.any():
        return
    store, work = step.state.store(ROLE, layout, device), working(layout.dtype)
    momentum = device.put(momentum)
    blend = store.blend(device.put(np.ones(len(rows))), device.put(decay == 0), momentum)
    carry = device.cast(blend.weights, work)[:, None]
    gain = device.cast(momentum * device.put(step.loss_scale), work)[:, None]
    for i, ((_, start), values) in enumerate(weights.items()):
        if decay[i]:
            span, target = layout.state_spans[i], gradients[start : start + len(values)]
            kept = blend.carried[span] * carry[i]
            kept += float(decay[i]) * device.cast(device.put(values), work)
            blend.result[span] = kept
            target[...] = target + gain[i] * kept
