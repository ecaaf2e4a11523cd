import copy
import tracemalloc
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch
from support import traffic
from support.codecs import normal, squared_error
from support.launchers import LAUNCHERS
from support.models import assert_same, layers

import thinwire as tw
from thinwire.collectives.model_mean import ModelMean

WEIGHTS = [3, 0, 1, 6]


def client(rank):
    """The second has diverged, and counts for nothing."""
    model = layers(rank) | {"half": normal((40, 40), ml_dtypes.bfloat16, rank)}
    model["0.weight"][0, 0] = np.nan if rank == 1 else 1
    mask = np.triu(np.full((40, 40), -np.inf, np.float32), 1)
    counters = {
        "steps": np.array(10 * rank + 1),
        "seed": np.array([2**62 + 1]),
        "on": np.array([rank > 2]),
    }
    return model | counters | {"mask": mask, "tied": model["2.weight"], "loss": float(rank)}


def check_mean(mean, limit):
    assert [*mean] == [*client(0)]
    assert mean["tied"] is mean["2.weight"]
    for name in *layers(0), "half":
        stacked = [client(rank)[name].astype(float) for rank in (0, 2, 3)]
        error = squared_error(mean[name], np.average(stacked, 0, [3, 1, 6]))
        assert mean[name].dtype == client(0)[name].dtype
        assert error < (1e-12 if "bias" in name else max(limit, 1e-5 * (name == "half"))), name
    exact = {
        "steps": np.array(21),
        "seed": np.array([2**62 + 1]),
        "on": np.array([True]),
        "mask": client(0)["mask"],
    }
    assert_same({name: mean[name] for name in exact}, exact)
    assert mean["loss"] == pytest.approx(2)


@pytest.mark.parametrize(
    ("launcher", "machines"), [("threads", "abcd"), ("threads", "aabc"), ("staged", "aabb")]
)
def test_a_groups_weighted_mean(launcher, machines):
    def run(group):
        group.transport.machine = machines[group.rank]
        own, weight = client(group.rank), WEIGHTS[group.rank]
        means = [group.mean(own, codec, weight=weight) for codec in (None, "rotated:bits=4")]
        assert_same(own, client(group.rank))
        return *means, group.mean(own["0.weight"], weight=weight), group.mean([own["0.bias"]])

    first, *others = LAUNCHERS[launcher](run, 4)
    for each in others:
        assert_same(each, first)
    check_mean(first[0], 1e-12)
    check_mean(first[1], 0.025)
    assert_same(first[2], first[0]["0.weight"])
    np.testing.assert_allclose(
        first[3][0], np.mean([client(r)["0.bias"] for r in range(4)], 0), atol=1e-6
    )


@pytest.mark.parametrize(
    ("launcher", "ranks"), [("threads", 3), ("gloo", 2), ("gloo", 3), ("mpi", 2)]
)
def test_a_large_plain_model_is_averaged_in_place_as_one_array(launcher, ranks):
    def model(rank):
        floats = {"w": normal((301, 299), seed=rank), "b": normal(7, seed=9 + rank)}
        return floats | {"mask": np.float32([0, -np.inf]), "seed": np.array([[2**63 - 3]])}

    def run(group):
        own, counted = model(group.rank), {"steps": np.array(6 * group.rank)}
        with mock.patch.object(group._mean, "_exchange", side_effect=AssertionError):
            means = [group.mean(each, weight=1 + group.rank) for each in (own, own | counted)]
            transposed = group.mean(own["w"].T, weight=1 + group.rank)
        assert_same(own, model(group.rank))
        return *means, transposed

    weights = range(1, ranks + 1)
    for mean, counted, transposed in LAUNCHERS[launcher](run, ranks):
        for name in "w", "b", "mask":
            expected = np.average([model(rank)[name] for rank in range(ranks)], 0, weights)
            np.testing.assert_allclose(mean[name], expected, atol=1e-6)
        assert mean["seed"] == 2**63 - 3
        assert_same(counted, mean | {"steps": np.array(4 * (ranks - 1))})
        np.testing.assert_array_equal(transposed.T, mean["w"])


def test_nothing_but_the_model_leaves_the_process():
    model = {"w": normal((301, 299)), "b": normal(7)}
    with mock.patch.object(np, "empty", lambda *form: np.full(form[0], 0x55, *form[1:])):
        flat = ModelMean(model, tw.codec("none"), None, "", None).as_flat_floats()
    assert np.count_nonzero(flat) == 301 * 299 + 7 < len(flat)


@pytest.mark.parametrize(
    "codec",
    ["topk:k=0.3,dtype=bfloat16", "masked:bits=6", "lowrank:rank=4,bits=8", "onebit:ef=vanilla"],
)
def test_every_kind_of_codec_follows_the_weights(codec):
    def run(group):
        own = {"w": matrix * (1 + 4 * group.rank)}
        return [group.mean(own, codec, weight=3 - 2 * group.rank)["w"] for _ in range(60)]

    # With values of one sign it would travel exactly.
    matrix = np.outer(np.arange(64) % 4 == 0, np.resize([1, -1], 64)) * np.linspace(0.8, 1.2, 64)
    means = tw.run_local(run, 2)[0]
    assert abs(means[0] - 2 * matrix).max() > 1e-3
    np.testing.assert_allclose(np.mean(means, 0), 2 * matrix, atol=0.1)


def test_a_model_takes_as_many_messages_however_many_arrays_it_has():
    def rounds(count):
        model = layers(0, count) | {"steps": np.arange(5000)}
        return traffic.bytes_sent(lambda group: group.mean(model, "rotated", weight=1), 2)

    few, many = rounds(1), rounds(50)
    assert few.rounds == many.rounds
    assert few.totals[0] < 3000  # the integers are the same on both ranks


def test_tensors_come_back_and_mistakes_are_named_on_all_ranks():
    def run(group):
        state = torch.nn.BatchNorm1d(3).state_dict()
        assert_same(group.mean(state, "rotated"), state)
        for model, weight, message in [
            ({"a": 1.0, "bc"[group.rank]: 1.0}, None, '"b".* on rank 0, .*"c".* on rank 1'),
            (state, [1, None][group.rank], "giving a weight"),
            (state, 0, "weights are 0"),
            (state, [1, -1][group.rank], "at least 0|rank 1 raised ValueError"),
        ]:
            with pytest.raises((tw.PeerError, ValueError), match=message):
                group.mean(model, weight=weight)

    tw.run_local(run, 2)


@pytest.mark.parametrize(("codec", "limit"), [("exact", 1e-12), ("rotated:bits=6", 0.003)])
def test_a_servers_mean_of_whole_models_and_differences(codec, limit):
    server = client(7)
    mean, untied = (
        tw.PacketMean(server),
        {name: copy.copy(each) for name, each in reversed(client(2).items())},
    )
    with pytest.raises(ValueError, match="no packet"):
        mean.result()
    mean.add(tw.encode(client(0), codec), 3)
    mean.add(bytes(tw.encode(untied, codec, base=server)))
    good, before = bytes(tw.encode(client(3), codec, base=server)), mean.result()
    for bad, message in [
        (good[:-9] + b"?" + good[-8:], "packet 'bad': .*checksum"),
        (tw.encode(client(3), codec, base=client(6)), "another base"),
        (tw.encode(layers(0), codec), "another model: the base also has"),
        (tw.encode(client(1), codec, base=server), "'0.weight' is not finite"),
        (tw.encode(client(3) | {"mask": np.zeros((40, 40), np.float32)}, codec), "'mask'"),
        (bytes(tw.encode(np.ones(3), "none")), "holds no model"),
        (b"GET /", "not a thinwire packet"),
    ]:
        with pytest.raises(tw.DecodeError, match=message):
            mean.add(bad, 5, name="bad")
    with pytest.raises(ValueError, match="packet 10: weight must be finite"):
        mean.add(good, np.inf)
    assert_same(mean.result(), before)
    mean.add(good, torch.tensor(6))
    check_mean(mean.result(), limit)
    assert_same(server, client(7))


def test_a_server_holds_one_model_however_many_packets_come():
    model = {f"{i}": np.full((512, 1024), i, np.float32) for i in range(30)}
    stored = bytes(
        tw.encode({name: each + 1 for name, each in model.items()}, "onebit", base=model)
    )
    tw.PacketMean(model).add(stored)  # compiles
    tracemalloc.start()
    try:
        mean = tw.PacketMean(model)
        for _ in range(3):
            mean.add(stored)
        assert tracemalloc.get_traced_memory()[1] < 1.3 * 30 * 2**21
    finally:
        tracemalloc.stop()
    assert (mean.result()["7"] == 8).all()


@pytest.mark.parametrize("is_difference", [False, True])
def test_a_server_whose_model_has_changed_gets_no_result(is_difference):
    server = {"weight": np.zeros((256, 256), np.float32)}
    mean, trained = tw.PacketMean(server), {"weight": server["weight"] + 1}
    mean.add(tw.encode(trained, "none", base=server if is_difference else None))
    server["weight"][...] = mean.result()["weight"]  # as load_state_dict does
    with pytest.raises(RuntimeError, match="a new PacketMean for each round"):
        mean.result()  # it would hold the change twice


@pytest.mark.parametrize("dtype", ["bool", "int64", "bfloat16", "complex64", "float8_e5m2"])
@pytest.mark.parametrize("count", [21, 70_001])
def test_a_servers_mean_of_any_type_keeps_what_no_client_changed(dtype, count):
    steps = np.arange(count) % 3  # of which 0 changes nothing
    scale = 1 + 2j if dtype == "complex64" else 1
    server, clients = (steps * 0 + 1) * scale, [(1 - steps) * scale, (1 + steps) * scale]
    exact = (3 * clients[0] + clients[1]) / 4
    if dtype == "bool":
        exact = steps != 1
    elif dtype == "int64":
        exact = np.rint(exact)
    server, exact, *clients = (each.astype(dtype) for each in (server, exact, *clients))
    if dtype != "bool":  # a NaN with a payload, or an integer that no float holds
        for each in server, exact, *clients:
            each[:1].view(np.uint8)[:] = 0x7F if dtype != "bfloat16" else 0xFF
    mean = tw.PacketMean({"x": server})
    for values, weight in zip(clients, (3, 1), strict=True):
        mean.add(tw.encode({"x": values}, "none", base={"x": server}), weight)
    assert mean.result()["x"].tobytes() == exact.tobytes()


def test_a_server_counts_each_client_in_every_wave_though_it_left_some_arrays_alone():
    server = {f"{i}": np.full((600, 1000), i, np.float32) for i in range(5)}
    mean = tw.PacketMean(server)
    for changed in "04", "01", "":
        trained = {name: each + 6 * (name in changed) for name, each in server.items()}
        mean.add(bytes(tw.encode(trained, "cast", base=server)))
    for each, expected in zip(mean.result().values(), (4, 3, 2, 3, 6), strict=True):
        np.testing.assert_allclose(each, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "server", "clients", "expected"),
    [("complex64", 1e4, (1e-4, 1e-4), 1e-4), ("float8_e4m3fn", 0, (1, 1.125), 1.125)],
)
def test_a_servers_mean_is_rounded_once(dtype, server, clients, expected):
    count = 40_000 if dtype == "complex64" else 5
    mean = tw.PacketMean({"x": np.full(count, server, dtype)})
    for value, weight in zip(clients, (1, 1 + 1e-7), strict=True):
        mean.add(tw.encode({"x": np.full(count, value, dtype)}, "none"), weight)
    assert mean.result()["x"].tobytes() == np.full(count, expected, dtype).tobytes()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("count", [3, 40_000])
def test_a_servers_mean_spans_the_whole_range_of_floats(dtype, count):
    largest = float(ml_dtypes.finfo(dtype).max)
    server = np.resize([-largest, largest / 3, 1], count).astype(dtype)
    mean = tw.PacketMean({"x": server})
    for sign, weight, expected in (1, 1, 1), (-1, 3, -0.5):
        mean.add(tw.encode({"x": np.full(count, sign * largest, dtype)}, "none"), weight)
        result = mean.result()["x"].astype(np.float64)
        np.testing.assert_allclose(
            result / largest, expected, 4 * float(ml_dtypes.finfo(dtype).eps)
        )


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_server_averages_large_differences_with_whole_models(is_tied):
    server = {name: normal((300, 200), seed=i) for i, name in enumerate("ab")}
    trained = {name: each + 2 for name, each in server.items()}
    if is_tied:  # then its difference is from the first of the server's two
        trained["b"] = trained["a"]
    mean = tw.PacketMean(server)
    mean.add(tw.encode(trained, "cast", base=server), 3)
    mean.add(tw.encode({name: each - 4 for name, each in server.items()}, "none"))
    for name, each in mean.result().items():
        np.testing.assert_allclose(each, (3 * trained[name] + server[name] - 4) / 4, atol=1e-5)


def test_a_large_difference_can_make_no_mean_infinite():
    server = {"x": np.resize(np.float16([65_000, -100]), (300, 200))}
    packet = tw.encode({"x": server["x"] + np.float16(32)}, "cast", base=server)
    mean = tw.PacketMean(server)
    packet.lossy.view(np.float16)[0] = np.inf
    with pytest.raises(tw.DecodeError, match="'x' is not finite"):
        mean.add(packet)
    packet.lossy.view(np.float16)[0] = 60_000
    mean.add(packet)
    assert mean.result()["x"][0, :2].tolist() == [65_504, -68]


def test_a_server_and_its_client_may_tie_different_arrays():
    first, second = normal((2, 300, 200))
    server, trained = {"a": first, "b": second, "c": first}, first + 2
    mean = tw.PacketMean(server)
    mean.add(tw.encode({"a": trained, "b": trained, "c": first + 2}, "cast", base=server))
    for each in mean.result().values():
        np.testing.assert_allclose(each, trained, atol=1e-5)
