import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.codecs import FLOATS, MAIN_CODECS, normal

import thinwire as tw

CASES = [(codec, np.dtype(np.float32)) for codec in MAIN_CODECS] + [
    (codec, dtype) for codec in (tw.OneBit(), tw.TopK(0.1)) for dtype in FLOATS if dtype != "f4"
]


def send(x, codec, key="x", **options):
    return tw.decode(bytes(tw.encode(x, codec, key=key, **options)))


@pytest.mark.parametrize(("inner", "dtype"), CASES, ids=str)
@settings(max_examples=15)
@given(rows=st.integers(1, 300), width=st.integers(1, 90), seed=st.integers(0, 2**32))
def test_output_plus_residual_equals_input(inner, dtype, rows, width, seed):
    codec, residual = tw.ErrorFeedback(inner), 0
    for step in range(3):
        x = normal((rows, width), dtype, seed + step)
        x[step::3] = 0
        given = x.copy()
        output = send(x, codec, seed=step)
        assert (x == given).all()
        wide = np.float64 if dtype == "f8" else np.float32
        expected = x.ravel().astype(wide) + residual - output.ravel().astype(wide)
        residual = codec.residual("x")
        assert residual.dtype == wide
        assert (residual == expected).all()


@pytest.mark.parametrize(
    "inner", [tw.RandomK(0.1), tw.Dither(1, normalize="l2"), tw.Rotated(4)], ids=str
)
def test_feedback_is_stable_on_noisy_codecs(inner):
    codec, x = tw.ErrorFeedback(inner), normal(2000)
    mean = np.mean([send(x, codec, seed=step) for step in range(500)], axis=0)
    assert np.linalg.norm(codec.residual("x")) < 20 * np.linalg.norm(x)
    assert np.linalg.norm(mean - x) < 0.04 * np.linalg.norm(x)


@pytest.mark.parametrize("feedback", [False, True])
def test_nesterov_follows_its_formula(feedback):
    codec = tw.Nesterov(tw.ErrorFeedback(tw.OneBit()) if feedback else tw.OneBit(), 0.75)
    momentum = residual = 0
    for step in range(5):
        x = normal(700, seed=step)
        momentum = 0.75 * momentum + x
        offered = x + 0.75 * momentum + residual
        expected = np.sign(offered) * abs(offered).mean()
        residual = (offered - expected) * feedback
        np.testing.assert_allclose(send(x, codec), expected, rtol=1e-6)


@pytest.mark.parametrize("inner", MAIN_CODECS, ids=str)
def test_a_non_finite_step_shows_and_leaves_state_alone(inner):
    poisoned, clean = (tw.Nesterov(tw.ErrorFeedback(inner), 0.5) for _ in range(2))
    x = normal(1000)
    for codec in poisoned, clean:
        send(x, codec, seed=0)
    assert not np.isfinite(send(np.where(np.arange(1000) == 77, np.inf, x), poisoned)).all()
    assert (send(x, poisoned, seed=1) == send(x, clean, seed=1)).all()


def test_state_is_kept_per_key_and_can_be_saved():
    def build():
        return tw.Nesterov(tw.ErrorFeedback(tw.OneBit()), 0.9)

    codec, alone, restored = build(), build(), build()
    a, b = normal(300), normal((5, 7))
    send(a, alone)
    send(a, codec, key="a")
    send(b, codec, key="b")
    saved = codec.state_dict()
    expected = send(a, alone)
    assert (send(a, codec, key="a") == expected).all()
    send(a, codec, key="a")
    restored.load_state_dict(saved)
    assert (send(a, restored, key="a") == expected).all()
    with pytest.raises(ValueError, match="its own key="):
        send(b, restored, key="a")
    with pytest.raises(ValueError, match="has codec"):
        tw.ErrorFeedback(tw.OneBit()).load_state_dict(saved)


@pytest.mark.parametrize("spec", ["onebit:ef=vanilla", "onebit:momentum=0.9", "lowrank:rank=2"])
def test_state_needs_a_key_so_that_tensors_of_one_shape_never_share_it(spec):
    x, codec = normal((30, 40)), tw.codec(spec)
    with pytest.raises(TypeError, match="needs key="):
        tw.encode(x, codec)
    with pytest.raises(TypeError, match="needs key="):
        tw.run_local(lambda group: group.mean(x, codec), 2)
    assert codec.state_dict()["tensors"] == {}


def test_misuse_is_named():
    with pytest.raises(ValueError, match="already includes ErrorFeedback"):
        tw.ErrorFeedback("onebit:ef=vanilla")
    with pytest.raises(ValueError, match="below 1"):
        tw.Nesterov("onebit", 1)
    with pytest.raises(ValueError, match="give the momentum as a number"):
        send(normal(3), tw.Nesterov("onebit"))
    with pytest.raises(TypeError, match="not int64"):
        send(np.arange(3), tw.ErrorFeedback("onebit"))


@pytest.mark.parametrize(
    "spec", ["onebit:ef=vanilla", {"compressor": "randomk", "k": 9, "seed": 1}]
)
def test_a_group_carries_on_with_a_string_or_dict(spec):
    def means(group, codec):
        return [group.mean(normal(300, seed=group.rank), codec, key="x").tolist() for _ in range(3)]

    first, second, third = tw.run_local(lambda group: means(group, spec), 2)[0]
    assert first != second != third
    assert [first, second, third] == tw.run_local(lambda g: means(g, tw.codec(spec)), 2)[0]


@pytest.mark.parametrize("inner", MAIN_CODECS, ids=str)
def test_encoding_allocates_no_array_of_the_inputs_size(inner):
    x = normal(2**20)
    for codec in inner, tw.Nesterov(tw.ErrorFeedback(inner), 0.5), tw.Nesterov(inner, 0.5):
        tw.encode(x, codec, key="x")
        tracemalloc.start()
        packet = tw.encode(x, codec, key="x")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak - packet.nbytes < x.nbytes / 2


@pytest.mark.parametrize("inner", [tw.OneBit(), tw.TopK(0.1), tw.RandomK(0.1)], ids=str)
def test_a_residual_past_float16_is_sent_in_parts(inner):
    codec, x = tw.ErrorFeedback(inner), np.tile(np.float16([60000, 30000]), 500)
    sent = sum(send(x, codec, seed=step).astype(np.float64) for step in range(8))
    assert (sent + codec.residual("x") == 8 * x.astype(np.float64)).all()
    before, x[77] = codec.residual("x"), np.inf
    assert not np.isfinite(send(x, codec)).all()
    assert (codec.residual("x") == before).all()
