import copy
import itertools

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.codecs import normal, squared_error
from support.models import assert_same, layers, leaves, nested, patched, stepped

import thinwire as tw
from thinwire.codecs.models import coding

DTYPES = [*map(np.dtype, ("int8", ml_dtypes.bfloat16, "float32", "int64", "complex128"))]


def random_bits(count, dtype, seed):
    return np.frombuffer(np.random.default_rng(seed).bytes(count * dtype.itemsize), dtype).copy()


@settings(max_examples=60)
@given(
    st.sampled_from(DTYPES),
    st.sampled_from([0, 1, 3, 127, 128, 129, 4097, 2**16 + 1]),
    st.sampled_from([0, 1e-4, 0.01, 0.3, 1]),
    st.booleans(),
    st.integers(0, 99),
)
def test_any_change_comes_back_bit_for_bit_and_follows_the_specification(
    dtype, count, share, is_wild, seed
):
    old = random_bits(count if count < 5000 else count // dtype.itemsize + 1, dtype, seed)
    new = stepped(old, share, seed)
    if is_wild:
        chosen = np.random.default_rng(seed).random(len(old)) < share
        new[chosen] = random_bits(len(old), dtype, seed + 1)[chosen]
    stored = bytes(tw.encode(new, "exact", base=old))
    assert len(stored) < new.nbytes + 140
    assert_same(tw.decode(stored, base=old), new)
    assert_same(patched(stored, old)[()], new)
    assert tw.decode(stored, old, base=old) is old
    assert_same(old, new)


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4"])
def test_the_longest_steps_and_gaps(dtype):
    limits, old = np.iinfo(dtype), np.zeros(2**16 // np.dtype(dtype).itemsize, dtype)
    new = old.copy()
    new[:200], new[200:203], new[-1] = 1, (limits.min, limits.max, -1), limits.min
    packet = tw.encode(new, "exact", base=old)
    assert packet.nbytes < 300
    assert_same(tw.decode(packet, base=old), new)


def test_a_nested_model_follows_the_specification():
    arrays, expected = (
        patched(bytes(tw.encode(nested(1), "exact", base=nested(0))), nested(0)),
        nested(1),
    )
    for path, leaf in leaves(expected):
        assert path == ("tied",) or arrays[path].tobytes() == np.asarray(leaf).tobytes()
    assert_same(tw.decode(tw.encode(expected, "exact", base=nested(0)), base=nested(0)), expected)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_small_step_of_bfloat16_takes_under_12_bits_a_change(threads):
    master = 0.08 * normal((2000, 1000))
    old, new = (
        (master + step).astype(ml_dtypes.bfloat16)
        for step in (0, 7.2e-7 * np.sign(normal((2000, 1000), seed=1)))
    )
    changed = np.count_nonzero(old != new)
    assert 0.009 < changed / old.size < 0.011
    tw.set_threads(threads)
    try:
        packet = tw.encode({"w": new}, "exact", base={"w": old})
        assert_same(tw.decode(bytes(packet), base={"w": old}), {"w": new})
    finally:
        tw.set_threads(None)
    assert 8 * packet.nbytes < 12 * changed


def test_unrelated_models_take_hardly_more_than_their_bytes():
    old, new = (
        {f"layer.{i}.weight": random_bits(256, DTYPES[2], i + s) for i in range(300)}
        for s in (0, 999)
    )
    assert tw.encode(new, "exact", base=old).nbytes < 1.01 * 300 * 1024


@pytest.mark.parametrize("codec", ["exact", "rotated:bits=2"])
def test_the_wrong_base_is_refused_before_anything_is_written(codec):
    old = layers(0)
    stored = bytes(
        tw.encode({name: stepped(each, 0.5) for name, each in old.items()}, codec, base=old)
    )
    with pytest.raises(tw.DecodeError, match="pass what it differs from as base="):
        tw.decode(stored)
    one_bit, swapped, renamed = (copy.deepcopy(old) for _ in range(3))
    one_bit["2.weight"].view(np.uint32)[-1, -1] ^= 1
    swapped["0.weight"][[5, 6]] = old["0.weight"][[6, 5]]
    renamed["0.bias"], renamed["1.bias"] = renamed["1.bias"], renamed["0.bias"]
    for base in one_bit, swapped, renamed, layers(0, count=2):
        before = copy.deepcopy(base)
        with pytest.raises(tw.DecodeError, match=r"another (base|model)"):
            tw.decode(stored, base, base=base)
        assert_same(base, before)
    with pytest.raises(ValueError, match=r"base lacks '2\.weight'"):
        tw.encode(old, codec, base=layers(0, count=2))


def test_a_chain_hashes_its_base_once_and_still_sees_a_missed_or_repeated_update(monkeypatch):
    states = [layers(0)]
    for seed in range(4):
        states.append({name: stepped(each, 0.02, seed) for name, each in states[-1].items()})
    updates = [bytes(tw.encode(new, "exact", base=old)) for old, new in itertools.pairwise(states)]
    live, hashed, digest_of = copy.deepcopy(states[0]), [], coding.digest_of
    monkeypatch.setattr(coding, "digest_of", lambda *given: hashed.append(1) or digest_of(*given))
    for update, earlier in zip(updates[:2], [None, *updates], strict=False):
        tw.decode(update, live, base=live, after=earlier)
    assert len(hashed) == 1
    for update, earlier in (updates[1], updates[0]), (updates[3], updates[1]):
        with pytest.raises(tw.DecodeError, match="missed or applied twice"):
            tw.decode(update, live, base=live, after=earlier)
    assert_same(live, states[2])


@pytest.mark.parametrize("codec", ["exact", "rotated:bits=4"])
@pytest.mark.parametrize("sender_ties", [False, True])
@pytest.mark.parametrize("receiver", ["tied", "apart", "transposed", "crossed"])
def test_shared_memory_is_changed_once(codec, sender_ties, receiver):
    def model(weight, ties):
        return {"a": weight, "b": weight if ties else weight.clone(), "c": weight.T.contiguous()}

    old = torch.from_numpy(normal((40, 40)))
    packet = tw.encode(model(old + 0.01 * old.flip(0), sender_ties), codec, base=model(old, False))
    expected, base = (
        tw.decode(packet, base=model(old, False)),
        model(old.clone(), receiver == "tied"),
    )
    out = {"a": base["c"], "b": base["a"], "c": base["b"]} if receiver == "crossed" else base
    if receiver == "transposed" and codec == "exact":
        base["c"] = base["a"].T
    assert_same(tw.decode(packet, out, base=base), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_codec_compresses_the_difference_and_spends_nothing_on_what_stayed(dtype):
    old = {
        name: normal((1100, 1000), dtype, i) for i, name in enumerate(["a", "frozen", "b", "wild"])
    }
    old["wild"][0, 0] = -60_000 if dtype == np.float16 else -np.inf
    new = copy.deepcopy(old)
    new["wild"][0, 0] *= -1
    for name in "ab":
        new[name] += 0.1 * normal((1100, 1000), dtype, 9)
    packet = tw.encode(new, tw.Rotated(4), base=old)
    decoded = tw.decode(bytes(packet), base=old)
    assert packet.nbytes < 2 * 1.1e6 * 4.1 / 8
    for name in "ab":
        assert squared_error(decoded[name] - old[name], new[name] - old[name]) < 0.011
    assert_same([decoded["frozen"], decoded["wild"]], [new["frozen"], new["wild"]])


def test_a_chain_of_packets_that_were_never_stored_with_keys_of_numpys_types():
    steps = [{np.int64(1): normal(300) + i, np.str_("b"): normal(5)} for i in range(3)]
    first, second = (tw.encode(new, "exact", base=old) for old, new in itertools.pairwise(steps))
    assert repr(first).startswith("<ModelPacket of 2 arrays in ")
    live = tw.decode(second, base=tw.decode(first, base=steps[0]), after=first)
    assert_same(live, {1: steps[2][1], "b": steps[2]["b"]})
