import numpy as np
import pytest
import torch
from support.codecs import normal

import thinwire as tw
from thinwire.codecs.reuse import parsed


@pytest.mark.parametrize("spec", ["topk:k=0.1", {"name": "topk", "k": 0.1}], ids=str)
def test_a_plain_spelling_is_parsed_once(spec):
    assert tw.encode(normal(50), spec).codec is tw.encode(normal(50), spec).codec


def test_equal_settings_of_another_type_are_parsed_anew():
    spec = {"name": "topk", "k": 1}
    assert tw.encode(normal(50), spec).codec == tw.TopK(1)
    spec["k"] = 1.0
    with pytest.raises(ValueError, match="one value or all"):
        tw.encode(normal(50), spec)


@pytest.mark.parametrize("spec", ["topk:k=3,ef=vanilla", {"name": "randomk", "k": 3, "seed": 1}])
def test_a_codec_that_carries_on_is_never_shared(spec):
    assert parsed(spec) is not parsed(spec)


@pytest.mark.parametrize(
    "spec", ["onebit:ef=vanilla", "lowrank:rank=2", {"name": "onebit", "momentum": 0.5}], ids=str
)
def test_encode_refuses_state_that_it_cannot_keep(spec):
    for seed in None, 1:
        with pytest.raises(ValueError, match=r"would start over.*tw\.codec"):
            tw.encode(normal(50), spec, seed, key="x")


@pytest.mark.parametrize(
    "spec", ["rotated:bits=3,seed=1", {"name": "rotated", "bits": 3, "seed": 1}], ids=str
)
def test_a_seed_in_a_spelling_is_the_calls_seed(spec):
    x = normal(50)
    for given, used in (None, 1), (None, 1), (2, 2):
        assert bytes(tw.encode(x, spec, given)) == bytes(tw.encode(x, tw.Rotated(3), used))


def test_an_output_that_cannot_hold_the_values_is_refused():
    packet, frozen = tw.encode(np.ones(4, np.float32), "cast"), np.zeros(4, np.float32)
    frozen.flags.writeable = False
    refusals = [(frozen, "read-only"), (torch.zeros(1).expand(4), "broadcast")]
    refusals += [(torch.zeros(4, dtype=torch.float8_e5m2), r"out has dtype torch\.float8_e5m2")]
    for out, cause in refusals * 2:
        with pytest.raises((TypeError, ValueError), match=cause):
            tw.decode(packet, out)
        assert out.tolist() == [0] * 4
