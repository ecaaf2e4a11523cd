"""Workers that come and go, with their models on a GPU."""

import pytest
from support.gpu import INTERPRETED, MARKS

pytest.importorskip("torchft")

from benchmarks.elastic.farm import Farm
from benchmarks.elastic.small_job import SmallJob, end, have_met

pytestmark = [*MARKS, pytest.mark.torchft, pytest.mark.skipif(INTERPRETED, reason="needs a GPU")]


@pytest.mark.parametrize("codec", ["trickle", None])
def test_a_newcomer_catches_up_after_a_kill(codec):
    job = SmallJob(codec, sleep=0.01, place="cuda", options={"patience": 120})
    with Farm(2, heartbeat_timeout=60, join_timeout=60) as farm:
        lost, survivor = (farm.start(i, job.run, farm.url) for i in range(2))
        farm.until(lambda: have_met([lost, survivor]) and survivor.steps > 100)
        lost.kill()
        farm.until(lambda: have_met([survivor]))
        newcomer = farm.start(0, job.run, farm.url)
        farm.until(lambda: have_met([newcomer, survivor]))
        assert newcomer.events[0]["loss"] < 0.5  # it is over 1 at first
        assert end(farm, [newcomer, survivor], 20) > 10
