import pytest
import torch

import thinwire as tw
from thinwire.codecs.wrappers import codec_or_mode


@pytest.mark.parametrize(
    ("spelling", "expected"),
    [
        (" Trickle ", tw.Trickle()),
        ("TRICKLE: 0.25 , Every = 4", tw.Trickle(0.25, 4)),
        ("trickle(bits=None, every=4.0)", tw.Trickle(every=4)),
        ({"Name": "trickle", "overlap": "no", "bits": 1}, tw.Trickle(1, overlap=False)),
    ],
)
def test_spellings(spelling, expected):
    for each in (spelling, expected, str(expected), repr(expected)):
        assert codec_or_mode(each) == expected


@pytest.mark.parametrize(
    ("spelling", "message"),
    [
        ("trickle:bits=0", "bits must be a positive number"),
        ("trickle:bits=nan", "bits must be a positive number"),
        ("trickle:every=1.5", "every must be a whole number"),
        ("trickle:momentum=1", "momentum must be"),
        ("trickle:ef=vanilla", "no setting 'ef'; its settings are bits, every"),
    ],
)
def test_a_bad_setting_is_named(spelling, message):
    with pytest.raises(ValueError, match=message):
        tw.register(torch.nn.Linear(2, 2), spelling)


@pytest.mark.parametrize("use", [tw.codec, tw.ErrorFeedback, lambda c: tw.encode(torch.ones(2), c)])
@pytest.mark.parametrize("trickle", ["trickle", tw.Trickle()], ids=repr)
def test_it_is_no_codec(use, trickle):
    with pytest.raises(ValueError, match="for register alone"):
        use(trickle)


def test_alone_it_changes_nothing():
    model = torch.nn.Linear(2, 2)
    before, hook = model.weight.clone(), tw.register(model, "trickle")
    hook.sync()
    hook.load_state_dict(hook.state_dict())
    assert torch.equal(model.weight, before)
    assert (hook.codec, hook.stats()["bytes_sent"]) == (tw.Trickle(), 0)
    with pytest.raises(ValueError, match="leave out sparse_codec"):
        tw.register(model, "trickle", sparse_codec="onebit")
