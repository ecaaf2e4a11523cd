"""The code for NCCL, with gloo carrying what it sends."""

import collections
import contextlib
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import ddp, nccl_jobs
from support.ranks import as_nccl, run_ranks

import thinwire as tw
from thinwire._kernels.devices import HOST
from thinwire.collectives import device_squeeze
from thinwire.collectives.boxes import Parts, Ring
from thinwire.collectives.torch_transport import StagedTransport


@pytest.mark.parametrize("size", nccl_jobs.JOBS)
def test_jobs_give_the_same_bits_as_over_gloo_and_idle_rows_cost_little(size):
    def run(rank):
        expected = nccl_jobs.run_all(rank, "cpu")
        with as_nccl():
            nccl_jobs.check([nccl_jobs.run_all(rank, "cpu")], [expected])

    run_ranks(run, size)


@contextlib.contextmanager
def backend_calls():
    """The name and the arguments of each."""
    calls, launch = [], StagedTransport.launch

    def record(self, peers, call, *arguments):
        calls.append((call.__name__.strip("_").replace("allgather", "all_gather"), arguments))
        return launch(self, peers, call, *arguments)

    with mock.patch.object(StagedTransport, "launch", record):
        yield calls


def test_a_machine_uses_the_backends_collectives_and_a_few_buffers_again_and_again():
    def run(rank):
        nccl_jobs.on_machines((0, 0, 1, 1))
        with as_nccl(), ddp.with_round_trip(0):
            model, hook = ddp.hooked(ddp.mlp(40, *[64] * 25), bucket_cap_mb=0.01)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        ddp.train(model, optimizer, range(1))
        assert not hook._engine._ring._free  # DDP's first bucket is the whole model
        ddp.train(model, optimizer, range(2))

        def held():
            buffers = [each.buffer for free in hook._engine._ring._free.values() for each in free]
            return {id(each): each.nbytes for each in buffers}

        before = held()
        with backend_calls() as calls:
            ddp.train(model, optimizer, range(1))
        assert held() == before
        assert sum(before.values()) < sum(each.nbytes for each in model.parameters()) / 2
        buckets = len(hook._buckets)
        assert buckets > 20
        kinds = collections.Counter(name.rpartition("_")[0] for name, _ in calls)
        assert kinds == {"reduce_scatter": buckets, "all_gather": 2 * buckets}
        ddp.assert_same_on_all_ranks(ddp.weights(model))

    run_ranks(run, 4)


def test_squeezing_follows_the_census_and_dense_steps_send_no_masks():
    def run(rank):
        device_squeeze.USES_BETWEEN_CENSUSES = 3
        with as_nccl():
            group = tw.Group.torch()
        dense = np.random.default_rng(rank).random((1000, 64), np.float32)
        idle = dense * (np.arange(1000)[:, None] % 50 == rank)
        expected = {id(x): tw.Group.torch().mean(x) for x in (dense, idle)}
        squeezed = []
        for x in [dense] * 2 + [idle] * 4 + [dense] * 2:
            with backend_calls() as calls:
                np.testing.assert_array_equal(group.mean(x), expected[id(x)])
            squeezed.append(any(2000 < arguments[0].nbytes < 2100 for _, arguments in calls))
        assert squeezed == [False] * 4 + [True] * 3 + [False]

    run_ranks(run, 2)


def test_one_rank_may_load_its_own_state_again():
    def run(rank):
        with as_nccl():
            model, hook = ddp.hooked(ddp.mlp(40, 700, 700))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        ddp.train(model, optimizer, range(3))
        if rank == 0:
            hook.load_state_dict(hook.state_dict())
        ddp.train(model, optimizer, range(2))
        ddp.assert_same_on_all_ranks(ddp.weights(model))

    run_ranks(run, 2)


def test_threads_with_process_groups_of_their_own_make_no_groups():
    def run(rank):
        nccl_jobs.on_machines((0, 0, 1, 1))
        with as_nccl():
            groups = [tw.Group.torch(dist.new_group(), timeout=60) for _ in range(2)]
        with mock.patch.object(dist, "new_group", None), ThreadPoolExecutor(2) as threads:
            means = threads.map(tw.Group.mean, groups, torch.tensor([[rank], [2.0 * rank]]))
            assert [each.item() for each in means] == [1.5, 3]

    run_ranks(run, 4)


def test_a_box_that_is_never_given_back_is_freed():
    ring = Ring()
    memory = weakref.ref(ring.take(HOST, Parts([8, 8], 0)).whole.base)
    gc.collect()
    assert memory() is None
