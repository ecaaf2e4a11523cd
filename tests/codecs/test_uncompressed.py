"""Integers and booleans under "none"."""

import numpy as np
import pytest
import torch
from support.codecs import INTEGERS, assert_same_bits
from typer.testing import CliRunner

import thinwire as tw
from thinwire.cli import app

every_dtype = pytest.mark.parametrize("dtype", [*INTEGERS, np.dtype(bool)], ids=str)


def any_bits(shape, dtype):
    bits = np.random.default_rng(0).integers(0, 2**64, shape, np.uint64)
    return np.asarray(bits % 2 if dtype == "bool" else bits).astype(dtype)


@every_dtype
def test_every_bit_comes_back(dtype):
    for shape in (), (3, 0), (1,), (9, 35):
        x = any_bits(shape, dtype)
        for view in x, x.T, x.astype(dtype.newbyteorder(">")).T:
            stored, expected = bytes(tw.encode(view, "none")), view.astype(dtype)
            assert stored[5] == 4 + [*INTEGERS, bool].index(dtype)
            assert stored[:-8].endswith(b"none" + expected.tobytes())
            assert_same_bits(tw.decode(stored), expected)
            assert_same_bits(tw.decode(stored, np.empty(view.shape[::-1], dtype).T), expected)
        assert_same_bits(tw.decode(tw.encode(torch.from_numpy(x), "none")).numpy(), x)


def test_a_large_strided_array():
    x = any_bits((2100, 2100), np.dtype(np.int16)).T
    assert_same_bits(tw.decode(bytes(tw.encode(x, "none")), np.empty_like(x)), x)


def test_a_boolean_is_stored_as_0_or_1():
    packet = tw.encode(np.uint8([0, 1, 7]).view(bool), "none")
    assert packet.payload.tolist() == [0, 1, 1]
    packet.payload[2] = 2
    with pytest.raises(tw.DecodeError, match="neither 0 nor 1"):
        tw.decode(bytes(packet))


def test_inspect(tmp_path):
    (tmp_path / "packet").write_bytes(bytes(tw.encode(np.ones(3, bool), "none")))
    assert "bool" in CliRunner().invoke(app, ["inspect", str(tmp_path / "packet")]).output


@every_dtype
def test_means_are_as_without_a_codec(dtype):
    def check(group):
        x = any_bits((2, 300), dtype)[group.rank]
        assert_same_bits(group.mean(x, "none"), group.mean(x))
        if dtype != "bool":
            rows = np.arange(300)[:, None], x
            assert_same_bits(group.sparse_mean(*rows, "none")[1], group.sparse_mean(*rows)[1])

    tw.run_local(check, 2)
