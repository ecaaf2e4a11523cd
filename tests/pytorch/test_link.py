"""All that crosses the link besides gradients: the start, buffers, unused parameters and waits."""

import copy
import gc
import logging
import os
import sys
import threading
import time
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import ddp
from support.ranks import as_nccl, run_ranks
from support.traffic import counted_round_trips
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw
from thinwire.collectives import lookout
from thinwire.collectives.standing import LONGEST_MESSAGE
from thinwire.pytorch import equalise


def on_machines(fn, machines, *args):
    def run(rank):
        os.environ["THINWIRE_MACHINE"] = str(machines[rank])
        return fn(rank, *args)

    return run_ranks(run, len(machines))


class Branches(nn.Module):
    """Has buffers that change, one that does not, a frozen layer, and layers that go unused."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.frozen = nn.Linear(40, 40).requires_grad_(False)
        self.norm = nn.BatchNorm1d(40)
        self.branches = nn.ModuleList(nn.Linear(40, 40) for _ in range(6))
        self.register_buffer("table", torch.randn(3000, 40).T)
        self.register_buffer("flags", torch.ones(3, dtype=torch.bool))

    def forward(self, inputs, used=range(6)):
        hidden = self.norm(self.frozen(inputs) + self.table[:, 0] * self.flags[0])
        return sum(self.branches[each](hidden) for each in used)


def everything(model):
    return ddp.flat(each for each in model.state_dict().values() if not each.is_sparse)


@pytest.mark.parametrize("route", [mock.MagicMock, as_nccl])
def test_register_sends_each_machine_just_the_tensors_that_differ_there(route):
    def check(rank):
        module = Branches()
        module.own, module._ddp_params_and_buffers_to_ignore = nn.Buffer(torch.ones(1)), ["own"]
        module.odd = nn.Buffer(torch.zeros(5, 2, dtype=torch.complex64)[:1, 0])
        expected, module.own[0] = everything(module), rank
        with torch.no_grad():
            if rank == 1:
                module.branches[0].weight[3, 3] += 1
            if rank == 3:
                module.frozen.weight[0, 0], module.table[-1, -1], module.odd[0] = 1, 1, 1j
            if rank == 4:
                module.flags[2] = False
        with route(), mock.patch.object(equalise, "_BATCH_BYTES", 10_000):
            hook = tw.register(DistributedDataParallel(module, init_sync=False))
        assert module.own.item() == rank
        module.own[0] = 1
        assert torch.equal(everything(module), expected)
        hook.load_state_dict(hook.state_dict())
        assert hook.stats()["bytes_sent"] == (4 * 40 * 3040 + 8 + 3 if rank == 0 else 0)

        module = Branches()
        module.table = module.table[:, : 5 + (rank == 2)]
        with route(), pytest.raises(tw.PeerError, match=r"buffers.*\[40, 6\] on rank 2"):
            tw.register(DistributedDataParallel(module, init_sync=False))

    on_machines(check, "aabbc")


def test_a_buffer_that_is_a_conjugated_view_gets_rank_0s_values():
    def check(rank):
        module = ddp.mlp()
        module.phases = nn.Buffer(torch.full([4], 1j).conj())
        model, _ = ddp.hooked(module)
        module.phases *= rank + 2
        model(ddp.batch(0))
        assert module.phases.resolve_conj().tolist() == [-2j] * 4

    on_machines(check, "ab")


@pytest.mark.parametrize(("machines", "route"), [("abb", mock.MagicMock), ("ab", as_nccl)])
def test_buffers_and_unused_parameters_behave_as_in_plain_ddp(machines, route):
    def run(rank, codec, **options):
        model = DistributedDataParallel(Branches(), find_unused_parameters=True, **options)
        with route():
            hook = codec and tw.register(model, codec)
        module, seen = model.module, []
        for step in range(6):
            model.zero_grad()
            if step == 2:
                with model.no_sync():
                    model(ddp.batch(9), [4 if rank else 0]).sum().backward()
            if step == 3 and rank == 1:
                module.table[0, 0] = 7  # which must be undone
            if step == 4:
                module.flags = torch.zeros(500, dtype=torch.bool)
                module.table[:, 0] += rank + 1
            used = [0] if options.get("static_graph") else [step % 2 + rank]
            ddp.loss_of(model(ddp.batch(step), used)).backward()
            if step == 1:
                with torch.inference_mode():
                    seen.append(model.eval()(ddp.batch(0, 0)).clone())
                model.train()
            seen += [each.grad for each in model.parameters()]
            seen.append(everything(model))
        with model.join(enable=not model.static_graph):  # which plain DDP cannot combine
            for step in range(1 if model.static_graph else 1 + rank):
                model.zero_grad()
                ddp.loss_of(model(ddp.batch(step), used)).backward()
        return [*seen, everything(model)], hook

    def check(rank):
        for options in {"static_graph": True}, {"bucket_cap_mb": 0.005}, {}:
            (plain, _), (ours, hook) = (run(rank, c, **options) for c in (None, "none"))
            torch.testing.assert_close(ours, plain, rtol=1e-5, atol=1e-6)
        buffers = hook.stats()["traffic"]["buffers"]
        assert (buffers["plain"] > 6 * 480_000) == (rank == 0)
        assert (buffers["sent"] < buffers["plain"] / 1.5) == (rank == 0 and route != as_nccl)

        model, _ = ddp.hooked(Branches())
        (twin := copy.deepcopy(model)).module.table[0, 0] = rank
        twin(ddp.batch(0))
        assert twin.module.table[0, 0] == 0

        # The reducer never hears of this, and so sums no map for the step to wait for.
        model, _ = ddp.hooked(ddp.mlp(), "none")
        model.find_unused_parameters = True
        ddp.loss_of(model(ddp.batch(0))).backward()
        ddp.assert_same_on_all_ranks(ddp.gradients(model))

    on_machines(check, machines)


@pytest.mark.parametrize("machines", ["ab", "abc"])
def test_round_trips_do_not_grow_with_buckets_or_unused_parameters(machines):
    def measure(rank):
        found = []
        for codec, has_buffers in (None, False), (None, True), (ddp.LOW_RANK, False):
            options = {"find_unused_parameters": True, "bucket_cap_mb": 0.005}
            model = DistributedDataParallel(Branches(), broadcast_buffers=has_buffers, **options)
            with ddp.with_round_trip(0.05), counted_round_trips() as clock:
                tw.register(model, codec)
                for _ in range(2):  # the first time, to settle
                    with torch.autograd.profiler.profile() as profile:
                        began = clock()
                        for step in range(4):
                            model(ddp.batch(step), [rank]).sum().backward()
            calls = {each.name for each in profile.function_events if "c10d::" in each.name}
            assert calls == {"c10d::send"}  # a receive would outlast the profile, and crash it
            found.append((clock() - began) / 4)
        return found

    owners = len(machines) - 1
    for found in on_machines(measure, machines):
        assert found == [owners / 2, owners / 2 + 0.5, owners]


def test_messages_of_any_length_keep_their_order_where_receives_stand_ready():
    lengths = [1, LONGEST_MESSAGE + 1, LONGEST_MESSAGE, 0, *range(1, 50), 3 * LONGEST_MESSAGE, 7]

    def check(rank):
        group, peer = tw.Group.torch(), 1 - rank
        group.transport.expect_messages(group.machines)
        for _ in range(2):
            inboxes = [np.empty(length, np.uint8) for length in lengths]
            waits = [
                group.transport.start({peer: np.full(len(inbox), i, np.uint8)}, {peer: inbox})
                for i, inbox in enumerate(inboxes)
            ]
            for wait in reversed(waits):
                wait()
            assert all((inbox == i).all() for i, inbox in enumerate(inboxes))
        mostly_zeros = np.zeros(LONGEST_MESSAGE, np.float32)  # a long message that travels short
        mostly_zeros[rank] = 2
        assert group.mean(mostly_zeros).nonzero()[0].tolist() == [0, 1]

    on_machines(check, "ab")


def test_stats_cover_the_whole_run_and_what_zero_and_neighbours_add():
    def check(rank):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        model, hook = ddp.hooked(ddp.mlp(), "rotated:bits=3")
        ddp.train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD), range(2))
        stats, nbytes = hook.stats(), sum(each.nbytes for each in model.parameters())
        # A ring of four leaves each machine once, and two ranks share that link.
        once = pytest.approx(2 * nbytes * 3 / 4 / 2, abs=4)
        assert stats["traffic"]["weights"] == {"sent": once, "plain": once}
        assert stats["traffic"]["exchanges"]["plain"] / 2 == once
        assert 2 < stats["bytes_plain"] / stats["bytes_sent"] < 3
        assert any("init_sync" in each for each in stats["left_out"])
        assert hook.metrics()["thinwire/bytes_sent"] == stats["bytes_sent"]

        _, resumed = ddp.hooked(ddp.mlp(), "rotated:bits=3")
        resumed.load_state_dict(state := hook.state_dict())
        resumed.load_state_dict(resumed.state_dict())
        assert resumed.stats() == stats
        del state["choices"][0]["totals"]  # as in the first release's
        resumed.load_state_dict(state)
        counts = [resumed.stats()[key] for key in ("steps", "counted_steps", "bytes_sent")]
        assert counts == [2, 0, 0]

    on_machines(check, "aabb")


class Listener(logging.Handler):
    def __init__(self):
        super().__init__()
        self.messages = []
        logging.getLogger("thinwire").addHandler(self)

    def emit(self, record):
        self.messages.append(record.getMessage())


def test_costly_settings_are_named_once_where_machines_are_far_apart():
    def run(rank):
        listener = Listener()
        for seconds in 0.001, 0.05:
            with ddp.with_round_trip(seconds):
                model, _ = ddp.hooked(nn.Embedding(10, 4, sparse=True))
            with model.join():
                for _ in range(2):
                    model(torch.tensor([1])).sum().backward()
        return listener.messages

    (sparse, join), others = on_machines(run, "ab")
    assert "takes 50 ms" in sparse
    assert ("sparse=True" in sparse, "join()" in join, others) == (True, True, [])


@pytest.mark.parametrize("place", ["hook", "own collective"])
def test_a_long_wait_names_the_rank_and_goes_on(place, tmp_path):
    def run(rank):
        listener, lookout.PATIENCE = Listener(), 0.3
        model, _ = ddp.hooked(ddp.mlp(), "none")
        for step in range(2):
            ddp.loss_of(model(ddp.batch(step))).backward()
        time.sleep(0.1)  # in which the lookout sees that all earlier waits are over
        lookout._lookout()._longest_answer, listener.messages = 0, []
        listener.addFilter(lambda _: (tmp_path / str(rank)).touch() or True)
        while rank == 1 and not (tmp_path / "0").exists():
            time.sleep(0.02)
        if place == "hook":
            ddp.loss_of(model(ddp.batch(2))).backward()
        else:
            dist.all_reduce(torch.ones(1))
        ddp.assert_same_on_all_ranks(ddp.gradients(model))
        return listener.messages

    assert any("rank 0 has waited" in m and "for rank 1," in m for m in run_ranks(run, 2)[0])


def test_many_short_waits_are_not_one_long_one_and_a_subgroup_names_its_own_ranks():
    def look(rank):
        group, hook = dist.new_group([0, 2]), ddp.hooked(ddp.mlp())[1]
        seen, keys = [], []

        def allreduce(*_):  # stands in for the wait, during which the lookout looks twice
            for _ in range(2):
                frames = {threading.main_thread().ident: sys._getframe(1)}
                with mock.patch.object(sys, "_current_frames", return_value=frames):
                    [(key, call)] = lookout._lookout()._present_waits().items()
                keys.append(key), seen.append(lookout._rank_and_peers(call))

        for _ in range(2 * (rank == 0)):
            with mock.patch.object(dist.ProcessGroup, "allreduce", allreduce):
                dist.all_reduce(torch.ones(1), group=group)
        return seen, keys, hook.stats()["steps"]

    seen, keys, _ = run_ranks(look, 3)[0]
    assert seen == [[0, 2]] * 4
    assert keys[0] == keys[1] != keys[2] == keys[3]


@pytest.mark.parametrize("machines", ["aa", "ab"])
def test_a_script_can_start_over_after_all_ranks_failed_in_mid_step(machines, tmp_path):
    def fail(_):
        raise MemoryError

    def attempt(rank):
        model, _ = ddp.hooked(ddp.mlp(), "none", bucket_cap_mb=0.01)
        ddp.train(model, torch.optim.SGD(model.parameters(), 0.1), range(2))
        dist.barrier()
        while rank == 1 and not (tmp_path / "freed").exists():
            time.sleep(0.02)
        model.module[0].weight.register_hook(fail)
        with pytest.raises(MemoryError):
            ddp.loss_of(model(ddp.batch(0))).backward()

    def run(rank):
        attempt(rank)
        gc.collect()
        (tmp_path / "freed").touch()
        model, _ = ddp.hooked(ddp.mlp(), "none")
        ddp.loss_of(model(ddp.batch(0))).backward()
        ddp.assert_same_on_all_ranks(ddp.gradients(model))

    on_machines(run, machines)
