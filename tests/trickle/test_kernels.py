import numpy as np
import pytest
from support.trickle import COUNTS, landed, landing_case, layout_for, leads, ternary_of

from thinwire._kernels.devices import HOST
from thinwire._kernels.dtypes import BFLOAT16, BYTE, FLOAT32, FLOAT64
from thinwire._kernels.layout import SOURCE
from thinwire.codecs.ternary import Ternary

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16, FLOAT64], ids=str)
@pytest.mark.parametrize(("count", "spoilt"), [(5, False), (64, True), (16_400, False)])
def test_landing_follows_its_reference(dtype, count, spoilt):
    weights, shared, mean, own, rules = landing_case(dtype, count, spoilt)
    expected = landed(weights, shared, mean, own, rules[1])
    assert HOST.land(weights, shared, mean, own, rules, 1) is not spoilt
    for result, wanted in zip((weights, shared, own), expected, strict=True):
        assert np.isfinite(result).all()
        np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_without_a_mean_the_lead_is_measured_and_nothing_moves(dtype):
    weights, shared, _, own, rules = landing_case(dtype, 70, spoilt=True)
    before = weights.tobytes(), shared.tobytes()
    assert not HOST.land(weights, shared, None, own, rules, 1)
    assert (weights.tobytes(), shared.tobytes()) == before
    lead = weights.astype(FLOAT32) - shared.astype(dtype).astype(FLOAT32)
    np.testing.assert_array_equal(own, np.where(np.isfinite(lead), lead, 0))


@pytest.mark.parametrize("scale", [1e-3, 2, 30, 1e5])
def test_a_mean_of_ternary_payloads_follows_its_reference(scale):
    codec, senders = Ternary(scale), [leads(seed) for seed in range(3)]
    layout = layout_for(codec, COUNTS)
    payloads, out = np.full((3, layout.nbytes), 0xAB, BYTE), np.empty(layout.count, FLOAT32)
    for values, payload in zip(senders, payloads, strict=True):
        codec.encode(values, layout, payload, 0)
    assert (payloads[:, :3] == 0xAB).all()
    parts = [*zip(layout.state_spans, codec.shares(layout.segments)["kept"], strict=True)]
    expected = [
        np.concatenate([ternary_of(x[span], kept) for span, kept in parts]) for x in senders
    ]

    codec.decode(payloads[:1], np.ones(1, SOURCE), layout, out)
    np.testing.assert_array_equal(out, expected[0])
    assert not out[layout.state_spans[-1]].any()
    assert set(np.flatnonzero(out[layout.state_spans[-2]])) <= {7, 457}
    codec.decode(payloads, np.ones(3, SOURCE), layout, out)
    np.testing.assert_allclose(out, np.mean(expected, 0), rtol=1e-6)
    largest = [[abs(each[span]).max() for span, _ in parts] for each in expected]
    np.testing.assert_array_equal(codec.magnitudes(payloads, layout.segments["offset"]), largest)


@pytest.mark.parametrize("bits", [0.05, 0.3, 1])
def test_a_budget_is_used_but_not_passed_and_small_tensors_get_more_of_it(bits):
    counts = np.array([100, 10_000, 200_000, 50_000])
    segments, budget = layout_for(Ternary(1), counts).segments, bits * counts.sum() / 8
    sizes = Ternary.within(segments, budget).sizes(segments, FLOAT32)
    assert 0.97 * budget < sizes.sum() <= budget
    assert np.argsort(sizes / counts).tolist() == [2, 3, 1, 0]
