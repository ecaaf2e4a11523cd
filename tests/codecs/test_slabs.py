import tracemalloc

import numpy as np
import pytest
from support.codecs import assert_same_bits, normal

import thinwire as tw
from thinwire.codecs import slabs


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    monkeypatch.setattr(slabs, "_SLAB", 3000)


def strided(x):
    return x.repeat(2)[::2] if x.ndim == 1 else np.asfortranarray(x)


@pytest.mark.parametrize("codec", [tw.Rotated(4), tw.Cast("bfloat16")], ids=str)
@pytest.mark.parametrize("shape", [(20_001,), (9001, 3), (1001, 48), (300, 5, 40), (3, 9000)])
@pytest.mark.parametrize("zero", ["scattered", "first half", "second half", "all"])
def test_slabs_give_the_bytes_and_values_of_the_whole(codec, shape, zero):
    x, half = normal(shape), shape[0] // 2
    rows = {"scattered": normal(shape[0], seed=1) > 0, "first half": slice(half), "all": ...}
    x[rows.get(zero, slice(half, None))] = 0
    assert slabs.suit(codec, strided(x))
    stored = bytes(tw.encode(x, codec, seed=7))
    assert bytes(tw.encode(strided(x), codec, seed=7)) == stored
    assert_same_bits(tw.decode(stored, out=strided(np.ones_like(x))), tw.decode(stored))


def test_a_strided_array_is_not_copied_whole():
    x = strided(normal((4096, 64)))
    tw.decode(tw.encode(x, "rotated:bits=4"), out=x)  # compiles
    tracemalloc.start()
    tw.decode(tw.encode(x, "rotated:bits=4"), out=x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 2
