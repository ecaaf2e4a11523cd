"""The search behind the time-to-loss benchmark, on made-up methods."""

import math

import pytest

from benchmarks.search import SEEDS, STRETCHES, fastest, neighbours


def search(methods, ceiling=math.inf):
    """`methods` maps a name to its time at equal steps, and its gap at each stretch."""
    asked = set()

    def gap(method, stretch, seeds):
        asked.add((method, seeds))
        found = methods[method][1][STRETCHES.index(stretch)]
        return found[seeds] if isinstance(found, dict) else found

    def seconds(method, stretch):
        return methods[method][0] * stretch

    return fastest(methods, gap, seconds, ceiling), asked


def test_extra_steps_are_interpolated_and_can_lose_the_lead():
    lossy, exact = (10, [0.03, -0.01]), (12, [0.009])
    (best,), _ = search({"lossy": lossy})
    assert (best.seconds, best.reached) == (pytest.approx(10 * 1.5**0.5), True)
    (best, *_), asked = search({"lossy": lossy, "exact": exact, "slow": (13, [0])})
    assert best == (12, "exact", 1, True)
    assert asked == {("lossy", 1), ("exact", 1), ("exact", SEEDS)}


@pytest.mark.parametrize(("first", "all_seeds", "stretch"), [(0, 0.02, 1.5**0.5), (0.02, 0, 1)])
def test_all_seeds_overrule_the_first(first, all_seeds, stretch):
    (best,), _ = search({"noisy": (1, [{1: first, SEEDS: all_seeds}, 0])})
    assert best.stretch == pytest.approx(stretch)


@pytest.mark.parametrize("gap", [0.02, math.nan])
def test_a_method_that_never_gets_there_has_a_bound_and_does_not_win(gap):
    found, _ = search({"stuck": (1, [gap] * 3), "exact": (5, [0])})
    assert found == [(5, "exact", 1, True), (2.25, "stuck", 2.25, False)]


def test_nothing_is_run_above_the_ceiling():
    assert search({"slow": (5, [0])}, ceiling=4) == ([(5, "slow", 1, False)], set())


def test_neighbours():
    assert neighbours("lowrank:rank=4,bits=8") == ["lowrank:rank=2,bits=8", "lowrank:rank=8,bits=8"]
    assert neighbours("powersgd:rank=1") == ["powersgd:rank=2"]
    assert neighbours("rotated:bits=2") == []
