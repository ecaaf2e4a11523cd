"""The pace on a computed link, in units of a step."""

import numpy as np
import pytest

import thinwire as tw
from thinwire.collectives.trickle.pace import TIMINGS, Pacer


def follow(pacer, rates, latency=0.5, work=0.01):
    """Each exchange's pace and wait. Timings are told with the next message, as between ranks."""
    told, history = np.zeros(2, TIMINGS), []
    for rate in rates:
        pace = pacer.pace
        transfer = latency + pace.bits / rate
        history.append((*pace, max(transfer - pace.every, 0)))
        pacer.observe(told)
        told[:] = [(pace.bits, transfer + late, 1, work, latency) for late in (0, 7)]
    return np.array(history).T


@pytest.mark.parametrize("rate", [0.003, 0.03, 0.3])
@pytest.mark.parametrize("latency", [0.01, 0.5, 4])
def test_it_fills_the_link_without_waiting_for_it(rate, latency):
    bits, every, waits = follow(Pacer(tw.Trickle(), 1), [rate] * 150, latency)
    assert not waits[-100:].any()
    assert waits.sum() < 0.05 * every.sum()
    assert bits[-1] > 0.055
    assert bits[-1] / every[-1] > 0.2 * rate


def test_it_follows_a_link_that_slows_down_and_recovers():
    bits, every, waits = follow(Pacer(tw.Trickle(), 1), [0.1] * 40 + [0.01] * 40 + [0.1] * 150)
    assert waits[40:45].any()
    assert not waits[48:].any()
    assert bits[-1] / every[-1] == pytest.approx(bits[39] / every[39], rel=0.1)


def test_one_stall_at_the_start_does_not_hold_it_back():
    bits, _, waits = follow(Pacer(tw.Trickle(), 1), [3, 0.001, *[3] * 20])
    assert waits[1]
    assert bits[-1] > 2


def test_its_own_work_stays_a_small_share_of_a_step():
    for work in (0.02, 0.08, 0.14):
        _, every, _ = follow(Pacer(tw.Trickle(), 1), [1] * 20, latency=0.01, work=work)
        assert 0.01 <= work / every[-1] <= 0.05


def test_what_is_given_is_kept():
    bits, every, _ = follow(Pacer(tw.Trickle(bits=0.06), 3), [1] * 20)
    np.testing.assert_allclose(3 * bits / every, 0.06)
    assert every[-1] == 3
    bits, every, waits = follow(Pacer(tw.Trickle(every=5), 3), [0.05] * 20)
    assert set(every) == {5}
    assert bits[-1] > 0.15
    assert not waits[-1]
