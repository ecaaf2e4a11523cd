"""BytePS's weight-decay rule for 1-bit with momentum.

Decay must not pass through the signs, yet it should get momentum like any other part of the
gradient. With d = decay * weights, a compressed tensor keeps u = mu * u + d and adds d + mu * u
after decoding. The optimizer adds d as it always does, which leaves mu * u to add here.

u is kept in units of the decay. That makes both sums blends, which serve all tensors at once.
"""

import functools
from collections.abc import Mapping

from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import BOOL, BYTE, Buffer, DType, working
from thinwire._kernels.layout import Blend, Layout, one_source, segment_table, starts_of
from thinwire.arrays.interop import dtype_of
from thinwire.codecs.cast import Uncompressed
from thinwire.codecs.recipe import Step, per_segment

# This state follows from the weights alone, and must stay the same on all ranks.
ROLE = "weight decay"

_PLAIN = Uncompressed()


def add_decay_momentum(
    gradients: Buffer, weights: Mapping[tuple[int, int], Buffer], step: Step
) -> None:
    """`weights` maps a tensor's index and its start in `gradients` to its present, flat values."""
    device, dtype = device_of(gradients), dtype_of(gradients)
    pieces = tuple((*key, len(values)) for key, values in weights.items())
    decays = per_segment(step.weight_decay, _layout(pieces, dtype))
    pieces = tuple(piece for piece, decay in zip(pieces, decays, strict=True) if decay)
    if not pieces:
        return
    layout = _layout(pieces, dtype)
    store = step.state.store(ROLE, layout, device)
    decay, momentum = (
        device.put(decays[decays != 0]),
        device.put(per_segment(step.momentum, layout)),
    )
    kept = store.blend(decay, device.zeros(len(pieces), BOOL), momentum)
    packed = device.concatenate([device.put(weights[piece[:2]]) for piece in pieces])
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
