import os
import sys

import pytest
from support.launchers import run_mpi

import thinwire as tw


def test_subcommunicators_and_the_callers_own_messages():
    def run():
        from mpi4py import MPI

        world = MPI.COMM_WORLD
        everyone = tw.Group.mpi()
        anything = world.irecv(source=MPI.ANY_SOURCE, tag=MPI.ANY_TAG)
        pair = world.Split(0 if world.rank else MPI.UNDEFINED)
        if world.rank == 0:
            with pytest.raises(ValueError, match="not a member"):
                tw.Group.mpi(pair)
            with pytest.raises(TypeError, match="intracommunicator, not str"):
                tw.Group.mpi("world")
        total = world.rank and tw.Group.mpi(pair).sum(10 * world.rank)
        largest = everyone.max([world.rank] * 50_000).min()
        world.send("own", (world.rank + 1) % 3)
        return total, largest, anything.wait(), "torch" in sys.modules

    assert run_mpi(run, 3) == [(0, 2, "own", False)] + [(30, 2, "own", False)] * 2


def test_dropped_groups_release_their_communicators():
    # MPICH has room for about 2,000 at a time.
    assert run_mpi(lambda: sum(tw.Group.mpi().sum(1) for _ in range(2500)), 2) == [5000] * 2


def test_a_forked_child_does_not_leave_on_its_parents_behalf():
    def run():
        group = tw.Group.mpi()
        if not (child := os.fork()):
            del group
            os._exit(0)
        os.waitpid(child, 0)
        return group.sum(1)

    assert run_mpi(run, 2) == [2, 2]
