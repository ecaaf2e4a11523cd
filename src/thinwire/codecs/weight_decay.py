"""BytePS's weight-decay rule for 1-bit with momentum.

Decay must not pass through the signs, yet it should get momentum like any other part of the
gradient. With d = decay * weights, a compressed tensor keeps u = mu * u + d and adds d + mu * u
after decoding. The optimizer adds d as it always does, which leaves mu * u to add here.
"""

from collections.abc import Mapping

import numpy as np

from thinwire._kernels.dtypes import Array
from thinwire._kernels.layout import Layout, segment_table
from thinwire.codecs.recipe import Step, per_segment


def add_decay_momentum(
    gradients: Array, weights: Mapping[tuple[int, int], Array], step: Step
) -> None:
    """`weights` maps a tensor's index and its start in `gradients` to its present values."""
    rows = [
        (start, each.size, tensor, 0, each.size, 0) for (tensor, start), each in weights.items()
    ]
    layout = Layout(segment_table(rows), gradients.dtype)
    decay, momentum = per_segment(step.weight_decay, layout), per_segment(step.momentum, layout)
    if not decay.any():
        return
    store = step.state.store("weight decay", layout)
    blend = store.blend(np.ones(len(rows)), held=decay == 0, decay=momentum)
    for i, (segment, values) in enumerate(zip(layout.segments, weights.values(), strict=True)):
        if decay[i]:
            span = slice(segment["state"], segment["state"] + values.size)
            kept = np.multiply(blend.carried[span], float(blend.weights[i]), out=blend.result[span])
            kept += float(decay[i]) * values.ravel().astype(kept.dtype, copy=False)
            target = gradients[segment["start"] : segment["start"] + values.size]
            target[...] = target + float(momentum[i] * step.loss_scale) * kept
