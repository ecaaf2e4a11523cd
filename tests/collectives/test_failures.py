"""Ranks that leave, stall or die, and messages past 2 GiB, on each transport."""

import os
import signal
import time

import numpy as np
import pytest
from support.launchers import LAUNCHERS, mpiexec
from support.ranks import PATIENCE, RankDied, run_ranks

import thinwire as tw

TRANSPORTS = ["threads", "gloo", "mpi"]


def seconds_until_peer_error(group, match):
    start = time.monotonic()
    with pytest.raises(tw.PeerError, match=match):
        group.sum(np.ones(100_000))
    with pytest.raises(tw.PeerError, match="the group is broken"):
        group.sum(1)
    return time.monotonic() - start


@pytest.mark.parametrize("transport", ["threads", "mpi"])
def test_a_rank_that_returns_early_is_noticed_long_before_the_timeout(transport):
    def run(group):
        assert group.sum(1) == 3
        return 0 if group.rank == 1 else seconds_until_peer_error(group, r"ranks? .*1.* left")

    assert max(LAUNCHERS[transport](run, 3)) < PATIENCE / 2


@pytest.mark.parametrize(
    "ending", [lambda: os._exit(0), lambda: os.kill(os.getpid(), signal.SIGKILL)]
)
def test_a_gloo_rank_that_ends_is_noticed_long_before_the_timeout(ending, tmp_path):
    def run(rank):
        group = tw.Group.torch()
        assert group.sum(1) == 3
        (tmp_path / f"rank {rank} has its sum").touch()
        if rank == 1:
            while len(list(tmp_path.iterdir())) < 3:
                time.sleep(0.02)
            ending()
        return seconds_until_peer_error(group, "rank 1 died, left")

    first, dead, last = run_ranks(run, 3, raising=False)
    assert isinstance(dead, RankDied)
    assert max(first, last) < PATIENCE / 2


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_stalled_rank_times_out(transport, tmp_path):
    done = tmp_path / "done"

    def run(group):
        if group.rank == 0:
            seconds = seconds_until_peer_error(group, "did not answer")
            done.touch()
            return seconds
        while not done.exists():
            time.sleep(0.02)

    assert 2 <= LAUNCHERS[transport](run, 2, timeout=2)[0] < PATIENCE / 2


@pytest.mark.parametrize("ending", ["sys.exit()", "1 / 0", "MPI.Finalize(); sys.exit()"])
def test_an_mpi_rank_that_exits_is_noticed(ending):
    program = f"""
import sys, thinwire as tw
from mpi4py import MPI
group = tw.Group.mpi()
if group.rank == 1:
    {ending}
try:
    group.max(1)
except tw.PeerError as error:
    print(repr(error), flush=True)
"""
    assert "PeerError('rank 1 left the group')" in mpiexec(2, "-c", program).stdout


def test_an_uncaught_timeout_ends_a_stalled_mpi_rank():
    program = """
import time, thinwire as tw
tw.Group.mpi()  # waits for a rank that is slow to start
group = tw.Group.mpi(timeout=0.5)
time.sleep(1000 * group.rank)
group.max(1)
"""
    ended = mpiexec(2, "-c", program, timeout=20)
    assert ended.returncode
    assert "PeerError: a rank died or did not answer" in ended.stdout


_KILLED_RANK = """
import os, pathlib, signal, sys, time
timeout, report, hidden = sys.argv[1:]
if hidden and os.fork():
    time.sleep(200)  # mpiexec watches this process, and so misses the death of its child
    sys.exit()
import thinwire as tw
tw.Group.mpi()  # waits for a rank that is slow to start
group = tw.Group.mpi(timeout=float(timeout))
if group.rank == 1:
    while not os.path.exists(report):
        time.sleep(0.02)
    os.kill(os.getpid(), signal.SIGKILL)
pathlib.Path(report).touch()
try:
    group.max(1)
except tw.PeerError as error:
    pathlib.Path(report).write_text(str(error))
    sys.modules["mpi4py"].MPI.COMM_WORLD.Abort(1)
"""


def test_a_killed_mpi_rank_ends_the_job(tmp_path):
    ended = mpiexec(2, "-c", _KILLED_RANK, "1000", tmp_path / "report", "")
    assert ended.returncode == signal.SIGKILL


def test_a_death_that_mpiexec_misses_times_out(tmp_path):
    mpiexec(2, "-c", _KILLED_RANK, "3", tmp_path / "report", "hidden")
    assert (tmp_path / "report").read_text() == "a rank died or did not answer within 3 s"


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_message_past_two_gibibytes(transport):
    marks = [0, 2**30 - 1, 2**30, 2**31 - 1, 2**31, 2**31 + 8]

    def run(group):
        buffer = np.zeros(2**31 + 9, np.uint8)  # the sender's pages are never touched
        if group.rank == 0:
            buffer[marks] = range(1, 7)
            group.transport.start({1: buffer}, {})()
        else:
            group.transport.start({}, {0: buffer})()
        group.sum(1)
        return buffer[marks].tolist()

    assert LAUNCHERS[transport](run, 2)[1] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_messages_move_while_both_ranks_compute(transport):
    def run(group):
        inbox, peer = np.zeros(1 << 24, np.uint8), 1 - group.rank
        wait = group.transport.start({peer: np.ones_like(inbox)}, {peer: inbox})
        deadline = time.monotonic() + PATIENCE / 2
        while not (arrived := inbox.all()) and time.monotonic() < deadline:
            time.sleep(0.01)
        wait()
        return arrived

    assert all(LAUNCHERS[transport](run, 2))
