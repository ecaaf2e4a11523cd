"""OneBit, Dither and Cast."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.codecs import FLOATS, INTEGERS, assert_same_bits, normal, round_trip
from support.specification import decode_packet

import thinwire as tw

BYTEPS = json.loads((Path(__file__).parents[1] / "vectors" / "onebit.json").read_text())["cases"]
DITHERS = [tw.Dither(7), tw.Dither(1000), tw.Dither(12, "natural", "l2"), tw.Dither(3, "natural")]


def test_onebit_equals_byteps():
    assert len(BYTEPS) > 20
    for case in BYTEPS:
        x, expected = (np.array(case[key], case["dtype"]) for key in ("x", "decoded"))
        decoded = round_trip(x, tw.OneBit(case["scaled"]))
        # BytePS rounds a float64 scale to float32.
        assert (decoded.astype(np.float32) == expected).all(), case


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_onebit_rounds_for_integers(dtype):
    limits = np.iinfo(dtype)
    x = np.array([0, 3, 8 if dtype.kind == "u" else -8], dtype)
    assert round_trip(x, tw.OneBit()).tolist() == [4, 4, 4 if dtype.kind == "u" else -4]
    for extreme in limits.min, limits.max:
        decoded = round_trip(np.full(300, extreme, dtype), tw.OneBit())
        assert decoded.tolist() == pytest.approx([extreme] * 300, rel=1e-15)


@pytest.mark.parametrize("codec", [tw.OneBit(), *DITHERS], ids=str)
def test_decoding_follows_the_specification(codec):
    stored = bytes(tw.encode(normal((37, 20)), codec))
    np.testing.assert_allclose(tw.decode(stored), decode_packet(stored), rtol=1e-6)


@pytest.mark.parametrize("codec", DITHERS, ids=str)
def test_dither_picks_a_neighbouring_level_without_bias(codec):
    x, draws, s = normal(600) ** 3, 2000, codec.levels
    norm = np.linalg.norm(x.astype(np.float64), np.inf if codec.normalize == "max" else 2)
    natural = np.append(0, 2.0 ** np.arange(1 - min(s, 99), 1))
    ladder = norm * (natural if codec.partition == "natural" else np.linspace(0, 1, s + 1))
    above = np.searchsorted(ladder, abs(x)).clip(1, s)
    low, high = ladder[above - 1], ladder[above]
    decoded = np.array([round_trip(x, codec, seed) for seed in range(draws)]) * np.sign(x)
    went_up = np.isclose(decoded, high, rtol=1e-6, atol=0)
    assert (went_up | np.isclose(decoded, low, rtol=1e-6, atol=0)).all()
    chance = (abs(x) - low) / (high - low)
    spread = np.sqrt((chance * (1 - chance) + 1 / draws) / draws)
    assert (abs(went_up.mean(0) - chance) < 4.5 * spread).all()


def test_dither_rounds_the_values_of_a_tile_independently():
    x = np.full((4000, 256), 0.5 / 7, np.float32)
    x[0, 0] = 1
    correlations = np.corrcoef(round_trip(x, tw.Dither(7))[1:].T) - np.eye(256)
    assert abs(correlations).max() < 0.08


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_l2_norms_of_float64_stay_in_range(scale):
    x = normal(500, np.float64)
    codec = tw.Dither(12, "natural", "l2")
    np.testing.assert_allclose(round_trip(x * scale, codec) / scale, round_trip(x, codec))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("target", ["float16", "bfloat16"])
@np.errstate(over="ignore")
def test_cast_rounds_like_numpy(dtype, target):
    x = (normal(50_000, np.float64) * 4.0 ** normal(50_000, seed=1) ** 3).astype(dtype)
    # ml_dtypes rounds float64 twice; these values avoid the ties at which that shows.
    x = x.astype(np.float32).astype(dtype) if target == "bfloat16" else x
    expected = x if dtype.itemsize == 2 else x.astype(target).astype(dtype)
    assert_same_bits(round_trip(x, tw.Cast(target)), expected)
    assert len(tw.encode(x, tw.Cast(target)).payload) == 2 * x.size
