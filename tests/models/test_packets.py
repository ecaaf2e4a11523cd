import base64
import copy
import json
import pickle
import weakref
import zlib
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from support.codecs import MAIN_CODECS, normal, squared_error
from support.models import assert_same, layers, leaves, nested, opened, sealed
from torch import nn

import thinwire as tw

GOLDEN = json.loads((Path(__file__).parents[1] / "vectors" / "packets-v2.json").read_text())


def network():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.Linear(40, 40), nn.Linear(40, 40)
    )
    model[3].weight = model[2].weight
    model[1].running_var.copy_(torch.logspace(-9, 1, 16))
    model.register_buffer("mask", torch.full((40, 40), -torch.inf).triu(1))
    return model.to(memory_format=torch.channels_last)


def test_everything_comes_back_as_it_was_and_tied_arrays_travel_once():
    packet = tw.encode(model := nested(), " Exact ")
    for stored in packet, bytes(packet), bytearray(bytes(packet)):
        assert_same(decoded := tw.decode(stored), model)
        assert decoded["tied"] is decoded["layer"]["weight"]
    assert 20_000 < packet.nbytes == len(bytes(packet)) < 20_600
    for empty in {}, {"a": [], "b": ""}, [None]:
        assert_same(tw.decode(bytes(tw.encode(empty, "rotated"))), empty)


@pytest.mark.parametrize("codec", MAIN_CODECS, ids=str)
def test_a_large_matrix_decodes_as_its_own_packet_would_and_the_rest_is_exact(codec):
    model = {
        **layers(0),
        "row": normal((1, 5000)),
        "small": normal((31, 33)),
        "t": normal((50, 70)).T,
    }
    expected = {
        name: tw.decode(tw.encode(each, codec, 5)) if "weight" in name or name == "t" else each
        for name, each in model.items()
    }
    assert_same(tw.decode(bytes(tw.encode(model, codec, 5))), expected)


@pytest.mark.parametrize("codec", [*MAIN_CODECS, tw.OneBit(scaled=False)], ids=str)
def test_a_matrix_with_one_value_that_is_not_finite_stays_exact(codec):
    for value in -np.inf, np.nan:
        model = layers(0)
        model["1.weight"][-1, -1] = value
        decoded = tw.decode(tw.encode(model, codec))
        assert_same(decoded["1.weight"], model["1.weight"])
        assert (decoded["2.weight"] != model["2.weight"]).any()


def test_a_state_dict_stays_a_valid_one():
    state, other = network().state_dict(), network()
    decoded = tw.decode(bytes(tw.encode(state, tw.Rotated(4))))
    assert (type(decoded), decoded._metadata) == (OrderedDict, state._metadata)
    for name, tensor in state.items():
        if name in ("0.weight", "2.weight", "3.weight"):
            assert 0 < squared_error(decoded[name].numpy(), tensor.numpy()) < 0.015
        else:
            assert_same(decoded[name], tensor)
    into = dict(reversed(other.state_dict().items()))
    output = other[2](torch.ones(40, requires_grad=True)).sum()
    assert tw.decode(tw.encode(decoded, "exact"), into) is into
    assert_same(other.state_dict(), decoded)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.backward()


def test_odd_tensors_and_an_optimizers_state():
    model, values = nn.Linear(3, 3), torch.arange(6.0).view(2, 3)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    odd = [
        values.to(torch.float8_e4m3fn),
        values.bfloat16().T,
        (values * 1j).conj(),
        values[:1, :0],
    ]
    odd += [values[0].expand(4, 3), values, values.T, values.to(torch.uint16)]
    for tree in odd, optimizer.state_dict():
        assert_same(tw.decode(bytes(tw.encode(tree, "rotated"))), tree)
    unaligned = np.frombuffer(b"\0" + normal(2048).tobytes(), np.float32, offset=1).reshape(32, 64)
    for each in unaligned, unaligned.astype(">f4"):
        assert_same(tw.decode(tw.encode([each], "onebit")), [tw.decode(tw.encode(each, "onebit"))])


def test_a_list_of_numbers_is_still_one_array():
    assert tw.decode(tw.encode([[1.0, 2.0], (3, np.float32(4))], "none")).tolist() == [
        [1, 2],
        [3, 4],
    ]


def test_feedback_goes_by_name():
    codec, model = tw.ErrorFeedback(tw.TopK(0.1)), layers(0)
    sent = tw.decode(tw.encode(model, codec))["1.weight"]
    sent = sent + tw.decode(tw.encode({"1.weight": model["1.weight"]}, codec))["1.weight"]
    np.testing.assert_allclose(
        sent.ravel() + codec.residual("1.weight"), 2 * model["1.weight"].ravel()
    )
    tw.encode({"inner": model}, codec, key="other")
    assert codec.residual("other/inner/0.weight").any()
    with pytest.raises(ValueError, match="no momentum"):
        tw.encode(model, tw.Nesterov("onebit", 0.9))
    with pytest.raises(ValueError, match="build it once"):
        tw.encode(model, "onebit:ef=vanilla")


def holding_itself():
    (tree := []).append(tree)
    return tree


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"a": {"b": object()}}, "'a/b' is of the type 'object'"),
        (lambda: {"a": np.array(["text"])}, "'a' is of the type 'str"),
        (lambda: {"a": 2**70}, "'a' is of the type 'object'"),
        (lambda: {"a": torch.eye(2).to_sparse()}, "dense tensor"),
        (lambda: {"a": torch.ones(1, device="meta")}, "holds no values"),
        (lambda: {1.0: 1}, "keys must be texts or whole numbers, not 1.0"),
        (lambda: {"n" * 4097: 1}, "4,096 characters"),
        (lambda: {"a": "x" * 2**24}, "16,777,216 bytes"),
        (lambda: [np.ones(1)] * 250_001, "250,000 entries"),
        (holding_itself, "32 deep"),
    ],
)
def test_what_cannot_be_sent_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tw.encode(make(), "exact")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda out: out.pop("1.bias"), "out lacks '1.bias'"),
        (lambda out: out.update(extra=np.ones(1)), "out also has 'extra'"),
        (lambda out: out.update({"2.bias": np.zeros(48)}), "float64 .* '2.bias', not float32"),
        (lambda out: out["2.bias"].setflags(write=False), "'2.bias' of out .* read-only"),
    ],
)
def test_an_out_that_does_not_fit_is_left_alone(change, message):
    change(out := layers(1))
    before = copy.deepcopy(out)
    with pytest.raises(ValueError, match=message):
        tw.decode(tw.encode(layers(0), "exact"), out)
    assert_same(out, before)


def one(shape, kind="array", dtype="float32"):
    return [0, [[kind, dtype, shape]]]


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (sealed(one([2]), b"\0", bytes(7)), "has 7 bytes.* takes 8"),
        (sealed(one([2**31]), b"\0", b""), "limit of 1,073,741,824 values"),
        (sealed(one([2**40, 2**40]), b"\0", b""), "malformed kind or shape"),
        (sealed(one([1], dtype="object"), b"\0", bytes(8)), "cannot be sent"),
        (sealed(one([1], dtype="int8"), b"\1", b"\0", b"onebit:scaled=true"), "wrong arrays"),
        (sealed(one([9]), b"\0\x25\0\0\0", bytes(37), digests=(1, 1, 1)), "impossible length"),
        (sealed(one([2**30]), b"\0", b"", digests=(1, 1, 1)), "number of lengths"),
        (sealed([["dict", ["a", "a"], [0, 0], None], []], b"", b""), "a key twice"),
        (sealed([["list", None, [0, 0], None], [0, 0]], b"", b""), "malformed"),
        (sealed([["module", None, [], None], []], b"", b""), "malformed"),
        (sealed(zlib.compress(b"[" * 10**6), b"", b""), "malformed"),
        (sealed(zlib.compress(b" " * 2**25), b"", b""), "at most 16,777,216 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults_are_named(stored, cause):
    with pytest.raises(tw.DecodeError, match=cause):
        tw.decode(stored)


def test_a_model_as_large_as_out_needs_no_higher_limit():
    stored = bytes(tw.encode(layers(0), "exact"))
    with pytest.raises(tw.DecodeError, match="max_values"):
        tw.decode(stored, max_values=100)
    assert_same(tw.decode(stored, layers(1), max_values=100), layers(0))


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_packets(name):
    """The zipped parts may differ between releases of zlib, so they are compared unzipped."""
    codec, has_base = name.removesuffix(" from a base"), name.endswith(" from a base")
    stored, base = base64.b64decode(GOLDEN[name]), nested(0) if has_base else None
    assert opened(bytes(tw.encode(nested(1), codec, 3, base=base))) == opened(stored)
    decoded = tw.decode(stored, base=base)
    for (path, ours), (_, exact) in zip(leaves(decoded), leaves(nested(1)), strict=True):
        if codec != "exact" and np.size(exact) == 2000 and not (has_base and path == ("frozen",)):
            assert 0 < squared_error(ours, exact) < (1e-6 if has_base else 0.012)
        else:
            assert_same(ours, exact)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("has_base", [False, True])
def test_matrices_of_one_sign_stay_exact(dtype, has_base):
    weight = np.random.default_rng(0).standard_normal((70, 70)).astype(dtype)
    late = np.where(np.arange(4900).reshape(70, 70) == 4899, -1, 1).astype(dtype)
    mask = np.triu(np.full_like(weight, np.finfo(dtype).min), 1)
    model = {"weight": weight, "late": late, "squares": weight**2, "kept": (weight > 0) * late**2}
    model["mask"] = mask
    base = {name: each / 2 for name, each in model.items()} if has_base else None
    decoded = tw.decode(bytes(tw.encode(model, "rotated:bits=2", base=base)), base=base)
    assert [n for n, x in model.items() if (decoded[n] != x).any()] == ["weight", "late"]


def test_a_packet_can_be_pickled_after_its_size_was_read():
    packet = tw.encode({"weight": np.arange(5.0)}, "exact")
    assert len(stored := bytes(packet)) == packet.nbytes
    assert bytes(pickle.loads(pickle.dumps(packet))) == stored


def test_out_cannot_take_other_texts():
    packet, out = tw.encode({"w": np.ones(3), "v": "new"}, "exact"), {"w": np.zeros(3), "v": "old"}
    with pytest.raises(ValueError, match="'v' differs"):
        tw.decode(packet, out)
    assert not out["w"].any()


def test_a_decoded_model_is_freed_without_the_garbage_collector():
    packet = tw.encode({"layer": {"weight": np.arange(5.0)}}, "exact")
    weight = weakref.ref(tw.decode(packet)["layer"]["weight"])
    assert weight() is None


def test_a_lossy_difference_is_not_applied_twice():
    first = {"weight": np.random.default_rng(0).standard_normal((64, 64), np.float32)}
    second, third = {"weight": first["weight"] + 1}, {"weight": first["weight"] * 3}
    exact, lossy = tw.encode(second, "exact", base=first), tw.encode(third, "rotated", base=second)
    tw.decode(lossy, second, base=second, after=exact)
    with pytest.raises(tw.DecodeError, match="applied twice"):
        tw.decode(lossy, second, base=second, after=exact)


def test_a_base_that_is_the_models_own_memory_is_pointed_out():
    state = {"weight": np.ones(3)}
    with pytest.warns(UserWarning, match="clone"):
        tw.encode(state, "exact", base={**state})


def test_a_servers_distance_from_its_clients_costs_small_arrays_no_bits():
    own = {"variance": np.float32([1e-9, 0.1234]), "count": np.array(2**62 + 1)}
    mean = tw.PacketMean({"variance": np.float32([1, 1e4]), "count": np.array(0)})
    for weight in 1, 5, 3:
        mean.add(tw.encode(own, "exact"), weight)
    assert all(np.array_equal(each, own[name]) for name, each in mean.result().items())
