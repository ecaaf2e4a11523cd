import contextlib
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.ranks import PATIENCE, RankDied, run_ranks

import thinwire as tw
from thinwire.collectives import relay
from thinwire.collectives.torch_transport import StagedTransport, all_gather_of, open_transport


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


@contextlib.contextmanager
def fake_group(config, **attributes):
    """Rank 0 of two, with these backends, and no peer."""
    group = mock.Mock(dist.ProcessGroup, **{"bound_device_id": None, **attributes})
    group.rank.return_value, group.size.return_value = 0, 2
    with mock.patch.multiple(
        dist, is_initialized=lambda: True, get_backend_config=lambda _: config
    ):
        yield group


@pytest.mark.parametrize("config", ["cuda:nccl", "xpu:xccl"])
def test_messages_use_the_groups_device_then_the_tensors_then_the_current_one(config):
    kind = config.partition(":")[0]
    with mock.patch.object(getattr(torch, kind), "current_device", return_value=1):
        with fake_group(config) as group:
            assert open_transport(group, None).device == torch.device(kind, 1)
        with fake_group(config, bound_device_id=torch.device(kind, 2)) as group:
            transport = open_transport(group, None)
            assert transport.for_place(torch.device(kind, 3)).device == torch.device(kind, 2)
        with fake_group(config) as group:
            transport = open_transport(group, None).for_place(torch.device("cpu"))
            assert transport.for_place(torch.device(kind, 3)).device == torch.device(kind, 3)
            assert open_transport(group, None).device == torch.device(kind, 3)


def test_every_call_with_a_tensor_names_its_device_before_any_message():
    x, ids = torch.ones(2), torch.zeros(2, 1, dtype=torch.int64)
    for name, *arguments in (
        ("mean", x),
        ("sum", x),
        ("max", x),
        ("ratio", 1, x),
        ("sparse_mean", ids, x),
    ):
        transport = mock.Mock(size=2, machine=None, **{"gather.side_effect": KeyError})
        with pytest.raises(KeyError):
            getattr(tw.Group(transport), name)(*arguments)
        assert transport.method_calls[0] == mock.call.for_place(x.device)


@pytest.mark.parametrize(
    ("config", "from_the_gpu"),
    [("cpu:gloo,cuda:nccl", True), ("cpu:gloo,cuda:gloo", False), ("cpu:mpi,cuda:mpi", False)],
)
def test_the_backend_follows_the_buffer(config, from_the_gpu):
    with fake_group(config) as group:
        transport = open_transport(group, None)
    assert not transport.for_place(torch.device("cpu")).reaches_devices
    on_gpu = transport.for_place(torch.device("cuda", 0))
    assert on_gpu.reaches_devices == from_the_gpu
    on_gpu.gather(b"control")
    assert group.send.call_args.args[0][0].is_cpu


def test_a_mean_takes_the_gpus_backend_only_if_all_ranks_have_tensors_there():
    def run(rank):
        group, x = tw.Group.torch(), torch.full((500,), 2.0 * rank)  # too many for a frame
        beside = StagedTransport(dist.group.WORLD, None, "cpu", group.transport)
        group.transport.beside["cpu"] = beside
        with mock.patch.object(beside, "launch", wraps=beside.launch) as launch:
            assert group.mean(x.numpy() if rank else x).tolist() == [1] * 500
            assert not launch.called
            with ThreadPoolExecutor(1) as other_thread:
                assert other_thread.submit(group.mean, x).result().tolist() == [1] * 500
            assert not launch.called
            assert group.mean(x).tolist() == [1] * 500
            assert launch.called

    run_ranks(run, 2)


def test_a_group_that_cannot_send_is_refused():
    with fake_group("cuda:gloo") as group, pytest.raises(ValueError, match="backend for the CPU"):
        tw.Group.torch(group)


def test_tags_stay_within_what_mpi_promises():
    with fake_group("cpu:mpi,cuda:mpi") as group:
        for _ in range(3000):
            transport = open_transport(group, None)
        transport.gather(b"control")
    assert 0 < group.send.call_args.args[2] <= 32767


@pytest.mark.parametrize(("timeout", "seconds"), [(None, 77), (5, 5)])
def test_the_host_waits_for_nccl_no_longer_than_the_groups_timeout(timeout, seconds):
    with fake_group("cpu:nccl") as group:
        transport = StagedTransport(group, timeout, "cpu").for_place(torch.device("cpu"))
    group._get_backend().options._timeout = timedelta(seconds=77)
    wait = all_gather_of(group).return_value.wait
    wait.side_effect = RuntimeError("timed out")
    with pytest.raises(tw.PeerError, match="rank 1 died, left or did not answer"):
        transport.gather(b"control")
    wait.assert_called_once_with(timedelta(seconds=seconds))
    assert not group.send.called


@pytest.mark.parametrize("size", [9, 64, 65, 130])
def test_a_relayed_gather_reaches_all_ranks_in_few_messages(size):
    relays = [relay.Relay(rank, size, rank.to_bytes(3)) for rank in range(size)]
    sent = 0
    for everyones in zip(*(each.rounds() for each in relays), strict=True):
        for rank, (sends, _) in enumerate(everyones):
            for peer, message in sends.items():
                everyones[peer][1][rank][:] = message
        sent += len(everyones[0][0])
    assert sent <= 7 * math.log(size, 8) + 1
    for each in relays:
        assert each.joined() == b"".join(rank.to_bytes(3) for rank in range(size))


def test_news_of_a_lost_rank_is_relayed_to_those_that_never_talk_to_it(tmp_path):
    def run(rank):
        relay.FAN_OUT = 2
        group = tw.Group.torch()
        assert group.sum(10**rank) == 111_111
        (tmp_path / f"rank {rank} has its sum").touch()
        if rank == 1:
            while len(list(tmp_path.iterdir())) < 6:
                time.sleep(0.02)
            os._exit(0)
        began = time.monotonic()
        with pytest.raises(tw.PeerError, match="rank 1 died"):
            group.sum(1)
        return time.monotonic() - began

    seconds = run_ranks(run, 6, raising=False)
    assert isinstance(seconds.pop(1), RankDied)
    assert max(seconds) < PATIENCE / 2
