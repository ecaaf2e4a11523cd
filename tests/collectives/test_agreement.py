import numpy as np
import pytest

import thinwire as tw
from thinwire.collectives.agreement import agree


def complaint(*settings):
    """The message that every rank gets when rank i passes `settings[i]`."""

    def run(group):
        with pytest.raises(tw.PeerError) as caught:
            agree(group.transport, settings[group.rank])
        agree(group.transport, {})
        return str(caught.value).removeprefix("ranks disagree on ")

    [message] = set(tw.run_local(run, len(settings)))
    return message


def test_spelling_does_not_matter():
    settings = {"a": (1, 2), "b": np.dtype("f4")}, {"b": "float32", "a": [np.int8(1), 2]}
    assert tw.run_local(lambda group: agree(group.transport, settings[group.rank]), 2) == [None] * 2


def test_every_differing_key_is_named():
    assert complaint({"a": 1, "b": 2, "c": 0}, {"a": 3, "c": 0}) == (
        "a: 1 on rank 0, 3 on rank 1; and on b: 2 on rank 0, nothing on rank 1"
    )


def test_different_calls_are_not_compared_further():
    assert complaint({"call": "sum", "a": 1}, {"call": "max"}) == (
        "call: sum on rank 0, max on rank 1"
    )


def test_a_long_list_is_named_by_its_first_difference():
    shapes = [[3, 4]] * 500
    assert complaint({"shapes": shapes}, {"shapes": [*shapes[:7], [4, 3]]}) == (
        "shapes[7]: [3, 4] on rank 0, [4, 3] on rank 1"
    )
    assert complaint({"shapes": shapes}, {"shapes": shapes[1:]}) == (
        "shapes[499]: [3, 4] on rank 0, nothing on rank 1"
    )


def test_many_ranks_are_abridged():
    assert complaint(*[{"a": 1}] * 11, {"a": 2}) == (
        "a: 1 on ranks 0, 1, 2, 3, 4, 5, 6, 7 and 3 more, 2 on rank 11"
    )
