"""The programs that code a packet whose values lie in C order on the host."""

import functools
from collections.abc import Callable

import numpy as np

from thinwire._kernels.cpu.programs import Program, Slot
from thinwire._kernels.devices import HOST
from thinwire._kernels.dtypes import BYTE, Array, DType, working
from thinwire._kernels.layout import SOURCE, Layout, one_source
from thinwire.codecs import wire
from thinwire.codecs.base import Codec
from thinwire.codecs.recipe import Recipe
from thinwire.codecs.state import State, Step


class OnRepeat:
    """Recording takes as long as many calls, which a shape that comes only once is spared."""

    def __init__(self, function: Callable[..., None], slots: int, is_possible: bool) -> None:
        self._record, self._is_possible = functools.partial(Program, function, slots), is_possible
        self._is_due = False
        self._program: Program | None = None

    def program(self) -> Program | None:
        if self._program is None:
            self._program = self._record() if self._is_due else None
            self._is_due = self._is_possible
        return self._program


def encoder(codec: Codec, layout: Layout) -> OnRepeat:
    """Its slots are for the values, the payload and the seed."""

    def encode(values: Slot, payload: Slot, seed: Slot) -> None:
        flat = values.array((layout.count,), layout.dtype)
        codec.encode(flat, layout, payload.array((layout.nbytes,), BYTE), seed.number)

    return OnRepeat(encode, 3, layout.count > 0 and "encode" in codec.recordable)


@functools.lru_cache(maxsize=1024)
def decoder(codec: Codec, dtype: DType, shape: tuple[int, ...], nbytes: int) -> OnRepeat:
    """For payloads of `nbytes`. Its slots are for one of them, its source and the result."""
    layout = wire.format_of(codec, dtype, shape).layout

    def decode(payload: Slot, source: Slot, out: Slot) -> None:
        sent = payload.array((1, nbytes), BYTE), source.array((1,), SOURCE)
        codec.decode(*sent, layout, out.array((layout.count,), dtype))

    fits = layout.count > 0 and nbytes == layout.nbytes
    return OnRepeat(decode, 3, fits and "decode" in codec.recordable)


def try_decoding(packet: wire.Packet, out: Array | int) -> bool:
    payload = packet.payload
    program = decoder(packet.codec, packet.dtype, packet.shape, len(payload)).program()
    if not (program and type(payload) is np.ndarray and payload.strides == (1,)):
        return False
    program.run(payload, one_source(packet.seed), out)
    return True


@functools.lru_cache(maxsize=1024)
def stepper(recipe: Recipe, momentum: float, layout: Layout) -> OnRepeat:
    """As `encoder`, and then slots for the seed's source and for the stores' buffers."""

    def encode(values: Slot, payload: Slot, seed: Slot, source: Slot, *buffers: Slot) -> None:
        step, shape = Step(State(), momentum), (layout.count,)
        arrays = (each.array(shape, working(layout.dtype)) for each in buffers)
        for _, store in recipe.stores(step.state, layout, HOST):
            store.values, store.next_values, store.units[0] = next(arrays), next(arrays), 1
        store.scratch = next(arrays, None)
        flat, sent = values.array(shape, layout.dtype), payload.array((layout.nbytes,), BYTE)
        recipe.encode(flat, layout, sent, seed.number, step, source=source.array((1,), SOURCE))

    keepers = [each for each in recipe.transforms if each.role]
    slots = 4 + 2 * len(keepers) + keepers[-1].needs_scratch
    return OnRepeat(encode, slots, layout.count > 0 and "step" in recipe.codec.recordable)


def try_step(
    recipe: Recipe, values: Array | int, layout: Layout, payload: Array, seed: int, step: Step
) -> bool:
    """As the recipe's `encode`, unless this is a first step or not finite: say if it was done."""
    if not (program := stepper(recipe, float(step.momentum), layout).program()):
        return False
    stores = recipe.stores(step.state, layout, HOST)
    slots = [values, payload, seed, one_source(seed)]
    for _, store in stores:
        if store.units.item() != 1:
            return False
        slots += store.values, store.next_values
    if stores[-1][0].needs_scratch:
        slots.append(store.scratch)
    if program.run(*slots):
        return False
    for _, store in stores:
        store.renew()
    return True
