"""The default's codec for tensors whose values differ greatly in size."""

from dataclasses import dataclass

from thinwire._kernels import formats
from thinwire._kernels.dtypes import DType
from thinwire._kernels.formats import TileFormat
from thinwire.codecs.dense import DenseCodec
from thinwire.codecs.settings import choice


@dataclass(frozen=True)
class Minifloat(DenseCodec):
    """Round at random, without bias, to floats of 8 or 16 bits.

    A value's error is a share of its own size, whatever its neighbours', and zeros stay zero.
    Exponents count down from the largest in each block of 256 values, so nothing overflows.
    """

    bits: int = 8

    name = "minifloat"
    is_random = True
    two_way = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle(bits=int(choice("bits", self.bits, ("8", "16"))))

    def tile_format(self, dtype: DType) -> TileFormat:
        return formats.minifloat(self.bits, dtype)
