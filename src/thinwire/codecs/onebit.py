"""BytePS's onebit."""

from dataclasses import dataclass

from thinwire._kernels import formats
from thinwire._kernels.dtypes import FLOATS, INTEGERS, DType
from thinwire._kernels.formats import Norm, TileFormat
from thinwire.codecs.dense import DenseCodec
from thinwire.codecs.settings import flag


@dataclass(frozen=True)
class OneBit(DenseCodec):
    """Signs only: a value below zero decodes to `-scale`, and any other to `+scale`.

    The scale is the mean magnitude, or 1 if not `scaled`, which makes a mean between ranks a
    majority vote. Integers get the nearest integer. The codec is biased; see `ErrorFeedback`.
    """

    scaled: bool = True

    name = "onebit"
    dtypes = FLOATS + INTEGERS
    needs_row_mask = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle(scaled=flag("scaled", self.scaled))

    def tile_format(self, dtype: DType) -> TileFormat:
        return formats.onebit(dtype)

    def stored_norm(self) -> Norm:
        return "mean" if self.scaled else "unit"
