"""Packets and hashes on the GPU path, against the golden packets and the CPU path."""

import json
import math
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
import xxhash
from support.codecs import (
    FLOAT_CASES,
    INTEGER_CASES,
    MAIN_CODECS,
    golden_input,
    normal,
    squared_error,
)
from support.gpu import MARKS, PLACE, assert_same_values, on_gpu

import thinwire as tw
from thinwire._kernels import devices
from thinwire.arrays.interop import as_numpy
from thinwire.codecs.factors import Factors

pytestmark = MARKS

GOLDEN = json.loads((Path(__file__).parents[1] / "vectors" / "packets-v1.json").read_text())

main_codecs = pytest.mark.parametrize("codec", MAIN_CODECS, ids=str)


def assert_same_packet(packet, expected, x):
    """Factors come from sums in another order, so a few of their codes may differ."""
    if isinstance(packet.codec, Factors) and x.ndim == 2 and packet.codec.pays(x.size, x.shape[1]):
        assert len(bytes(packet)) == len(expected)
        assert squared_error(tw.decode(bytes(packet)), tw.decode(expected)) < 0.005
    else:
        assert bytes(packet) == expected


def assert_as_on_cpu(x, codec, seed=7):
    expected, packet = tw.encode(x, codec, seed), tw.encode(on_gpu(x), codec, seed)
    assert torch.is_tensor(packet.payload)
    assert packet.nbytes == expected.nbytes
    assert_same_packet(packet, bytes(expected), x)
    decoded = tw.decode(packet)
    assert decoded.device.type == PLACE
    assert_same_values(decoded, tw.decode(bytes(packet)))


@pytest.mark.parametrize(("codec", "dtype"), FLOAT_CASES + INTEGER_CASES, ids=str)
def test_golden_packets(codec, dtype):
    golden, x = GOLDEN[f"{codec} {dtype}"], on_gpu(golden_input(dtype))
    packet = tw.encode(x, codec, seed=2**63 + 5)
    assert_same_packet(packet, bytes.fromhex(golden["packet"]), golden_input(dtype))
    decoded = as_numpy(tw.decode(bytes.fromhex(golden["packet"]), out=torch.empty_like(x)))
    assert xxhash.xxh3_64_hexdigest(decoded.tobytes()) == golden["decoded"]


@main_codecs
@pytest.mark.parametrize("shape", [(), (3, 0), (255,), (70, 1), (2049,), (17, 999)], ids=str)
def test_any_shape(codec, shape):
    assert_as_on_cpu(normal(shape), codec)


@pytest.mark.parametrize("shape", [(2100, 1), (150, 33), (3, 4500)], ids=str)
def test_zero_rows(shape):
    x = normal(shape)
    x[::2], x[1, :-1] = -0.0, 0
    assert_as_on_cpu(x, tw.Rotated())


@pytest.mark.parametrize(
    ("codec", "dtype"),
    [(codec, "float32") for codec in MAIN_CODECS]
    + [(tw.Rotated(), "bfloat16"), (tw.Rotated(), "float64"), (tw.Cast("float16"), "float64")],
    ids=str,
)
def test_extreme_and_non_finite_values(codec, dtype):
    limits = ml_dtypes.finfo(np.dtype(dtype))
    for size in 0, limits.max, limits.smallest_normal, limits.smallest_subnormal, 1e-6:
        assert_as_on_cpu((normal(300, "f8").clip(-1, 1) * float(size)).astype(dtype), codec)
    for bad in np.inf, -np.inf, np.nan:
        x = normal(600, dtype)
        x[290:300] = bad
        assert_same_values(
            tw.decode(tw.encode(on_gpu(x), codec, 1)), tw.decode(tw.encode(x, codec, 1))
        )


@pytest.mark.parametrize("size", [1, 1e307, 1e-170])
@pytest.mark.parametrize("codec", [tw.OneBit(), tw.Dither(7, normalize="l2")], ids=str)
def test_float64_norms_are_within_a_few_roundings(codec, size):
    """The one thing that the two paths add up in different orders."""
    x = normal(5000, "f8")
    exact = math.fsum(abs(x)) / x.size if codec.name == "onebit" else math.sqrt(math.fsum(x * x))
    payload = as_numpy(tw.encode(on_gpu(x * size), codec, 1).payload)
    expected = min(exact * size, np.finfo("f8").max)
    assert payload[:8].view("f8")[0] == pytest.approx(expected, rel=1e-14, abs=0)


@pytest.mark.parametrize("k", [1, 3, 0.01, 0.5, 4499, 4500])
def test_ties_and_densities(k):
    x = normal(4500).round()
    assert_as_on_cpu(x, tw.TopK(k))
    assert_as_on_cpu(x, tw.RandomK(k))


@pytest.mark.parametrize("case", ["crowded", "misleading", "mostly zeros"])
def test_top_k_does_not_depend_on_its_sample(case):
    x = normal(20_000)
    if case == "crowded":  # the first task's list overflows, and the second's does not
        x[:3000] = 10 * np.sign(x[:3000])
        x[-50:] *= 10
    elif case == "misleading":  # just the sampled values are large, so the floor is too high
        x[sampled_positions(len(x))[:1000]] *= 1e9
    else:
        x[100:] = 0
    assert_as_on_cpu(x, tw.TopK(0.06 if case == "misleading" else 0.01))


def sampled_positions(count):
    def mixed(bits):
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31

    return [(stratum << 52 | mixed(stratum) >> 12) * count >> 64 for stratum in range(4096)]


def test_sparse_values_in_a_narrower_type():
    assert_as_on_cpu(normal(700), tw.TopK(0.3, dtype="bfloat16"))


def test_views_and_outputs_of_either_kind():
    x, codec = normal((30, 41)), tw.Rotated()
    packet = tw.encode(on_gpu(x).requires_grad_().T, codec, 3)
    expected = tw.decode(tw.encode(x.T, codec, 3))
    assert_same_values(tw.decode(packet, out=np.empty_like(expected)), expected)
    for out in on_gpu(x).T, on_gpu(np.zeros(x.size + 1, "f4"))[1:].view(41, 30):
        version = out._version
        assert tw.decode(packet, out=out) is out
        assert out._version > version
        assert_same_values(out, expected)
    with pytest.raises(ValueError, match="broadcast"):
        tw.decode(packet, out=on_gpu(expected[0]).expand(41, 30))


@pytest.mark.parametrize(
    "spec",
    ["onebit:ef=vanilla,momentum=0.9", "topk:k=0.1,momentum=0.9", "randomk:k=0.2,ef=vanilla"],
)
def test_state_matches_skips_bad_steps_and_moves_between_devices(spec):
    on_cpu, moving = tw.codec(spec), tw.codec(spec)
    for step, place in enumerate([on_gpu, on_gpu, on_gpu, np.array, on_gpu]):
        x = normal(2100, seed=step)
        x[5] = np.inf if step == 1 else x[5]
        expected = tw.decode(tw.encode(x, on_cpu, step, key="x"))
        assert_same_values(tw.decode(tw.encode(place(x), moving, step, key="x")), expected)
        np.testing.assert_equal(moving.state_dict(), on_cpu.state_dict())
        if step == 1:
            moving.load_state_dict(moving.state_dict())


@pytest.mark.parametrize("spec", ["onebit:ef=vanilla", "randomk:k=0.2,ef=vanilla"])
def test_a_residual_past_float16_matches(spec):
    on_cpu, here = tw.codec(spec), tw.codec(spec)
    x = np.tile(np.float16([60000, -30000, 0]), 200)
    for step in range(4):
        expected = tw.decode(tw.encode(x, on_cpu, step, key="x"))
        assert_same_values(tw.decode(tw.encode(on_gpu(x), here, step, key="x")), expected)
        np.testing.assert_equal(here.state_dict(), on_cpu.state_dict())


@pytest.mark.parametrize(
    ("function", "dtype"),
    [(tw.index_hash, "i4"), (tw.index_hash, "i8")]
    + [(tw.mix_hash, dtype) for dtype in ("i1", "u4", "i4", "i8", "u8")],
)
def test_hashes(function, dtype):
    ids = np.frombuffer(np.random.default_rng(0).bytes(2100 * int(dtype[1])), dtype).reshape(70, 30)
    for modulo, seed in (1, 0), (1000, -3), (2**31 - 1 if dtype == "i4" else 2**63 - 1, 2**63 + 9):
        assert_same_values(function(on_gpu(ids).T, modulo, seed), function(ids.T, modulo, seed))
    assert function(on_gpu(ids[:0]), 5).shape == (0, 30)


def test_tensor_subclasses_go_through_the_host():
    class Marked(torch.Tensor):
        pass

    x = on_gpu(normal(300))
    packet = tw.encode(x.as_subclass(Marked), tw.Rotated(), 1)
    assert isinstance(packet.payload, np.ndarray)
    assert bytes(packet) == bytes(tw.encode(torch.nn.Parameter(x), tw.Rotated(), 1))


def test_without_kernels_tensors_go_through_the_host(monkeypatch):
    monkeypatch.setattr(devices, "has_kernels", lambda place: False)
    x = normal(300)
    packet = tw.encode(on_gpu(x), tw.Rotated(), 1)
    assert isinstance(packet.payload, np.ndarray)
    assert tw.decode(packet).device.type == PLACE
    assert_same_values(tw.decode(packet), tw.decode(tw.encode(x, tw.Rotated(), 1)))


@pytest.mark.parametrize("spec", ["masked:3", "masked:6", "minifloat:8", "minifloat:16"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_the_defaults_codes_on_zeros_and_unequal_sizes(spec, dtype):
    x = normal((11, 250)) * np.exp(12 * normal((11, 250), seed=1) * (np.arange(11) % 2)[:, None])
    x[2, ::7], x[4:7], x[8, 5], x[9, 70] = 0, -0.0, 0, -np.nan
    assert_as_on_cpu(x.astype(dtype), tw.codec(spec))


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "uint16", "uint64"])
def test_integers_and_booleans_are_sent_as_they_are(dtype):
    for shape in (), (3, 0), (9, 35):
        assert_as_on_cpu(np.asarray(abs(normal(shape)) // 0.5).astype(dtype), "none")
