"""The mean of masked payloads with one seed, which takes one rotation back."""

import ml_dtypes
import numpy as np
import pytest
from support.codecs import normal, squared_error
from support.senders import NOT_FINITE_TILE, awkward_senders
from support.specification import rotated_tile

from thinwire._kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from thinwire._kernels.layout import SOURCE, Layout, segment_table
from thinwire.codecs.rotated import Masked


def mean_of(values, weights, bits=3, seed=5):
    """The decoded mean, whether it was reported finite, and the payloads."""
    codec, count = Masked(bits), values.shape[1]
    segments = segment_table([(0, count, 0, 0, count, 0)])
    segments["nbytes"] = codec.sizes(segments, values.dtype)
    layout = Layout(segments, values.dtype, between_ranks=True)
    sent, mean = np.zeros((len(values), layout.nbytes), np.uint8), np.empty_like(values[0])
    for x, payload in zip(values, sent, strict=True):
        codec.encode(x, layout, payload, seed)
    finite = codec.decode(sent, np.array([(seed, w) for w in weights], SOURCE), layout, mean)
    return mean, finite, sent


@pytest.mark.parametrize("weights", [[1, 1], [1, 3, 2], [5, 1, 1, 2, 1]])
def test_it_follows_the_specification(weights):
    values = awkward_senders(FLOAT32)[np.arange(len(weights)) % 3, : 256 * NOT_FINITE_TILE]
    mean, finite, sent = mean_of(values, weights)
    assert finite
    for at, tiles in enumerate(sent.reshape(len(weights), -1, 98).swapaxes(0, 1)):
        terms = [rotated_tile(bytes(tile), 3, 5, 256 * at, True, hides=False) for tile in tiles]
        span, largest = slice(256 * at, 256 * at + 256), np.finfo(FLOAT32).max
        expected = np.average(terms, 0, weights).ravel() * values[:, span].any(0)
        slack = 1e-6 * np.abs(terms).max()
        np.testing.assert_allclose(mean[span], expected.clip(-largest, largest), 0, slack)


@pytest.mark.parametrize(
    ("bits", "dtype"),
    [(3, FLOAT32), (4, FLOAT32), (3, FLOAT16), (3, BFLOAT16), (3, FLOAT64)],
    ids=str,
)
def test_zeros_limits_and_tiles_that_are_not_finite(bits, dtype):
    values, weights = awkward_senders(dtype), np.array([1, 3, 2])
    mean, finite, _ = mean_of(values, weights, bits)
    mean, values = mean.astype(FLOAT64), values.astype(FLOAT64)
    tile = np.arange(len(mean)) // 256
    assert not finite
    np.testing.assert_array_equal(np.isfinite(mean), tile != NOT_FINITE_TILE)
    assert not mean[~values.any(0) & (tile != NOT_FINITE_TILE)].any()
    for at in set(tile) - {NOT_FINITE_TILE}:
        own = values[:, tile == at]
        size = max(abs(own).max(), float(ml_dtypes.finfo(dtype).smallest_subnormal))
        error = mean[tile == at] / size - weights / weights.sum() @ (own / size)
        assert np.square(error).sum() <= 0.1 * np.square(own / size).sum(1).max()


def test_it_has_no_bias_where_masks_differ():
    values = normal((2, 512)) * (normal((2, 512), seed=1) > 0)
    draws = np.array([mean_of(values, [1, 1], seed=seed)[0] for seed in range(200)])
    exact = values.mean(0)
    assert squared_error(draws.mean(0), exact) < 2 * squared_error(draws, exact[None]) / 200**2
