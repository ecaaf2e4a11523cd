import numpy as np
import pytest
from support.codecs import FLOATS, normal, round_trip, squared_error
from support.specification import decode_packet

import thinwire as tw


@pytest.mark.parametrize("bits", range(1, 9))
def test_size(bits):
    assert len(tw.encode(normal(2**16), tw.Rotated(bits)).payload) == 2**13 * (bits + 1 / 16) + 1


@pytest.mark.parametrize("bits", range(1, 9))
def test_decoding_follows_the_specification(bits):
    x = normal((37, 20)) * 1e-20
    x[[0, 9, 36]] = 0
    stored = bytes(tw.encode(x, tw.Rotated(bits), seed=bits))
    np.testing.assert_allclose(tw.decode(stored), decode_packet(stored), rtol=0, atol=1e-25)


@pytest.mark.parametrize("bits", [1, 2, 3, 4, 8])
@pytest.mark.parametrize(
    "start",
    [[1, 0.05], [1, 1, 0.01], [1] + [0] * 15 + [0.05], [1] * 255 + [9], normal(256) ** 5],
    ids=["spike", "pair", "column", "flat", "heavy"],
)
def test_unbiased(bits, start):
    block, draws = np.zeros(256, np.float32), 8000
    block[: len(start)] = start
    # Each block has its own rotation.
    errors = round_trip(np.tile(block, draws), tw.Rotated(bits)).reshape(draws, 256) - block
    errors = errors.astype(np.float64)
    scores = errors.mean(0) / errors.std(0) * draws**0.5
    assert abs(scores).max() < 4.7
    assert np.square(scores).mean() < 1.35


def test_errors_of_different_seeds_are_independent():
    x = normal(20_000)
    mean = np.mean([round_trip(x, tw.Rotated(2), seed) for seed in range(16)], axis=0)
    assert squared_error(mean, x) == pytest.approx(0.133 / 16, rel=0.05)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(40000, 1), (9000, 3), (700, 64), (50, 4, 3, 3), (5, 20001)])
def test_zero_rows_stay_zero_and_others_do_not(shape, dtype):
    x, zero = normal(shape, dtype), normal(shape[0], seed=1) > 0.2
    x[zero] = -0.0
    x[1], zero[1] = 0, False
    x[1].flat[-1] = 1  # found only by reading to the row's end
    rows = round_trip(x, tw.Rotated(4)).reshape(shape[0], -1)
    assert not rows[zero].any()
    assert rows[1, -1] > 0.5
    assert rows[~zero].any(axis=1).mean() > 0.999


def test_wide_last_axes_are_rows_too():
    x = normal((4, 5, 48))
    x[2, 3] = 0
    assert not round_trip(x, tw.Rotated(4))[2, 3].any()


def test_blocks_keep_their_own_precision():
    x = normal((40, 256)) * (10.0 ** np.arange(-38, 2).reshape(-1, 1)).astype(np.float32) * 1e18
    for exact, decoded in zip(x, round_trip(x, tw.Rotated(4)), strict=True):
        assert squared_error(decoded, exact) < 0.02


@pytest.mark.parametrize("bits", [0, 9, 2.5, "two", True, None])
def test_bad_bits(bits):
    with pytest.raises(ValueError, match="bits must be"):
        tw.Rotated(bits)
