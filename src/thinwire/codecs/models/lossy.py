"""The arrays of a model that go through a codec: whole, or as differences from a base."""

from collections.abc import Iterator, Mapping

import numpy as np

from thinwire._kernels.cpu import scattered
from thinwire._kernels.cpu.addresses import address_of
from thinwire._kernels.dtypes import BYTE, Array, DType
from thinwire._kernels.layout import Layout, one_source, starts_of
from thinwire.codecs import recorded, wire
from thinwire.codecs.factors import Factors
from thinwire.codecs.models.division import Division, floats_among, in_waves
from thinwire.codecs.models.packet import ModelPacket
from thinwire.codecs.recipe import Recipe
from thinwire.codecs.state import State, Step


def _waves(
    division: Division, chosen: Array, addresses: Array, has_base: bool, in_scratch: bool
) -> Iterator[tuple[DType, Array, Array]]:
    """A dtype, some arrays, and where the codec finds or leaves them: `addresses`, or scratch."""
    outline, scratch = division.outline, np.empty(0, BYTE)
    for dtype, arrays in floats_among(outline, chosen & division.is_lossy):
        for wave in in_waves(outline, arrays) if has_base else [arrays]:
            if in_scratch:
                nbytes, addresses = outline.nbytes[wave], np.empty(len(chosen), np.int64)
                if len(scratch) < nbytes.sum():
                    scratch = np.empty(nbytes.sum(), BYTE)
                addresses[wave] = address_of(scratch) + starts_of(nbytes)
            yield dtype, wave, addresses


def _calls(
    division: Division, dtype: DType, arrays: Array, addresses: Array, one_by_one: bool
) -> Iterator[tuple[int, Array, Layout, slice]]:
    """For each call of the codec: its first array, values, layout and part of the payload."""
    memory, places = scattered.span(addresses[arrays], division.outline.nbytes[arrays])
    values, segments = memory.view(dtype), division.segments[arrays]
    segments["start"] = places // dtype.itemsize
    if not (one_by_one or isinstance(division.codec, Factors)):
        yield arrays[0], values, Layout(segments, dtype), slice(None)
        return
    spans = segments[["start", "count", "offset", "nbytes"]].tolist()
    for array, (start, count, offset, nbytes) in zip(arrays.tolist(), spans, strict=True):
        layout = wire.format_of(division.codec, dtype, division.outline.forms[array].shape).layout
        yield array, values[start : start + count], layout, slice(offset, offset + nbytes)


def encode(
    division: Division,
    recipe: Recipe,
    steps: Mapping[int, Step],
    values: Array,
    base: Array | None,
    seed: int,
) -> Array:
    """Under a codec with state, each lossy array has one of the `steps`."""
    payload, stateless = np.empty(division.lossy_bytes, BYTE), Step(State())
    has_base = base is not None
    for dtype, arrays, places in _waves(division, division.is_lossy, values, has_base, has_base):
        if base is not None:
            scattered.add(division.outline.blocks(arrays), dtype, places, values, -1, base)
        for array, own, layout, part in _calls(division, dtype, arrays, places, bool(steps)):
            arguments = own, layout, payload[part], seed, steps.get(array, stateless)
            if not (steps and recorded.try_step(recipe, *arguments)):
                recipe.encode(*arguments)
    return payload


def check(packet: ModelPacket) -> None:
    """Raise `DecodeError` for a payload that no encoder would write."""
    division = packet.division
    for dtype, arrays in floats_among(division.outline, division.is_lossy):
        packet.codec.check(packet.lossy, Layout(division.segments[arrays], dtype))


def decode(packet: ModelPacket, chosen: Array, targets: Array, base: Array | None) -> None:
    """Write those of the `chosen` arrays that are lossy."""
    division, source = packet.division, one_source(packet.seed)
    is_in_place = base is not None and (targets == base)[chosen].any()
    for dtype, arrays, places in _waves(division, chosen, targets, base is not None, is_in_place):
        for _, own, layout, part in _calls(division, dtype, arrays, places, False):
            packet.codec.decode(packet.lossy[None, part], source, layout, own)
        if base is not None:
            scattered.add(division.outline.blocks(arrays), dtype, targets, base, 1, places)
