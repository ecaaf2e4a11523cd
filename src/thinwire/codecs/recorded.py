"""The programs that code a packet whose values lie in C order on the host."""

import functools

from thinwire._kernels.cpu.programs import Program, Slot
from thinwire._kernels.dtypes import BYTE, DType
from thinwire._kernels.layout import SOURCE, Layout
from thinwire.codecs import wire
from thinwire.codecs.base import Codec


def encoder(codec: Codec, layout: Layout) -> Program | None:
    """Its slots are for the values, the payload and the seed."""

    def encode(values: Slot, payload: Slot, seed: Slot) -> None:
        flat = values.array(layout.count, layout.dtype)
        codec.encode(flat, layout, payload.array(layout.nbytes, BYTE), seed)

    return Program(encode) if layout.count and "encode" in codec.recordable else None


@functools.lru_cache(maxsize=1024)
def decoder(codec: Codec, dtype: DType, shape: tuple[int, ...]) -> tuple[Program | None, int]:
    """Its slots are for the payload, its source and the result. And the payload's length."""
    layout = wire.format_of(codec, dtype, shape).layout

    def decode(payload: Slot, source: Slot, out: Slot) -> None:
        sent = payload.array((1, layout.nbytes), BYTE), source.array(1, SOURCE)
        codec.decode(*sent, layout, out.array(layout.count, dtype))

    return Program(decode) if layout.count and "decode" in codec.recordable else None, layout.nbytes
