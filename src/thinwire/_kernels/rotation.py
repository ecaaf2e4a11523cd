"""The constants of the Rotated codec. They are part of the wire format."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from ml_dtypes import finfo

from thinwire._kernels.dtypes import FLOAT64, DType, working

# The first two butterflies are (a + t b, t a - b) with these t. With t = 1 a lone spike would
# become 256 equal magnitudes, their next transform would fall on a lattice, and rounding a
# lattice is biased.
SKEWS = (0.8, 0.71)

# The rotation multiplies every length by this.
GAIN = math.sqrt(2**14 * math.prod(1 + skew**2 for skew in SKEWS))

# A block's scale is an unsigned float with this many mantissa bits.
SCALE_MANTISSA = 7

# The Lloyd-Max magnitudes for a standard normal, as (code, magnitude) corners of a broken line.
# A line needs no table look-up and inverts exactly. Its squared error is above the optimum by 0%
# at 2 bits, 1.6% at 4 and 14% at 8.
_CORNERS = {
    2: ((0, 0.4528), (1, 1.5104)),
    3: ((0, 0.2452), (2, 1.3330), (3, 2.1436)),
    4: ((0, 0.1288), (4, 1.2492), (6, 2.0459), (7, 2.7134)),
    5: ((0, 0.0668), (9, 1.3885), (13, 2.3009), (15, 3.1901)),
    6: ((0, 0.0342), (21, 1.6571), (28, 2.6480), (31, 3.6209)),
    7: ((0, 0.0175), (42, 1.6744), (57, 2.7955), (63, 3.9981)),
    8: ((0, 0.0089), (84, 1.6956), (115, 2.9089), (127, 4.3397)),
}


class Line(NamedTuple):
    slope: float
    offset: float


class Quantiser(NamedTuple):
    """Magnitudes are counted in units of the finest step between levels."""

    per_norm: float  # a rotated value in these units, per unit of the block's norm
    to_code: tuple[Line, ...]  # the least of these lines, truncated, is the nearest level's code
    to_level: tuple[Line, ...]  # the greatest of these lines is a code's level


def quantiser(bits: int) -> Quantiser:
    corners = _CORNERS[bits]
    step = (corners[1][1] - corners[0][1]) / corners[1][0]
    to_level = []
    for (code, level), (next_code, next_level) in itertools.pairwise(corners):
        slope = (next_level - level) / (next_code - code) / step
        to_level.append(Line(slope, level / step - slope * code))
    to_code = tuple(Line(1 / slope, 0.5 - offset / slope) for slope, offset in to_level)
    return Quantiser(16 / GAIN / step, to_code, tuple(to_level))


def scale_type(dtype: DType) -> DType:
    """Its exponent is wider than the values', so that no scale overflows or is subnormal."""
    return np.dtype(np.uint32 if dtype == FLOAT64 else np.uint16)


def moderate_exponents(bits: int, dtype: DType) -> range:
    """A scale with such an exponent is applied at once, and any other in two halves.

    One payload's rotated levels are 0 or between 2^-74 and 2^(12 + bits). Times such a scale they
    neither leave the normal numbers nor the range of `dtype`, so halves would give the same bits.
    """
    return range(finfo(working(dtype)).minexp + 74, finfo(dtype).maxexp - 13 - bits)
