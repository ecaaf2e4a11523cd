"""The engine by itself, with no framework, on threads."""

import numpy as np
import pytest
from support.codecs import assert_same_bits, normal

import thinwire as tw
from thinwire._kernels.dtypes import FLOAT32
from thinwire.codecs.plan import Placed
from thinwire.codecs.recipe import Policy
from thinwire.codecs.stateful import recipe_of
from thinwire.collectives.bundles import Whole
from thinwire.collectives.engine import Engine
from thinwire.collectives.holdings import View
from thinwire.collectives.mean import Peers
from thinwire.collectives.thread_transport import Switchboard, ThreadTransport

SHAPE = (60, 50)
FEEDBACK = "onebit:ef=vanilla"


def engine_of(group, codec):
    bundle = Whole([Placed(0, 0, SHAPE)], FLOAT32, [3000])
    policy, views = Policy(recipe_of(tw.codec(codec))), [View(0, 0, SHAPE, (50, 1))]
    return Engine(
        [Peers(group.transport, group.machines)], policy, lambda: ([bundle], views)
    ), bundle


def step(engine, bundle, values):
    engine.begin()
    engine.start(bundle, values, out := np.empty_like(values))
    engine.finish()
    engine.settle()
    return out


def unsent(states):
    """What the residuals of all ranks will yet add to the means."""
    total = np.zeros(3000)
    for state in states:
        for role in "residual", "reply residual":
            for each in state["carried"].get(role, []):
                values = each["values"] * each["unit"] * each["share"]
                total[each["position"] :][: len(values)] += values
    return total


@pytest.mark.parametrize("machines", [(0, 1), (0, 1, 2), (0, 0, 0, 1, 1, 2, 2), (0, 0, 1)])
def test_runs_stay_in_flight_side_by_side_and_end_as_they_would_alone(machines):
    def work(group):
        xs, (engine, bundle) = (
            normal((4, 3000), seed=group.rank),
            engine_of(group, "rotated:bits=3"),
        )
        outs = np.empty_like(xs)
        for x, out in zip(xs, outs, strict=True):
            engine.start(bundle, x, out)
        engine.finish()
        return outs, [step(*engine_of(group, "rotated:bits=3"), x) for x in xs]

    for together, alone in tw.run_local(work, len(machines), machines=machines, timeout=60):
        assert_same_bits(together, np.stack(alone))


def test_an_abandoned_step_leaves_no_trace():
    def work(group, abandons):
        xs, (engine, bundle) = normal((3, 3000), seed=group.rank), engine_of(group, FEEDBACK)
        step(engine, bundle, xs[0])
        if abandons:
            engine.begin()
            engine.start(bundle, xs[1])
            engine.abandon()
        return step(engine, bundle, xs[2]), engine.steps

    broken, unbroken = (tw.run_local(lambda g, a=a: work(g, a), 3, timeout=60)[0] for a in (1, 0))
    assert_same_bits(broken[0], unbroken[0])
    assert broken[1] == 2


def test_survivors_go_on_in_a_new_group_and_keep_what_they_had_not_sent():
    survivors = Switchboard(2, 60)

    def work(group):
        x, (engine, bundle) = normal(3000, seed=group.rank), engine_of(group, FEEDBACK)
        step(engine, bundle, x)
        if group.rank == 2:
            return None
        before = engine.state_dict()
        engine.begin()
        with pytest.raises(tw.PeerError):  # noqa: PT012 - it may show at either call
            engine.start(bundle, x.copy())
            engine.finish()
        engine.regroup([Peers(ThreadTransport(survivors, group.rank, None), (0, 1))])
        return x, before, step(engine, bundle, x), engine.state_dict()

    xs, before, means, after = zip(*tw.run_local(work, 3, timeout=60)[:2], strict=True)
    np.testing.assert_allclose(means[0] + unsent(after), np.mean(xs, 0) + unsent(before), atol=1e-5)


@pytest.mark.parametrize("codec", [FEEDBACK, "lowrank:rank=2,bits=8"])
@pytest.mark.parametrize(
    ("old", "new"),
    [((0, 1, 2), (0, 1)), ((0, 0, 0, 1, 1), (0, 0, 1, 1, 2, 2)), ((0, 1), (0, 0, 1))],
)
def test_what_was_not_sent_is_sent_by_the_next_ranks(codec, old, new):
    def first(group):
        engine, bundle = engine_of(group, codec)
        return step(engine, bundle, xs[group.rank]), engine.state_dict()

    def second(group):
        engine, bundle = engine_of(group, codec)
        engine.resume(*engine.read_states(states, strict=True))
        return engine.state_dict(), step(engine, bundle, xs[0]), engine.state_dict()

    xs = normal((len(old), 3000))
    means, states = zip(*tw.run_local(first, len(old), machines=old), strict=True)
    loaded, later_means, later = zip(*tw.run_local(second, len(new), machines=new), strict=True)
    # Under LowRank, the quantised factors add an error that is not fed back.
    limit = 1e-5 if codec == FEEDBACK else 0.1
    np.testing.assert_allclose(means[0] + unsent(states), xs.mean(0), atol=limit)
    np.testing.assert_allclose(unsent(loaded), unsent(states), atol=1e-5)
    np.testing.assert_allclose(later_means[0] + unsent(later), xs[0] + unsent(states), atol=limit)
