"""BytePS's dithering."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

from thinwire._kernels import formats
from thinwire._kernels.dtypes import DType
from thinwire._kernels.formats import Norm, TileFormat
from thinwire.codecs.dense import DenseCodec
from thinwire.codecs.settings import choice, flag, whole_setting

_MOST_LEVELS = {"linear": 32767, "natural": 127}


@dataclass(frozen=True)
class Dither(DenseCodec):
    """Round at random, without bias, to zero or one of `levels` fractions of the tensor's norm.

    "linear" fractions are 1/levels, 2/levels, ..., 1 and "natural" ones are 1, 1/2, 1/4, ...
    The norm is the largest magnitude ("max") or the Euclidean one ("l2"). A value takes
    log2(2 * levels + 1) bits, rounded up. With `unbiased=False` it gets the nearest level.
    """

    levels: int
    partition: Literal["linear", "natural"] = "linear"
    normalize: Literal["max", "l2"] = "max"
    unbiased: bool = field(default=True, kw_only=True)

    name = "dither"
    is_random = norm_comes_first = True

    def __post_init__(self) -> None:
        super().__post_init__()
        partition = choice("partition", self.partition, _MOST_LEVELS)
        self.settle(
            levels=whole_setting("levels", self.levels, 1, _MOST_LEVELS[partition]),
            partition=partition,
            normalize=choice("normalize", self.normalize, ("max", "l2")),
            unbiased=flag("unbiased", self.unbiased),
        )

    def under_feedback(self) -> Self:
        # Random rounding can add more error than there was signal, and the residual then diverges.
        # The nearest level never does, and under the max norm it always sends something.
        return replace(self, normalize="max", unbiased=False)

    def tile_format(self, dtype: DType) -> TileFormat:
        return formats.dither(self.levels, self.partition == "natural", self.unbiased, dtype)

    def stored_norm(self) -> Norm:
        return self.normalize
