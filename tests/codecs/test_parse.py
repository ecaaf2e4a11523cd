import pickle

import numpy as np
import pytest
import torch
from support.codecs import normal

import thinwire as tw


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("rotated:bits=2", tw.Rotated(2)),
        ("  Rotated : BITS = 2 ,\n", tw.Rotated(2)),
        ("rotated:2", tw.Rotated(2)),
        ("Rotated(bits=2)", tw.Rotated(2)),
        ("rotated", tw.Rotated(4)),
        ({"Name": "rotated", "bits": np.int8(2)}, tw.Rotated(2)),
        ("bf16", tw.Cast("bfloat16")),
        ("cast:dtype=Half", tw.Cast(torch.float16)),
        ("FP16", tw.Cast(np.float16)),
        ("fp32", tw.Cast("float32")),
        ("topk:k=1%", tw.TopK(0.01)),
        ("randomk: 0.7 %", tw.RandomK(0.007)),
        ("1-bit", tw.OneBit(scaled=True)),
        ("one_bit:scaled=No", tw.OneBit(scaled=False)),
        ("Top-K:k=1e-2,ef=true", tw.ErrorFeedback(tw.TopK(0.01))),
        ("onebit:momentum=0.9", tw.Nesterov("onebit", 0.9)),
        ({}, tw.codec("none")),
        ({"fp16": True}, tw.Cast("float16")),
        (
            {"compressor": None, "fp16": False, "ef": None, "k": 1, "scaling": False},
            tw.codec("none"),
        ),
        ({"compressor": "onebit"}, tw.OneBit(scaled=False)),
        (
            {"compressor": "onebit", "scaling": True, "ef": "vanilla", "momentum": "nesterov"},
            tw.Nesterov(tw.ErrorFeedback(tw.OneBit())),
        ),
        ({" Compressor ": " TopK ", "K": "8", "EF": ""}, tw.TopK(8)),
        ({"compressor": "topk", "k": 8, "fp16": True}, tw.TopK(8, dtype="float16")),
        ({"compressor": "randomk", "k": 0.5, "seed": 2020, "scaling": False}, tw.RandomK(0.5)),
        (
            {"compressor": "dithering", "k": 4, "partition": "Natural", "normalize": "L2"},
            tw.Dither(4, "natural", "l2"),
        ),
    ],
    ids=repr,
)
def test_spellings(spec, expected):
    assert tw.codec(spec) == expected
    assert tw.codec(str(expected)) == expected


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("rotate", "one of .*rotated.*not 'rotate'"),
        ("", "one of .*rotated"),
        ("rotated:bit=2", "no setting 'bit'.*bits"),
        ("rotated bits=2", "such as 'rotated:bits=2'"),
        ("rotated:bits=2,Bits=3", "'bits' is given twice"),
        ("topk:k=0,01", "expected name=value"),
        ("rotated:" + " " * 2000 + "2", "at most 1000"),
        ("cast:int8", "float16, bfloat16, float32, not 'int8'"),
        ("topk:k=5e-324%", "between 0 and 1"),
        ("onebit:momentum=" + "9" * 400, "momentum must be"),
        ("topk:k=200%", "below 100%, not '200%'"),
        ({"compressor": "dithering"}, "needs the setting 'k'"),
        ({"compressor": "topk"}, "needs the setting 'k'"),
        ({"compressor": "onebit", "scalling": True}, "no setting 'scalling'.*scaling"),
        ({"compressor": "onebit", "scaling": "maybe"}, "true.*false.*'maybe'"),
        ({"compressor": "onebit", "ef": "plain"}, "ef must be one of vanilla"),
        ({"compressor": "onebit", "momentum": "polyak"}, "'nesterov' or a number"),
        ({"compressor": "dithering", "k": 2, "partition": "log"}, "linear, natural, not 'log'"),
        ({"compressor": "dithering", "k": 2, "normalize": "l1"}, "max, l2, not 'l1'"),
        ({"compresor": "onebit"}, "'compresor'.*compressor"),
        ({"ef": "vanilla"}, "'ef'.*compressor"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_errors_name_the_fault_and_the_choices(spec, message):
    with pytest.raises(ValueError, match=message):
        tw.codec(spec)


def test_a_class_is_not_a_codec():
    with pytest.raises(TypeError, match=r"as in Rotated\(\.\.\.\)"):
        tw.codec(tw.Rotated)


def test_equal_byteps_seeds_give_equal_sequences():
    def sequence(seed):
        codec = tw.codec({"compressor": "dithering", "k": 7, "seed": seed})
        return [bytes(tw.encode(normal(300), codec)) for _ in range(3)]

    assert sequence(0) == sequence(0)
    assert len({*sequence(0), *sequence(1)}) == 6


@pytest.mark.parametrize("inner", [tw.OneBit(), tw.TopK(0.1, dtype="fp16"), tw.Dither(3)], ids=str)
def test_a_repr_is_read_back(inner):
    fed_back = tw.ErrorFeedback(inner)
    nested = tw.Nesterov(inner), tw.Nesterov(fed_back, 0.5), tw.ErrorFeedback(tw.Nesterov(inner))
    for codec in inner, fed_back, *nested:
        assert tw.codec(repr(codec)) == codec
    assert tw.codec(f" nesterov (error_feedback({inner}), 0.5 )") == nested[1]


def test_a_pickled_codec_goes_on_with_its_seeds():
    codec = tw.Dither(7, seed=1)
    codec.next_seed()
    assert pickle.loads(pickle.dumps(codec)).next_seed() == codec.next_seed() == 1 + 2**32
