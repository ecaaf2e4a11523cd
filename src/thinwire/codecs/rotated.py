"""Quantisation after a random rotation, on which the hook's default is built."""

from dataclasses import dataclass

from thinwire._kernels import formats
from thinwire._kernels.dtypes import DType
from thinwire._kernels.formats import TileFormat
from thinwire.codecs.dense import DenseCodec
from thinwire.codecs.settings import whole_setting


@dataclass(frozen=True)
class Rotated(DenseCodec):
    """Unbiased quantisation to `bits` bits per value, from 1 to 8, with no state.

    Each block of 256 values is rotated at random, which makes its values close to normal, and
    rounded to the best levels for a normal distribution. One scale per block removes the bias, so
    the errors of different ranks and steps average out. Rows of zeros decode to zeros. This is
    the idea of EDEN (arXiv 2108.08842).
    """

    bits: int = 4

    name = "rotated"
    is_random = needs_row_mask = masks_packets = True
    two_way = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle(bits=whole_setting("bits", self.bits, 1, 8))

    def tile_format(self, dtype: DType) -> TileFormat:
        return formats.rotated(self.bits, dtype)


@dataclass(frozen=True)
class Masked(Rotated):
    """`Rotated` at 2 to 8 bits, in which every zero decodes to zero.

    A block that holds a zero spends one of each value's bits on a mask. The others are as precise
    as in `Rotated`, and sizes do not depend on the values.

    The payloads of a mean must share one seed, as they are added up before one rotation back. A
    value of the mean is exactly zero where it is zero in all of them.
    """

    name = "masked"
    shares_seed = True
    needs_row_mask = masks_packets = False

    def __post_init__(self) -> None:
        whole_setting("bits", self.bits, 2, 8)
        super().__post_init__()

    def tile_format(self, dtype: DType) -> TileFormat:
        return formats.rotated(self.bits, dtype, masks_zeros=True)
