"""Encoding one array to a packet, and back."""

import functools
from typing import Any

import numpy as np

from thinwire._kernels.capture import refuse_capture
from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import BYTE, FLOATS, Buffer, DType
from thinwire._kernels.layout import Layout, one_source
from thinwire.arrays import interop
from thinwire.arrays.copying import copy_into, flattened
from thinwire.arrays.uncompiled import uncompiled
from thinwire.codecs import recorded, slabs, wire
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
    is_array, chosen = type(x) is np.ndarray, parsed(codec)
    place = None if is_array or not interop.is_tensor(x) else x.device
    if not isinstance(chosen, Stateful):
        if base is None and (values := interop.flat_memory(x)) is not None:
            dtype, shape, layout, encoder = _checked_form(chosen, x.dtype, x.shape)
            if program := encoder.program():
                seed, payload = seed_for(chosen, seed), np.empty(layout.nbytes, BYTE)
                program.run(values, payload, seed)
                return Packet(chosen, dtype, shape, seed, payload, place)
    elif chosen is not codec:
        raise ValueError(
            f"{chosen} keeps state from call to call, but as a string or dict it would start "
            "over; build it once with tw.codec(...) and pass that object"
        )
    if base is not None or (place is None and not is_array and is_model(x)):
        return coding.encode(x, chosen, seed_for(recipe_of(chosen).codec, seed), key, base)
    if place is not None:
        refuse_capture(place, "encode")
    array = x if is_array and x.dtype.isnative else interop.as_buffer(x)
    if isinstance(chosen, Stateful):
        return _encode_with_state(array, chosen, seed, key, place)
    dtype, shape, layout, _ = _checked_form(chosen, array.dtype, array.shape)
    seed, payload = seed_for(chosen, seed), device_of(array).empty(layout.nbytes, BYTE)
    if slabs.suit(chosen, array):
        slabs.encode(chosen, array, layout, payload, seed)
    else:
        chosen.encode(flattened(array), layout, payload, seed)
    return Packet(chosen, dtype, shape, seed, payload, place)


def _encode_with_state(
    array: Buffer, codec: Stateful, seed: int | None, key: object, place: Any
) -> Packet:
    for_one_call(codec, interop.dtype_of(array))
    codec.require_key(key)
    used = codec.recipe.codec
    dtype, shape, layout, _ = _checked_form(used, array.dtype, array.shape)
    seed, payload = seed_for(used, seed), device_of(array).empty(layout.nbytes, BYTE)
    step = codec.begin_step(str(key), described(dtype, shape))
    codec.recipe.encode(flattened(array), layout, payload, seed, step)
    step.state.finish_step()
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
    codec, dtype, shape, payload = packet.codec, packet.dtype, packet.shape, packet.payload
    result = device_of(payload).empty(shape, dtype) if out is None else out
    may_overlap &= out is not None
    memory: Any = None if may_overlap else interop.output_memory(result, shape, dtype)
    program = (
        None if memory is None else recorded.decoder(codec, dtype, shape, len(payload)).program()
    )
    if program and type(payload) is np.ndarray and payload.strides == (1,):
        program.run(payload, one_source(packet.seed), memory)
    else:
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
        codec.decode(payload[None], source, layout, values)
        copy_into(result, values.reshape(shape))
