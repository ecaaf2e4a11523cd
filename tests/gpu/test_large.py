"""Inputs that fill a GPU, again and again: a race between programs shows as bits that move."""

import pytest
from support.codecs import MAIN_CODECS, normal
from support.gpu import INTERPRETED, MARKS, assert_same_values, on_gpu

import thinwire as tw
from thinwire.codecs.factors import Factors

pytestmark = [*MARKS, pytest.mark.skipif(INTERPRETED, reason="the interpreter has no races")]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("codec", MAIN_CODECS, ids=str)
def test_every_run_gives_the_same_bits(codec, dtype):
    x = normal((9001, 1237), dtype)
    x[100:3000:2], x[5000:5100] = 0, 64 * x[5000:5100]
    tensor = on_gpu(x)
    expected = bytes(tw.encode(tensor if isinstance(codec, Factors) else x, codec, 1))
    decoded = tw.decode(expected)
    for packet in [tw.encode(tensor, codec, 1) for _ in range(4)]:
        assert bytes(packet) == expected
        assert_same_values(tw.decode(packet), decoded)
