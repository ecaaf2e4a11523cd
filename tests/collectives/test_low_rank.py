"""The mean through low-rank factors, on threads. `test_transports` runs it on the others."""

import numpy as np
import pytest
from ml_dtypes import finfo
from support.codecs import FLOATS, assert_same_bits, low_rank, normal, squared_error

import thinwire as tw
from thinwire._kernels.dtypes import HALVES
from thinwire.codecs.plan import Placed
from thinwire.codecs.recipe import Policy
from thinwire.collectives.bundles import Whole
from thinwire.collectives.engine import Engine
from thinwire.collectives.mean import Peers


def means(steps, codec):
    """The mean at each step of `steps`, which lists every rank's array."""
    results = tw.run_local(
        lambda group: [
            group.mean(xs[group.rank], codec, seed=i, key="x") for i, xs in enumerate(steps)
        ],
        len(steps[0]),
    )
    for others in results[1:]:
        assert_same_bits(np.stack(others), np.stack(results[0]))
    return results[0]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_mean_of_low_rank_is_found_at_once(ranks, dtype):
    xs = np.stack([low_rank((120, 90), 2, seed=rank) for rank in range(ranks)]).astype(dtype)
    (mean,) = means([xs], tw.LowRank(8, bits=8))
    assert squared_error(mean, xs.astype(float).mean(0)) < 3e-3


def test_it_follows_powersgd_as_the_paper_has_it():
    """Once warm, both take the dominant subspace, whatever they started from."""
    signal = low_rank((80, 70), 3) * 3
    steps = [[signal + normal((80, 70), seed=2 * i + r + 5) for r in range(2)] for i in range(4)]
    right, residual = normal((70, 3)), 0
    for xs in steps:
        matrix = np.mean(xs, 0) + residual
        left = np.linalg.qr(matrix @ right).Q
        right = matrix.T @ left
        residual = matrix - left @ right.T
    ours = means(steps, tw.LowRank(3, bits=8))[-1]
    assert squared_error(ours, left @ right.T) < 0.1 * squared_error(ours, matrix)


def test_feedback_delivers_what_the_factors_miss():
    xs = normal((3, 40, 40))
    sent = means([xs] * 150, tw.LowRank(4))
    assert squared_error(sent[0], xs.mean(0)) > 0.6
    assert squared_error(np.mean(sent, 0), xs.mean(0)) < 0.03


def test_feedback_delivers_rows_that_only_one_rank_uses():
    xs = normal((2, 40, 40))
    xs[0, :20] = xs[1, 20:] = 0
    assert squared_error(np.mean(means([xs] * 150, tw.LowRank(4)), 0), xs.mean(0)) < 0.03


def test_unused_rows_stay_zero_and_an_idle_matrix_keeps_its_residual():
    xs = normal((2, 60, 40))
    xs[:, 10:30] = xs[0, 30] = 0
    first, idle, tiny = means([xs, 0 * xs, 1e-9 * xs], tw.LowRank(2))
    assert (first.any(1) == xs.any((0, 2))).all()
    assert (tiny.any(1) == xs.any((0, 2))).all()
    assert not idle.any()
    assert abs(tiny).max() > 0.1


def test_a_step_that_is_not_finite_on_one_rank_is_forgotten_by_all():
    xs = normal((3, 60, 40))
    bad = xs.copy()
    bad[1, 5, 5] = np.inf

    def run(steps):
        codec = tw.LowRank(2)
        return tw.run_local(lambda g: [g.mean(x[g.rank], codec, seed=1, key="x") for x in steps], 3)

    for broken, unbroken in zip(run([xs, bad, xs]), run([xs, xs]), strict=True):
        assert not np.isfinite(broken[1]).all()
        assert_same_bits(broken[2], unbroken[1])


@pytest.mark.parametrize("shape", [(), (0, 5), (5000,), (4, 4), (2, 3000)])
def test_what_is_not_worth_factoring_is_quantised(shape):
    xs = normal((2, *shape))
    (mean,) = means([xs], tw.LowRank(2, bits=8))
    np.testing.assert_allclose(mean, xs.mean(0), atol=0.05)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_vector_of_halves_gets_the_same_finite_mean_alone_as_beside_a_matrix(dtype):
    placed = [Placed(0, 0, (300,)), Placed(1, 300, (40, 40))]

    def mean(group, tensors, count):
        values = normal(1900, seed=group.rank)[:count].astype(dtype)
        values[:20] = finfo(dtype).max
        engine = Engine([Peers(group.transport, (0, 1, 2))], Policy(tw.LowRank(2).recipe))
        engine.start(Whole(placed[:tensors], dtype, [300, 1600]), values)
        engine.finish()
        return values[:300]

    alone = tw.run_local(lambda group: mean(group, 1, 300), 3)[0]
    assert_same_bits(alone, tw.run_local(lambda group: mean(group, 2, 1900), 3)[0])
    assert np.isfinite(alone).all()
