"""Ranks that have made different numbers of groups on one process group."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import ddp
from support.ranks import run_ranks
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw


def test_register_ignores_an_extra_group():
    def run(rank):
        for wrap in DistributedDataParallel, fully_shard:
            if rank == 0:
                tw.Group.torch()
            model = wrap(ddp.mlp(40, 8))
            hook = tw.register(model, "none")
            ddp.train(model, torch.optim.SGD(model.parameters(), 0.1), range(1))
            assert hook.stats()["steps"] == 1

    run_ranks(run, 2)


def test_groups_that_do_not_match_say_so_on_all_ranks():
    def run(rank):
        groups = [tw.Group.torch(timeout=60) for _ in range(1 + (rank == 2))]
        cause = "Group.torch number 1 on ranks 0 and 1, Group.torch number 2 on rank 2"
        for _ in range(2):
            with pytest.raises(tw.PeerError, match=cause):
                groups[-1].sum(1)
        model = DistributedDataParallel(ddp.mlp(40, 8))
        with pytest.raises(tw.PeerError, match="number 1 on rank 0, register number 1 on ranks"):
            tw.register(model) if rank else groups[0].sum(1)
        return groups[0].sum(1)

    assert run_ranks(run, 3) == [3] * 3


def test_threads_may_begin_with_different_groups():
    def run(rank):
        groups = tw.Group.torch(timeout=60), tw.Group.torch(timeout=60)
        if rank == 1:  # one after the other
            return groups[1].sum(10), groups[0].sum(1)

        def later():
            time.sleep(0.2)
            return groups[1].sum(10)

        with ThreadPoolExecutor(1) as thread:
            second, first = thread.submit(later), groups[0].sum(1)
        return second.result(), first

    assert run_ranks(run, 2) == [(20, 2)] * 2


def test_beside_other_threads_the_timeout_names_the_mismatch():
    def run(rank):
        threading.Timer(60, int).start()
        groups = [tw.Group.torch(timeout=2) for _ in range(1 + rank)]
        with pytest.raises(tw.PeerError, match=r"Group\.torch number 2 on rank 1"):
            groups[-1].sum(1)

    run_ranks(run, 2)
