import pytest
from support.ranks import run_ranks

import thinwire as tw
from thinwire.collectives.agreement import FailTogether, agree


def body(group):
    with pytest.raises(tw.PeerError, match=r"disagree on x\[40\]: 0 on rank 0, 1 on rank 1"):
        agree(group.transport, {"x": [0] * 40 + [group.rank]})
    with pytest.raises(KeyError if group.rank == 1 else tw.PeerError):  # noqa: PT012
        with FailTogether(group.transport):
            {0: 0, 2: 0}[group.rank]
        agree(group.transport, {})
    return group.machines


def test_gloo():
    assert run_ranks(lambda rank: body(tw.Group.torch()), 3) == [(0, 0, 0)] * 3


def test_threads():
    assert tw.run_local(body, 3, machines="bab") == [(0, 1, 0)] * 3
