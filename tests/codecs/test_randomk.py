import math

import ml_dtypes
import numpy as np
import pytest
from support.sparse_codecs import (
    decoded,
    encoded,
    layout_of,
    length,
    random_values,
    spans,
    three_eager_threads,  # noqa: F401 - an autouse fixture
)

import thinwire as tw
from thinwire._kernels.layout import TASK, Layout, segment_table

GAMMA, MASK = 0x9E3779B97F4A7C15, 2**64 - 1
LONG = 3 * TASK + 77


def mix(bits):
    bits &= MASK
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & MASK
    return bits ^ bits >> 31


def drawn_positions(count, kept, seed, tensor=0, position=0):
    """The rule that docs/wire-format.md describes."""
    counter = mix(mix(seed + GAMMA) + tensor) + position * GAMMA
    rotation, positions = mix(~counter) * count >> 64, []
    for i in range(kept):
        start, stop = math.floor(i * (count / kept)), math.floor((i + 1) * (count / kept))
        fraction = (mix(counter + i * GAMMA) >> 32) / 2**32
        positions.append((start + math.floor(fraction * (stop - start)) + rotation) % count)
    return positions


def round_trip(x, codec, seed=0):
    return tw.decode(bytes(tw.encode(x, codec, seed)))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32, np.float64, np.int64])
def test_payloads_equal_the_reference(dtype):
    rng = np.random.default_rng(0)
    for size in (1, 2, 9, 49, 1000, TASK, LONG):
        x = random_values(rng, size, dtype)
        for kept in {1, size // 100 + 1, size * 2 // 3 + 1, size}:
            seed = int(rng.integers(2**64, dtype=np.uint64))
            positions, expected = drawn_positions(size, kept, seed), np.zeros_like(x)
            expected[positions] = x[positions]
            packet = tw.encode(x, tw.RandomK(kept, unbiased=False), seed)
            assert len(set(positions)) == kept
            assert packet.payload.tobytes() == x[positions].tobytes()
            assert tw.decode(bytes(packet)).tobytes() == expected.tobytes()


def test_every_small_size_and_rotation():
    for size in range(1, 60):
        x = np.arange(size, dtype=np.float32)
        for kept in range(1, size + 1):
            for seed in range(size * kept, size * kept + 3):
                sent = tw.encode(x, tw.RandomK(kept), seed).payload.view(np.float32)
                assert sent.tolist() == drawn_positions(size, kept, seed)


def test_positions_follow_the_tensor_and_the_shard():
    codec, x = tw.RandomK(0.1), np.arange(500, dtype=np.float32)
    segments = segment_table([(0, 500, 3, 0, 1500, 0), (0, 500, 4, 512, 1500, 0)])
    segments["offset"], segments["nbytes"] = (0, 200), codec.sizes(segments, x.dtype)
    sent = encoded(codec, x, Layout(segments, x.dtype), seed=9).view(np.float32)
    assert sent.tolist() == drawn_positions(500, 50, 9, 3) + drawn_positions(500, 50, 9, 4, 512)


@pytest.mark.parametrize(("size", "kept"), [(10, 1), (10, 3), (10, 7), (37, 5)])
def test_it_is_unbiased_at_every_position(size, kept):
    codec, draws = tw.RandomK(kept), 40_000
    layout = layout_of(codec, [size] * draws, np.float32)
    out, _ = decoded(codec, encoded(codec, np.ones(length(layout), np.float32), layout), layout)
    mean = out[layout.segments["start"][:, None] + np.arange(size)].mean(axis=0, dtype=np.float64)
    assert abs(mean - 1).max() < 4 * math.sqrt((size / kept - 1) / draws)


def test_it_does_not_lock_on_to_columns():
    kept = round_trip(np.ones((2000, 100), np.float32), tw.RandomK(0.01)) != 0
    assert kept.any(axis=0).all()


def test_feedback_is_stable_and_sends_everything():
    codec, x = tw.ErrorFeedback(tw.RandomK(0.05, seed=1)), np.ones(200, np.float32)
    sent = sum(tw.decode(bytes(tw.encode(x, codec, key="x"))) for _ in range(2000))
    np.testing.assert_array_equal(sent + codec.residual("x"), 2000 * x)
    assert codec.residual("x").min() == 0
    assert codec.residual("x").mean() < 25  # a value waits 19 steps on average


def test_scaling_saturates_but_keeps_what_is_not_finite():
    def kept(value, dtype):
        result = round_trip(np.full(10, value, dtype), tw.RandomK(3))
        return result[result != 0][0]

    assert kept(-3e38, np.float32) == np.finfo(np.float32).min
    assert kept(60000, np.float16) == 65504
    assert kept(-np.inf, np.float32) == -np.inf
    assert np.isnan(kept(np.nan, np.float16))
    assert [kept(value, np.int8) for value in (1, 2, -2, 100, -100)] == [3, 7, -7, 127, -128]


def test_keeping_everything_is_exact_for_large_integers():
    x = np.int64([2**63 - 1, -(2**63), 2**53 + 1])
    assert round_trip(x, tw.RandomK(3)).tolist() == x.tolist()


def test_values_are_scaled_after_they_travel_in_a_narrower_dtype():
    packet = tw.encode(np.full(100, 1000.1, np.float32), tw.RandomK(1, dtype="float16"))
    assert len(packet.payload) == 2
    assert tw.decode(packet).sum() == 100_000


def test_sources_may_have_their_own_seeds():
    codec, seeds = tw.RandomK(0.25), (1, 2)
    layout = layout_of(codec, [256, 4 * TASK + 8, 12], np.float32)
    x = random_values(np.random.default_rng(1), length(layout), np.float32)
    payloads = [encoded(codec, x, layout, seed) for seed in seeds]
    first, second = (decoded(codec, payloads[i], layout, [seeds[i]])[0] for i in range(2))
    mean, finite = decoded(codec, payloads, layout, seeds, (1, 3))
    assert finite
    np.testing.assert_array_equal(mean, (first + 3 * second) / 4)


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_value_that_is_not_drawn_still_spoils_its_segment_between_ranks(bad):
    codec = tw.RandomK(1)
    layout = layout_of(codec, [300, LONG, 300], np.float32, between_ranks=True)
    x = np.ones(length(layout), np.float32)
    x[spans(layout)[1][0].stop - 1] = bad
    out, finite = decoded(codec, encoded(codec, x, layout), layout)
    assert not finite
    assert [np.isfinite(out[values]).all() for values, _ in spans(layout)] == [True, False, True]


def test_feedback_forgets_a_step_with_a_nan_that_is_not_drawn():
    codec, x = tw.ErrorFeedback(tw.RandomK(1, seed=0)), np.ones(1000, np.float32)
    tw.encode(x, codec, key="x")
    before, x[5] = codec.residual("x"), np.nan
    assert np.isnan(tw.decode(tw.encode(x, codec, key="x"))).any()
    np.testing.assert_array_equal(codec.residual("x"), before)


@pytest.mark.parametrize("workers", [2, 3])
def test_a_mean_between_ranks_is_scaled_once(workers):
    def mean(group):
        return group.mean(np.full(24 * 1024, group.rank + 1, np.float32), tw.RandomK(0.125))

    for result in tw.run_local(mean, workers):
        assert np.unique(result).tolist() == [0, 8 * (workers + 1) / 2]
        assert np.count_nonzero(result) == result.size // 8
