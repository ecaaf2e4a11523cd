"""Encoding a model to one packet, and back."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from thinwire._kernels.cpu import scattered
from thinwire._kernels.dtypes import Array
from thinwire.codecs.base import Codec
from thinwire.codecs.cast import Uncompressed
from thinwire.codecs.models import exact, lossy
from thinwire.codecs.models.division import Division, division_of, lossy_arrays, of_both_signs
from thinwire.codecs.models.model import Blank, Model
from thinwire.codecs.models.outline import Outline, matching_arrays, name_of
from thinwire.codecs.models.packet import Digests, ModelPacket, digests_in, read_frame
from thinwire.codecs.models.target import Target
from thinwire.codecs.state import Step
from thinwire.codecs.stateful import Stateful, recipe_of
from thinwire.errors import DecodeError


def steps_of(
    codec: Codec | Stateful, outline: Outline, arrays: Iterable[int], key: object, where: str = ""
) -> dict[int, Step]:
    """Each array's next step, under its name. `key` goes before the names, and `where` after."""
    if isinstance(codec, Codec):
        return {}
    if outline.paths == [()]:
        codec.require_key(key)
    elif codec.applies_momentum:
        raise ValueError(f"{codec!r} would give a model's exact arrays no momentum; leave it out")
    first = () if key is None else (str(key),)
    return {
        array: codec.begin_step(
            name_of(first + outline.path_of(array)) + where, str(outline.forms[array])
        )
        for array in arrays
    }


def digest_of(outline: Outline, addresses: Array, chosen: Array | None = None) -> int:
    blocks = outline.all_blocks if chosen is None else outline.blocks(chosen.nonzero()[0])
    return scattered.digest(blocks, addresses, outline.keys)


def _compressed(
    outline: Outline,
    codec: Codec | Stateful,
    values: Array,
    base: Array | None,
    seed: int,
    key: object,
) -> tuple[Division, Array]:
    recipe = recipe_of(codec)
    chosen = of_both_signs(outline, recipe.codec, values)
    if base is None and isinstance(codec, Codec) and codec != Uncompressed():
        # Looking for infinities first would take as long as a quick codec does.
        usual = division_of(outline, codec, chosen.tobytes())
        if usual.telltales is not None:
            payload = lossy.encode(usual, recipe, {}, values, None, seed)
            if usual.was_finite(payload):
                return usual, payload
    is_lossy = lossy_arrays(outline, chosen, values, base)
    division = division_of(outline, recipe.codec, is_lossy.tobytes())
    steps = steps_of(codec, outline, is_lossy.nonzero()[0].tolist(), key)
    payload = lossy.encode(division, recipe, steps, values, base, seed)
    for step in steps.values():
        step.state.finish_step()
    return division, payload


def encode(tree: Any, codec: Codec | Stateful, seed: int, key: object, base: Any) -> ModelPacket:
    model, old = Model(tree), None
    outline, values = model.outline, model.addresses
    if base is not None:
        given, base = base, Model(base)
        old = base.addresses[matching_arrays(outline, base.outline, "base")[1]]
        if tree is not given and outline.counts.any() and (old == values)[outline.counts > 0].all():
            warnings.warn(
                "base is the model's own memory, so nothing differs; clone the tensors of a "
                "state_dict to keep it as a base",
                stacklevel=4,
            )
    outline.stored  # noqa: B018 - it may be too long, and no state must have moved by then
    division, payload = _compressed(outline, codec, values, old, seed, key)
    is_lossy = division.is_lossy
    if old is None:
        no_lengths, whole = np.empty(0, np.int64), exact.whole(division, values)
        return ModelPacket(division, seed, None, no_lengths, whole, payload, model.devices)
    changes, lengths, before, after = exact.differences(division, values, old)
    digests = Digests(
        (before + digest_of(outline, old, is_lossy)) % 2**64,
        0 if is_lossy.any() else after % 2**64,
        exact.witness(division, changes, lengths, old),
    )
    return ModelPacket(division, seed, digests, lengths, changes, payload, model.devices)


def checked(packet: Any, limit: float, like: Model | None) -> ModelPacket:
    """The packet itself, or the one that its bytes hold."""
    if not isinstance(packet, ModelPacket):
        packet = read_frame(packet, limit, like.outline if like else None)
        lossy.check(packet)
    return packet


def arrays_in_base(packet: ModelPacket, base: Model, known_digest: int | None = None) -> Array:
    """Which of the base's arrays each of the packet's is. The wrong base raises `DecodeError`."""
    outline, digests = packet.division.outline, packet.digests
    try:
        _, arrays = matching_arrays(outline, base.outline, "the base")
    except ValueError as error:
        raise DecodeError(f"the packet is of another model: {error}") from None
    old = base.addresses[arrays]
    if digests and (
        digests.witness != exact.witness(packet.division, packet.exact, packet.lengths, old)
        or (digests.base != known_digest and digests.base != digest_of(outline, old))
    ):
        raise DecodeError(
            "the packet is a difference from another base: an update was missed or applied twice, "
            "or the base has changed since"
        )
    return arrays


def decode_arrays(packet: ModelPacket, chosen: Array, targets: Array, base: Array | None) -> None:
    exact.decode(packet, chosen, targets, base)
    if len(packet.lossy):
        lossy.decode(packet, chosen, targets, base)


def decode(stored: Any, out: Any, base: Any, after: Any, limit: float) -> Any:
    given = None if base is None else Model(base)
    into = None if out is None else given if out is base else Model(out)
    packet, old = checked(stored, limit, given or into), None
    outline, devices = packet.division.outline, packet.devices
    if packet.digests:
        if given is None:
            raise DecodeError("the packet is a difference; pass what it differs from as base=")
        # Nothing else would show that a lossy difference has been applied already.
        is_chained = after is not None and not packet.division.is_lossy.any()
        earlier = digests_in(after) if is_chained else None
        arrays = arrays_in_base(packet, given, (earlier and earlier.result) or None)
        old, places = given.addresses[arrays], enumerate(arrays.tolist() if given.devices else ())
        devices = {i: given.devices[each] for i, each in places if each in given.devices}
    target = Blank(outline) if into is None else Target(outline, into, old)
    decode_arrays(packet, np.ones(len(outline.forms), bool), target.addresses, old)
    if isinstance(target, Blank):
        return target.model(devices)
    target.finish()
    return out
