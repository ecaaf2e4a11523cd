"""Encoding one array to a packet, and back."""

import functools
from typing import Any

import numpy as np

from thinwire._kernels.capture import refuse_capture
from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import BYTE, FLOATS, DType
from thinwire._kernels.layout import one_source
from thinwire.arrays import interop
from thinwire.arrays.copying import copy_into, flattened
from thinwire.arrays.uncompiled import uncompiled
from thinwire.codecs import slabs, wire
from thinwire.codecs.base import Codec
from thinwire.codecs.models import coding
from thinwire.codecs.models.model import is_model
from thinwire.codecs.models.packet import ModelPacket
from thinwire.codecs.reuse import parsed
from thinwire.codecs.settings import whole_setting
from thinwire.codecs.stateful import Stateful, recipe_of
from thinwire.codecs.wire import MAX_VALUES, Packet
from thinwire.codecs.wrappers import CodecLike


def for_one_call(spec: CodecLike, dtype: DType) -> Codec | Stateful:
    """The codec that `spec` names, if it can encode `dtype`."""
    codec = parsed(spec)
    if isinstance(codec, Stateful):
        interop.check_dtype(dtype, FLOATS, "the dtype for feedback and momentum")
    elif dtype not in codec.dtypes:
        interop.check_dtype(dtype, codec.dtypes, f"the dtype for {codec.name}")
    return codec


def _refusing_lost_state(codec: Codec | Stateful, spec: CodecLike) -> Codec | Stateful:
    if isinstance(codec, Stateful) and codec is not spec:
        raise ValueError(
            f"{codec} keeps state from call to call, but as a string or dict it would start "
            "over; build it once with tw.codec(...) and pass that object"
        )
    return codec


@functools.lru_cache(maxsize=1024)
def described(dtype: DType, shape: tuple[int, ...]) -> str:
    """Cached, as NumPy takes microseconds to spell a dtype."""
    return f"{dtype} of shape {shape}"


def seed_for(codec: Codec, seed: int | None) -> int:
    if seed is None:
        return codec.next_seed() if codec.is_random else 0
    if type(seed) is not int or not 0 <= seed < 2**64:
        seed = whole_setting("seed", seed, 0, 2**64 - 1)
    return seed if codec.is_random else 0


@uncompiled
def encode(
    x: Any, codec: CodecLike, seed: int | None = None, *, key: object = None, base: Any = None
) -> Any:
    """Compress a NumPy array or torch tensor to a `Packet`, which for a GPU's tensor stays there.

    A whole model gives a `ModelPacket`: dicts, lists and tuples of arrays, such as a state dict.
    Only its large matrices of floats go through the codec, and the rest stays exact. With `base`,
    the packet holds the difference from that; under "exact", bit for bit.

    The same `seed`, here or in a codec's string, gives the same bytes; by default each call draws a
    new one. A codec with feedback or momentum must be an object, which keeps the state of each
    tensor under its `key`, or in a model under its name.
    """
    is_array = type(x) is np.ndarray
    place = None if is_array or not interop.is_tensor(x) else x.device
    if base is not None or (place is None and not is_array and is_model(x)):
        chosen = _refusing_lost_state(parsed(codec), codec)
        return coding.encode(x, chosen, seed_for(recipe_of(chosen).codec, seed), key, base)
    if place is not None:
        refuse_capture(place, "encode")
    array = interop.as_buffer(x)
    dtype, shape = interop.dtype_of(array), tuple(array.shape)
    chosen = for_one_call(codec, dtype)
    if isinstance(chosen, Stateful):
        _refusing_lost_state(chosen, codec)
        chosen.require_key(key)
    used = chosen.recipe.codec if isinstance(chosen, Stateful) else chosen
    seed = seed_for(used, seed)
    layout = wire.format_of(used, dtype, shape).layout
    payload = device_of(array).empty(layout.nbytes, BYTE)
    if isinstance(chosen, Stateful):
        step = chosen.begin_step(str(key), described(dtype, shape))
        chosen.recipe.encode(flattened(array), layout, payload, seed, step)
        step.state.finish_step()
    elif interop.is_contiguous(array):
        used.encode(array.ravel(), layout, payload, seed)
    elif slabs.suit(used, array):
        slabs.encode(used, array, layout, payload, seed)
    else:
        used.encode(flattened(array), layout, payload, seed)
    return Packet(used, dtype, shape, seed, payload, place)


@uncompiled
def decode(
    packet: Any,
    out: Any = None,
    *,
    base: Any = None,
    after: Any = None,
    max_values: int | None = MAX_VALUES,
) -> Any:
    """Decode a packet to the kind of array that it came from, or its bytes to a NumPy array.

    A model comes back as it was nested. A difference needs its `base`, which may be `out` too. If
    that is just what an earlier exact difference gave, pass that one as `after`: the base is then
    not read in full to check it.

    Bytes that are malformed, or that claim more than `max_values` values, and the wrong base,
    raise `DecodeError` before anything is written. `max_values=None` lifts the limit, for trusted
    bytes; a model as large as `base` or `out` passes in any case.
    """
    if is_stored := not isinstance(packet, Packet):
        if isinstance(packet, ModelPacket) or wire.holds_model(packet):
            return coding.decode(packet, out, base, after, wire.limit_of(max_values))
        packet = wire.read(packet, max_values)
    codec, dtype, shape = packet.codec, packet.dtype, packet.shape
    if out is None:
        result = device_of(packet.payload).empty(shape, dtype)
    else:
        result = interop.output_buffer(out, shape, dtype)
    device, layout = device_of(result), wire.format_of(codec, dtype, shape).layout
    if not device.is_host:
        refuse_capture(result.device, "decode")
    payload = device.put(packet.payload)
    if is_stored and device.is_host and np.may_share_memory(payload, result):
        payload = payload.copy()
    if interop.is_contiguous(result):
        codec.decode(payload[None], one_source(packet.seed), layout, result.ravel())
    elif slabs.suit(codec, result):
        slabs.decode(codec, result, layout, payload, packet.seed)
    else:
        values = device.empty(layout.count, dtype)
        codec.decode(payload[None], one_source(packet.seed), layout, values)
        copy_into(result, values.reshape(shape))
    if out is not None:
        return interop.finish_output(result, out)
    if packet.device is None:
        return result
    tensor = interop.as_tensor(result)
    return tensor if tensor.device == packet.device else tensor.to(packet.device)
