"""What every codec promises."""

import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
import xxhash
from support.codecs import (
    ERROR_BOUNDS,
    FLOAT_CASES,
    INTEGER_CASES,
    MAIN_CODECS,
    assert_same_bits,
    golden_input,
    normal,
    round_trip,
    squared_error,
)

import thinwire as tw
from thinwire.codecs.base import REGISTRY

GOLDEN = json.loads((Path(__file__).parents[1] / "vectors" / "packets-v1.json").read_text())

float_cases = pytest.mark.parametrize(("codec", "dtype"), FLOAT_CASES, ids=str)
all_cases = pytest.mark.parametrize(("codec", "dtype"), FLOAT_CASES + INTEGER_CASES, ids=str)
main_codecs = pytest.mark.parametrize("codec", MAIN_CODECS, ids=str)


def test_every_codec_is_covered():
    assert {codec.name for codec in ERROR_BOUNDS} == set(REGISTRY)


@all_cases
def test_golden_packets(codec, dtype):
    golden = GOLDEN[f"{codec} {dtype}"]
    x = golden_input(dtype)
    for _ in range(2):  # the second calls are recorded programs
        decoded = tw.decode(bytes.fromhex(golden["packet"]))
        assert (decoded.dtype, decoded.shape) == (dtype, (9, 35))
        assert xxhash.xxh3_64_hexdigest(decoded.tobytes()) == golden["decoded"]
        assert bytes(tw.encode(x, codec, seed=2**63 + 5)).hex() == golden["packet"]


@float_cases
def test_error_is_within_its_bound(codec, dtype):
    x = normal(40_001, dtype)
    assert squared_error(round_trip(x, codec), x) <= ERROR_BOUNDS[codec]


@all_cases
def test_any_shape_round_trips_and_writes_only_its_own_values(codec, dtype):
    for shape in (), (0,), (3, 0, 2), (1,), (255,), (257,), (7, 1), (2, 3, 50), (16385,):
        x = np.asarray(abs(normal(shape) * 9) + 1).astype(dtype)
        packet = tw.encode(x, codec, seed=1)
        assert packet.nbytes == len(bytes(packet))
        fenced = np.full(x.size + 600, 77, dtype)
        out = fenced[300:-300].reshape(shape)
        assert tw.decode(packet, out=out) is out
        assert_same_bits(out, tw.decode(bytes(packet)))
        assert (fenced[:300] == 77).all()
        assert (fenced[-300:] == 77).all()
        assert out.any() == bool(x.size)


@float_cases
def test_zeros(codec, dtype):
    expected = 1 if codec == tw.OneBit(scaled=False) else 0
    assert (round_trip(np.zeros(700, dtype), codec) == expected).all()


@float_cases
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_non_finite_input_gives_non_finite_output(codec, dtype, bad):
    x = normal(1000, dtype)
    # A plain random-k packet reads only the values that it picks.
    x[slice(990, None) if isinstance(codec, tw.RandomK) else 997] = bad
    assert not np.isfinite(round_trip(x, codec)).all()


@pytest.mark.parametrize(
    ("codec", "dtype"),
    [case for case in FLOAT_CASES if not isinstance(case[0], tw.Cast)],
    ids=str,
)
def test_extreme_values_neither_overflow_nor_vanish(codec, dtype):
    limits, signs = ml_dtypes.finfo(dtype), np.sign(normal(5000))
    for extreme in limits.max, limits.smallest_normal, limits.smallest_subnormal:
        decoded = round_trip((signs * np.float64(extreme)).astype(dtype), codec)
        assert np.isfinite(decoded).all()
        if codec != tw.OneBit(scaled=False):
            overlap = (decoded.astype(np.float64) / float(extreme) * signs).mean()
            assert 0.09 < overlap < 1.2
            assert overlap > 0.6 or isinstance(codec, tw.TopK | tw.RandomK)


@main_codecs
def test_strides_and_byte_order_make_no_difference(codec):
    x = normal((60, 70))
    x.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    views = x.T, x[::2, ::-3], np.broadcast_to(x[0], (5, 70)), x.astype(">f4"), unaligned
    for view in views:
        packet = tw.encode(view, codec, seed=3)
        assert bytes(packet) == bytes(tw.encode(np.array(view, np.float32, order="C"), codec, 3))
        for out in (
            np.empty(view.shape[::-1], np.float32).T,
            np.empty((*view.shape, 2), "f4")[..., 0],
        ):
            assert_same_bits(tw.decode(packet, out=out), tw.decode(packet))


@main_codecs
def test_bytes_do_not_depend_on_the_thread_count(codec):
    x = normal((300_001, 7))
    x[normal(len(x)) > 0] = 0
    results = set()
    try:
        for threads in 1, 2, 7:
            tw.set_threads(threads)
            packet = tw.encode(x, codec, seed=4)
            results.add((bytes(packet), tw.decode(packet).tobytes()))
    finally:
        tw.set_threads(None)
    assert len(results) == 1


@main_codecs
def test_tensors_give_tensors_and_the_same_bytes(codec):
    for dtype in "bfloat16", "float32":
        tensor = torch.from_numpy(normal((30, 40))).to(getattr(torch, dtype)).requires_grad_()
        packet = tw.encode(tensor.T, codec, seed=5)
        array = tensor.detach().float().numpy().T.astype(dtype)
        assert bytes(packet) == bytes(tw.encode(array, codec, seed=5))
        decoded = tw.decode(packet)
        assert decoded.dtype == tensor.dtype
        assert (decoded.float().numpy() == tw.decode(bytes(packet))).all()
        assert torch.equal(tw.decode(bytes(packet), out=torch.empty_like(decoded)), decoded)


@main_codecs
def test_seeds(codec):
    x = normal(1000)
    assert len({bytes(tw.encode(x, codec)) for _ in range(3)}) == (3 if codec.is_random else 1)
    for seed in -1, 2**64, 0.5:
        with pytest.raises(ValueError, match="seed must be"):
            tw.encode(x, codec, seed)


@pytest.mark.parametrize("codec", [c for c in ERROR_BOUNDS if c.name != "lowrank"], ids=str)
def test_str_and_repr_rebuild_the_codec(codec):
    assert tw.codec(str(codec)) == tw.codec(repr(codec)) == codec


@pytest.mark.parametrize("codec", ["none", "cast", "onebit", "topk:0.01"])
def test_out_may_overlap_the_stored_bytes(codec):
    stored = bytes(tw.encode(normal(100_000), codec))
    memory = np.frombuffer(stored.ljust(400_100), np.uint8).copy()
    decoded = tw.decode(memory[: len(stored)], out=memory[:400_000].view(np.float32))
    assert_same_bits(decoded, tw.decode(stored))


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match=r"rotated must be one of float16.*not int64"):
        tw.encode(np.arange(3), tw.Rotated())
    packet = tw.encode(normal(6), tw.Rotated())
    with pytest.raises(ValueError, match=r"out has shape \(2, 3\)"):
        tw.decode(packet, out=np.empty((2, 3), np.float32))
    with pytest.raises(TypeError, match="out has dtype float64"):
        tw.decode(packet, out=np.empty(6))
    with pytest.raises(ValueError, match="negated view"):
        tw.decode(packet, out=torch.zeros(6, dtype=torch.complex64).conj().imag)
    with pytest.raises(TypeError, match="not str"):
        tw.decode("packet")


def test_a_forked_child_draws_other_seeds_than_its_parent():
    script = (
        "import os, random, thinwire as tw; codec = tw.Rotated(); os.fork(); random.seed(0); "
        "os.write(1, b'%d ' % codec.next_seed())"
    )
    seeds = subprocess.check_output([sys.executable, "-c", script], timeout=60).split()
    assert len(set(seeds)) == 2
