"""The codecs that every shared test runs over, and data for them."""

import ml_dtypes
import numpy as np

import thinwire as tw
from thinwire.codecs.factors import Factors
from thinwire.codecs.minifloat import Minifloat
from thinwire.codecs.rotated import Masked

FLOATS = [np.dtype(each) for each in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]

# Each codec with a bound on its squared error for normal values, relative to their variance.
MAIN_CODECS = {
    tw.Rotated(4): 0.0105,
    tw.Cast("bfloat16"): 4e-6,
    tw.OneBit(): 0.38,
    tw.Dither(7): 0.08,
    tw.TopK(0.1): 0.58,
    tw.RandomK(0.25): 3.3,
    Factors(2): 0.0105,  # for a vector
}
OTHER_SETTINGS = {
    tw.Rotated(1): 0.6,
    tw.Rotated(2): 0.14,
    tw.Rotated(3): 0.038,
    tw.Rotated(5): 0.0028,
    tw.Rotated(6): 0.00075,
    tw.Rotated(7): 0.0002,
    tw.Rotated(8): 0.00006,
    Masked(3): 0.038,
    Minifloat(8): 0.006,
    Minifloat(16): 4e-7,
    tw.Cast("float16"): 6e-8,
    tw.codec("none"): 0,
    tw.OneBit(scaled=False): 0.43,
    tw.Dither(1000): 4e-6,
    tw.Dither(12, "natural", "l2"): 0.1,
}
ERROR_BOUNDS = MAIN_CODECS | OTHER_SETTINGS
FLOAT_CASES = [(codec, dtype) for codec in MAIN_CODECS for dtype in FLOATS] + [
    (codec, np.dtype(np.float32)) for codec in OTHER_SETTINGS
]
INTEGER_CASES = [
    (codec, dtype) for codec in MAIN_CODECS for dtype in INTEGERS if dtype in codec.dtypes
]


def normal(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def low_rank(shape, rank, seed=0):
    return normal((shape[0], rank), seed=seed + 100) @ normal((rank, shape[1]), seed=seed + 200)


def round_trip(x, codec, seed=0):
    return tw.decode(bytes(tw.encode(x, codec, seed, key="x")))


def squared_error(value, exact):
    exact = exact.astype(np.float64)
    return np.square(value.astype(np.float64) - exact).sum() / np.square(exact).sum()


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def golden_input(dtype):
    """Exact arithmetic only, so that it is the same everywhere."""
    values = (np.arange(9 * 35) ** 2 * 7919 % 201 - 100.0).reshape(9, 35)
    values[3] = 0
    return (
        values / 64 if dtype in FLOATS else abs(values) if dtype.kind == "u" else values
    ).astype(dtype)
