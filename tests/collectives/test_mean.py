"""The compressed mean, on threads."""

from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from support.codecs import FLOATS, MAIN_CODECS, assert_same_bits, normal, squared_error
from support.traffic import bytes_sent

import thinwire as tw
from thinwire.collectives import plain_mean


def mean_of(xs, codec=None, machines=None, seed=0):
    def run(group):
        return group.mean(xs[group.rank], codec, seed=seed, key="x")

    results = tw.run_local(run, len(xs), machines=machines)
    for result in results:
        assert_same_bits(result, results[0])
    return results[0]


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_plain_mean_is_right_wherever_it_fits(dtype, ranks):
    limits = ml_dtypes.finfo(dtype)
    for extreme in limits.max, limits.smallest_subnormal:
        xs = np.full((ranks, 700), extreme, dtype)
        np.testing.assert_allclose(mean_of(xs).astype("f8"), float(extreme), rtol=float(limits.eps))
    for shape in (), (0, 3), (3,), (41, 50):
        xs = normal((ranks, *shape), dtype)
        exact = xs.astype("f8").mean(0)
        np.testing.assert_allclose(mean_of(xs).astype("f8"), exact, atol=2 * float(limits.eps))


def test_numbers_give_numbers():
    assert tw.run_local(lambda group: group.mean(group.rank), 2) == [0.5, 0.5]
    assert type(tw.run_local(lambda group: group.mean(np.float32(1)), 2)[0]) is np.float32


def test_integers_give_floats():
    assert mean_of(np.array([[127, 1], [127, 2]], np.int8)).tolist() == [127, 1.5]


@pytest.mark.parametrize(("ranks", "quantisations"), [(2, 1), (3, 2), (64, 2)])
def test_errors_average_out(ranks, quantisations):
    xs = normal((ranks, 2**16))
    error = squared_error(mean_of(xs, tw.Rotated(4)), xs.mean(0))
    assert error == pytest.approx(0.0097 * quantisations, rel=0.06)
    same = np.broadcast_to(xs[0], xs.shape)
    error = squared_error(mean_of(same, tw.Rotated(4)), xs[0])
    assert error == pytest.approx(0.0097 * (1 / ranks + quantisations - 1), rel=0.06)


@pytest.mark.parametrize("codec", MAIN_CODECS, ids=str)
@pytest.mark.parametrize("ranks", [2, 5, 64])
def test_traffic_is_flat(codec, ranks):
    x = normal((1001, 300))
    if codec.name == "lowrank":  # each rank should own several tiles of each factor
        x, codec = normal((1024, 1024)), tw.LowRank(128).recipe.codec
    sent = bytes_sent(lambda group: group.mean(x, codec, key="x"), ranks)
    payloads = max(sent.totals) / tw.encode(x, codec, key="x").nbytes
    assert payloads <= (2.2 if ranks > 2 else 1.1)


@pytest.mark.parametrize(
    "machines", [[0, 0, 1, 1], [0, 1, 0, 1, 1], [0, 1, 1, 2, 2, 2], [0, 1, 2] * 2]
)
def test_machines_count_by_their_ranks(machines):
    xs = normal((len(machines), 90, 111)) + np.arange(len(machines), dtype="f4")[:, None, None]
    xs[:, 7] = 0
    np.testing.assert_allclose(mean_of(xs, machines=machines), xs.mean(0), atol=1e-5)
    compressed = mean_of(xs, tw.Rotated(4), machines)
    assert 0.002 < squared_error(compressed, xs.mean(0)) < 0.02
    assert not compressed[7].any()


def test_traffic_between_machines_does_not_grow_with_their_ranks():
    x = normal(2**18)

    def crossing(group):
        start, crossed = group.transport.start, []
        machines = group.machines

        def record(sends, receives):
            away = [m for peer, m in sends.items() if machines[peer] != machines[group.rank]]
            crossed.extend(map(len, away))
            return start(sends, receives)

        group.transport.start = record
        group.mean(x, tw.Rotated(4))
        return sum(crossed)

    for each in 1, 2, 4:
        total = sum(tw.run_local(crossing, 2 * each, machines=[0, 1] * each)) / 2
        assert total == pytest.approx(tw.encode(x, tw.Rotated(4)).nbytes, rel=0.04)


@pytest.mark.parametrize("ranks", [2, 3, 6])
def test_unscaled_onebit_is_a_majority_vote_and_ties_give_one(ranks):
    xs = normal((ranks, 3000, 2))
    xs[:, 5] = 0
    expected = np.where(np.sign(xs).sum(0) < 0, -1, 1)
    expected[5] = 0
    assert (mean_of(xs, tw.OneBit(scaled=False)) == expected).all()


def test_onebits_scale_ignores_zero_rows():
    xs = np.zeros((2, 1000, 24), np.float32)
    xs[:, ::100] = -3
    assert (mean_of(xs, tw.OneBit()) == xs[0]).all()


def test_randomk_is_scaled_once():
    xs = normal((3, 4096))
    result = mean_of(xs, tw.RandomK(0.25))
    assert np.count_nonzero(result) == 1024
    np.testing.assert_allclose(result[result != 0], 4 * xs.mean(0)[result != 0], atol=1e-5)


@pytest.mark.parametrize("codec", [*MAIN_CODECS, None], ids=str)
def test_one_nan_reaches_every_rank(codec):
    xs = normal((3, 5000))
    xs[1, 4321] = np.nan
    assert np.isnan(mean_of(xs, codec)).any()


def test_calls_draw_new_noise_and_threads_may_share_a_stateful_codec():
    xs = normal((3, 3000))
    assert (mean_of(xs, "rotated", seed=None) != mean_of(xs, "rotated", seed=None)).any()
    codec = tw.ErrorFeedback(tw.TopK(0.25))
    average = np.mean([mean_of(xs, codec) for _ in range(100)], axis=0)
    assert squared_error(average, xs.mean(0)) < 0.005


@pytest.mark.parametrize("machines", [[0, 1], [0, 1, 2], [0, 1, 1, 2, 2]])
@pytest.mark.parametrize("spec", ["rotated:bits=4", "onebit:ef=vanilla"])
def test_waves_change_no_bit(spec, machines, monkeypatch):
    xs = normal((len(machines), 3100, 1031))

    def run(group):
        codec = tw.codec(spec)
        return [group.mean(xs[group.rank], codec, seed=step, key="x") for step in range(2)][-1]

    waves = tw.run_local(run, len(xs), machines=machines)[-1]
    monkeypatch.setattr("thinwire.collectives.mean._MOST_WAVES", 1)
    whole = tw.run_local(run, len(xs), machines=machines)[-1]
    assert_same_bits(waves, whole)
    assert squared_error(waves, xs.mean(0)) < (0.03 if spec.startswith("rotated") else 1.5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("ranks", "count"),
    [(2, 9), (5, 9), (3, 1001), (9, 9), (2, 70_001), (2, 2**21 + 1), (3, 100_001), (6, 70_000)],
)
@pytest.mark.parametrize("weighs", [False, True])
def test_a_plain_mean_has_the_bits_of_the_general_one(ranks, count, dtype, weighs, monkeypatch):
    def run(group):
        return group.mean(xs[group.rank], weight=11 - group.rank if weighs else None)

    xs = normal((ranks, count), dtype)
    xs[:, 5], xs[0, -1], xs[1, -2] = np.finfo(dtype).max / 1.5, np.nan, np.inf
    before = xs.copy()
    assert plain_mean.suits(xs[0], range(ranks), True)
    half_zeros = np.where(np.arange(count) % 999 < 500, xs[0], 0)
    assert plain_mean.suits(half_zeros, range(ranks), True) == (half_zeros.nbytes < 4096)
    means = tw.run_local(run, ranks)
    monkeypatch.setattr(plain_mean, "suits", lambda values, *_: values[0] != xs[1, 0])
    general = tw.run_local(run, ranks)[0]
    for mean in means:
        np.testing.assert_array_equal(mean, general)
    assert np.isfinite(general[:-2]).all()
    np.testing.assert_array_equal(xs, before)


@pytest.mark.parametrize("machines", [[0, 1], [0, 1, 2], [0, 0, 1, 1, 1]])
def test_a_few_values_are_averaged_in_the_opening_frame(machines):
    def run(group):
        group.mean(0.0)  # finds the machines
        with mock.patch.object(group.transport, "start", wraps=group.transport.start) as start:
            means = group.mean(np.arange(29.0) + group.rank), group.mean(2.0, weight=group.rank)
        return start.call_count, means[0].tolist(), means[1]

    expected = (2, (np.arange(29) + (len(machines) - 1) / 2).tolist(), 2)
    assert tw.run_local(run, len(machines), machines=machines) == [expected] * len(machines)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("codec", "machines"), [(None, "abcd"), (None, "aabb"), ("topk:9999", "abcd")]
)
def test_a_mask_of_the_lowest_floats_stays_finite_under_any_weights(dtype, codec, machines):
    def run(group):
        weights = np.random.default_rng(0).integers(1, 100, (40, 4))[:, group.rank]
        return [group.mean(mask, codec, weight=weight) for weight in weights]

    mask = np.full(300, np.finfo(dtype).min)
    for mean in tw.run_local(run, 4, machines=machines)[0]:
        np.testing.assert_allclose(mean, mask, rtol=4 * np.finfo(dtype).eps)
