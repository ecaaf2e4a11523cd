"""The programs that code a packet whose values lie in C order on the host."""

import functools
from collections.abc import Callable

from thinwire._kernels.cpu.programs import Program, Slot
from thinwire._kernels.dtypes import BYTE, DType
from thinwire._kernels.layout import SOURCE, Layout
from thinwire.codecs import wire
from thinwire.codecs.base import Codec


class OnRepeat:
    """Recording takes as long as many calls, which a shape that comes only once is spared."""

    def __init__(self, function: Callable[[Slot, Slot, Slot], None], is_possible: bool) -> None:
        self._function, self._is_possible, self._is_due = function, is_possible, False
        self._program: Program | None = None

    def program(self) -> Program | None:
        if self._program is None:
            self._program = Program(self._function) if self._is_due else None
            self._is_due = self._is_possible
        return self._program


def encoder(codec: Codec, layout: Layout) -> OnRepeat:
    """Its slots are for the values, the payload and the seed."""

    def encode(values: Slot, payload: Slot, seed: Slot) -> None:
        flat = values.array((layout.count,), layout.dtype)
        codec.encode(flat, layout, payload.array((layout.nbytes,), BYTE), seed.number)

    return OnRepeat(encode, layout.count > 0 and "encode" in codec.recordable)


@functools.lru_cache(maxsize=1024)
def decoder(codec: Codec, dtype: DType, shape: tuple[int, ...], nbytes: int) -> OnRepeat:
    """For payloads of `nbytes`. Its slots are for one of them, its source and the result."""
    layout = wire.format_of(codec, dtype, shape).layout

    def decode(payload: Slot, source: Slot, out: Slot) -> None:
        sent = payload.array((1, nbytes), BYTE), source.array((1,), SOURCE)
        codec.decode(*sent, layout, out.array((layout.count,), dtype))

    fits = layout.count > 0 and nbytes == layout.nbytes
    return OnRepeat(decode, fits and "decode" in codec.recordable)
