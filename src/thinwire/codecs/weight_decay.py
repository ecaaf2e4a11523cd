"""BytePS's weight-decay rule for 1-bit with momentum.

Decay must not pass through the signs, yet it should get momentum like any other part of the
gradient. With d = decay * weights, a compressed tensor keeps u = mu * u + d and adds d + mu * u
after decoding. The optimizer adds d as it always does, which leaves mu * u to add here.

u is kept in units of the decay. That makes both sums blends, which serve all tensors at once.
"""

import functools
import math

from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import BOOL, BYTE, DType, working
from thinwire._kernels.layout import Blend, Layout, one_source, segment_table, starts_of
from thinwire.codecs.cast import Uncompressed
from thinwire.codecs.plan import Plan, Run
from thinwire.codecs.recipe import Planner, Request, Transform
from thinwire.codecs.state import DECAY, per_segment

_PLAIN = Uncompressed()


class DecayMomentum(Transform):
    """Acts on the mean of the compressed tensors."""

    def plan(self, request: Request, plan_rest: Planner) -> Plan:
        spans = [(tensor, start, math.prod(shape)) for tensor, start, shape in request.placed]
        spans = [span for span in spans if span[2] >= max(request.policy.plain_below, 1)]
        slots = {(DECAY, (tensor, 0, size)): 1 / request.ranks for tensor, _, size in spans}
        add = functools.partial(_add, tuple(spans), request.dtype)
        return plan_rest(request).then(Plan([[add]], slots))


def _add(pieces: tuple[tuple[int, int, int], ...], dtype: DType, run: Run) -> None:
    gradients, step, device = run.out, run.step, device_of(run.out)
    decays = per_segment(step.weight_decay, _layout(pieces, dtype))
    pieces = tuple(piece for piece, decay in zip(pieces, decays, strict=True) if decay)
    if not pieces:
        return
    layout = _layout(pieces, dtype)
    store = step.state.store(DECAY, layout, device)
    decay, momentum = (
        device.put(decays[decays != 0]),
        device.put(per_segment(step.momentum, layout)),
    )
    kept = store.blend(decay, device.zeros(len(pieces), BOOL), momentum)
    packed = device.concatenate([device.put(step.weights(tensor)) for tensor, *_ in pieces])
    device.scan(packed, layout.packed, blend=kept)
    del packed

    # Plain encoding rounds the sums to the gradients' dtype, and decoding puts them in place.
    gain = decay * momentum * device.put(step.loss_scale)
    added = Blend(gain, kept.result, device.empty(layout.count, working(dtype)))
    sums = device.empty(layout.nbytes, BYTE)
    _PLAIN.encode(gradients, layout, sums, 0, added)
    _PLAIN.decode(sums[None], one_source(0), layout, gradients)


@functools.lru_cache(maxsize=1024)
def _layout(pieces: tuple[tuple[int, int, int], ...], dtype: DType) -> Layout:
    """From each tensor's index, start and size. A GPU keeps its tables while a layout lives."""
    table = segment_table((start, size, tensor, 0, size, 0) for tensor, start, size in pieces)
    table["nbytes"] = _PLAIN.sizes(table, dtype)
    table["offset"] = starts_of(table["nbytes"])
    return Layout(table, dtype)
