from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.ranks import run_ranks

import thinwire as tw


def test_subgroups():
    def run(rank):
        subgroup = dist.new_group([1, 2])
        if rank == 0:
            with pytest.raises(ValueError, match="rank 0 is not a member"):
                tw.Group.torch(subgroup)
            with pytest.raises(TypeError, match="expected a ProcessGroup, not list"):
                tw.Group.torch([1, 2])
            return tw.Group.torch().sum(rank)
        group = tw.Group.torch(subgroup)
        return group.rank, group.size, group.sum(10 * rank), tw.Group.torch().sum(rank)

    assert run_ranks(run, 3) == [3, (0, 2, 30, 3), (1, 2, 30, 3)]


def test_other_traffic_on_the_process_group_stays_apart():
    def count(group, step):
        return [group.sum(step * i) for i in range(100)]

    def run(rank):
        groups = tw.Group.torch(), tw.Group.torch()
        note, total = torch.full((3,), 7.0 * rank), torch.ones(1)
        pending = [dist.all_reduce(total, async_op=True)]
        if rank == 0:
            pending.append(dist.irecv(note, 1))
        with ThreadPoolExecutor(2) as threads:
            counts = list(threads.map(count, groups, (1, 1000)))
        if rank == 1:
            dist.send(note, 0)
        for work in pending:
            work.wait()
        return counts, note.tolist(), total.item()

    counts = [list(range(0, 200 * step, 2 * step)) for step in (1, 1000)]
    assert run_ranks(run, 2) == [(counts, [7, 7, 7], 2)] * 2


def test_the_process_groups_own_timeout_applies():
    def run(rank):
        impatient = dist.new_group(timeout=timedelta(seconds=8))
        if rank == 0:
            with pytest.raises(tw.PeerError, match="did not answer in time"):
                tw.Group.torch(impatient).sum(1)
        dist.barrier()

    run_ranks(run, 2)


def test_a_process_group_must_exist():
    with pytest.raises(RuntimeError, match="init_process_group"):
        tw.Group.torch()
