"""Masked and Minifloat, the two codes of the default."""

import ml_dtypes
import numpy as np
import pytest
from support.codecs import normal, round_trip, squared_error
from support.specification import decode_packet

import thinwire as tw

SPECS = ["masked:bits=3", "minifloat:bits=8", "minifloat:bits=16"]


def with_zeros(shape, share):
    return normal(shape) * (np.random.default_rng(1).random(shape) >= share)


@pytest.mark.parametrize("spec", [*SPECS, "masked:bits=6"])
def test_packets_follow_the_specification(spec):
    x = normal((37, 50)) * np.exp(8 * normal((37, 1), seed=2))
    x[:9] = with_zeros((9, 50), 0.3)
    stored = bytes(tw.encode(x, spec, seed=3))
    decoded = tw.decode(stored)
    slack = 1e-5 * abs(x).max() if spec.startswith("masked") else 0
    np.testing.assert_allclose(decoded, decode_packet(stored), rtol=0, atol=slack)
    np.testing.assert_allclose(decoded[:5], decode_packet(stored)[:5], rtol=0, atol=1e-5)


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("share", [0.002, 0.5, 0.99])
def test_zeros_stay_zero_and_the_rest_has_no_bias(spec, share):
    x = with_zeros(3000, share)
    draws = np.array([round_trip(x, spec, seed) for seed in range(200)])
    assert not draws[:, x == 0].any()
    assert squared_error(draws.mean(0), x) < 2 * squared_error(draws, x[None]) / 200**2


def test_a_masked_tile_is_as_precise_as_one_bit_less():
    x = with_zeros(50_000, 0.03)
    masked, rotated = (squared_error(round_trip(x, c), x) for c in ("masked:4", "rotated:3"))
    assert masked == pytest.approx(rotated, rel=0.1)


@pytest.mark.parametrize(("bits", "octaves", "error"), [(8, 28, 2**-2), (16, 60, 2**-9)])
def test_minifloats_keep_small_values_beside_large_ones(bits, octaves, error):
    rng = np.random.default_rng(0)
    x = (rng.choice([-1, 1], 5000) * 2 ** rng.uniform(0, octaves, 5000)).astype(np.float32)
    np.testing.assert_allclose(round_trip(x, f"minifloat:{bits}"), x, rtol=error)


@pytest.mark.parametrize("spec", ["masked:3", "minifloat:16"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_other_dtypes_keep_zeros_at_their_limits(spec, dtype):
    limits, signs = ml_dtypes.finfo(dtype), np.sign(with_zeros(1000, 0.5)).astype(np.float64)
    for size in float(limits.max), float(limits.smallest_subnormal):
        decoded = round_trip((signs * size).astype(dtype), spec).astype(np.float64) / size
        assert not decoded[signs == 0].any()
        assert squared_error(decoded, signs) < 0.15


@pytest.mark.parametrize("spec", ["masked:1", "masked:9", "minifloat:7"])
def test_other_widths_are_refused(spec):
    with pytest.raises(ValueError, match="bits must be"):
        tw.codec(spec)
