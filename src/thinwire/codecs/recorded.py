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
        codec.encode(flat, layout, payload.array(layout.nbytes, BYTE), seed.number)

    return Program(encode) if layout.count and "encode" in codec.recordable else None


@functools.lru_cache(maxsize=1024)
def decoder(codec: Codec, dtype: DType, shape: tuple[int, ...], nbytes: int) -> Program | None:
    """For payloads of `nbytes`. Its slots are for one of them, its source and the result."""
    layout = wire.format_of(codec, dtype, shape).layout

    def decode(payload: Slot, source: Slot, out: Slot) -> None:
        sent = payload.array((1, layout.nbytes), BYTE), source.array(1, SOURCE)
        codec.decode(*sent, layout, out.array(layout.count, dtype))

    is_possible = layout.count and nbytes == layout.nbytes and "decode" in codec.recordable
    return Program(decode) if is_possible else None
