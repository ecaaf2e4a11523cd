"""Encoding one array to a packet, and back."""

import functools
from typing import Any

import numpy as np

from thinwire._kernels.capture import refuse_capture
from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import BYTE, FLOATS, Buffer, DType
from thinwire._kernels.layout import Layout, one_source
from thinwire.arrays import interop
from thinwire.arrays.copying import copied, copy_into, flattened
from thinwire.arrays.uncompiled import uncompiled
from thinwire.codecs import recorded, slabs, wire
from thinwire.codecs.base import Codec
from thinwire.codecs.models import coding
from thinwire.codecs.models.model import is_model
from thinwire.codecs.models.packet import ModelPacket
from thinwire.codecs.reuse import parsed
from thinwire.codecs.settings import whole_setting
from thinwire.codecs.stateful import Stateful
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


@functools.lru_cache(maxsize=1024)
def _checked_form(
    codec: Codec, dtype: Any, shape: Any
) -> tuple[DType, tuple[int, ...], Layout, recorded.OnRepeat]:
    """A buffer's dtype and shape as NumPy has them, and their layout and encoder under `codec`."""
    dtype, shape = interop.as_dtype(dtype), tuple(shape)
    for_one_call(codec, dtype)
    layout = wire.format_of(codec, dtype, shape).layout
    return dtype, shape, layout, recorded.encoder(codec, layout)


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
    chosen = used = parsed(codec)
    if isinstance(used, Stateful):
        if used is not codec:
            raise ValueError(
                f"{used} keeps state from call to call, but as a string or dict it would start "
                "over; build it once with tw.codec(...) and pass that object"
            )
        used = used.recipe.codec
    place = None if type(x) is np.ndarray or not interop.is_tensor(x) else x.device
    if (values := interop.flat_memory(x)) is None or base is not None:
        if base is not None or is_model(x):
            return coding.encode(x, chosen, seed_for(used, seed), key, base)
        if place is not None:
            refuse_capture(place, "encode")
        x = interop.as_buffer(x)
        if type(x) is np.ndarray and not (used is chosen and slabs.suit(used, x)):
            x = values = x if x.flags.c_contiguous else copied(x)
    if isinstance(chosen, Stateful):
        for_one_call(chosen, interop.dtype_of(x))
        chosen.require_key(key)
    dtype, shape, layout, encoder = _checked_form(used, x.dtype, x.shape)
    seed = seed_for(used, seed)
    payload = (device_of(x) if values is None else np).empty(layout.nbytes, BYTE)
    if isinstance(chosen, Stateful):
        recipe, step = chosen.recipe, chosen.begin_step(str(key), described(dtype, shape))
        if values is None or not recorded.try_step(recipe, values, layout, payload, seed, step):
            recipe.encode(flattened(interop.as_buffer(x)), layout, payload, seed, step)
        step.state.finish_step()
    elif values is not None and (program := encoder.program()):
        program.run(values, payload, seed)
    elif slabs.suit(used, x):
        slabs.encode(used, x, layout, payload, seed)
    else:
        used.encode(flattened(interop.as_buffer(x)), layout, payload, seed)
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
    may_overlap = False
    if not isinstance(packet, Packet):
        if isinstance(packet, ModelPacket) or wire.holds_model(packet):
            return coding.decode(packet, out, base, after, wire.limit_of(max_values))
        may_overlap, packet = type(packet) is not bytes, wire.read(packet, max_values)
    dtype, shape = packet.dtype, packet.shape
    result = device_of(packet.payload).empty(shape, dtype) if out is None else out
    may_overlap &= out is not None
    memory = None if may_overlap else interop.output_memory(result, shape, dtype)
    if memory is None or not recorded.try_decoding(packet, memory):
        result = result if out is None else interop.output_buffer(out, shape, dtype)
        _decode_anywhere(packet, result, may_overlap)
    if out is not None:
        return interop.finish_output(result, out)
    if packet.device is None:
        return result
    tensor = interop.as_tensor(result)
    return tensor if tensor.device == packet.device else tensor.to(packet.device)


def _decode_anywhere(packet: Packet, result: Buffer, may_overlap: bool) -> None:
    """On any device, and with any strides."""
    codec, dtype, shape, payload = packet.codec, packet.dtype, packet.shape, packet.payload
    layout, source = wire.format_of(codec, dtype, shape).layout, one_source(packet.seed)
    wire.check_length(packet, layout)
    if not (is_on_host := type(result) is np.ndarray):
        refuse_capture(result.device, "decode")
    if not is_on_host or type(payload) is not np.ndarray:
        payload = device_of(result).put(payload)
    elif may_overlap and np.may_share_memory(payload, result):
        payload = payload.copy()
    if result.flags.c_contiguous if is_on_host else result.is_contiguous():
        codec.decode(payload[None], source, layout, result.ravel())
    elif slabs.suit(codec, result):
        slabs.decode(codec, result, layout, payload, packet.seed)
    else:
        values = device_of(result).empty(layout.count, dtype)
        if not (is_on_host and recorded.try_decoding(packet, values)):
            codec.decode(payload[None], source, layout, values)
        copy_into(result, values.reshape(shape))
