"""Trickle between real processes. Unless a test says otherwise, each rank is a machine."""

import copy
import gc
import io
import os
import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import ddp, frameworks
from support.nccl_jobs import on_machines
from support.ranks import as_nccl, run_ranks
from support.trickle_jobs import THIN, start
from torch import nn
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw
from thinwire.collectives.trickle.pace import Pacer


def everyones(tensor):
    dist.all_gather(
        theirs := [torch.empty_like(tensor) for _ in range(dist.get_world_size())], tensor
    )
    return theirs


def held_out(model):
    with torch.no_grad():
        return ddp.loss_of(model(ddp.batch(9999, 0))).item()


@pytest.mark.parametrize("size", [2, 3])
def test_it_learns_within_its_budget_and_sync_leaves_equal_weights(size):
    def train(rank):
        for codec in (THIN, tw.Trickle(bits=5 * (size - 1), every=1), "trickle"):
            model, optimizer, hook = start(codec, static_graph=codec == THIN)
            first = held_out(model)
            ddp.train(model, optimizer, range(120))
            assert not torch.equal(*everyones(ddp.weights(model))[:2])
            unsynced = held_out(model)
            hook.sync()
            ddp.assert_same_on_all_ranks(synced := ddp.weights(model))
            assert max(unsynced, held_out(model)) < first / 20
            hook.sync()
            assert torch.equal(ddp.weights(model), synced)
            stats = hook.stats()
            assert stats["steps"] == 120
            assert len({*map(repr, hook.everyones([stats["bits"], stats["every"]]))}) == 1
            if codec == THIN:
                assert 0.14 < 8 * stats["bytes_sent"] / len(synced) / 120 < 0.165
                assert stats["bytes_plain"] > 200 * stats["bytes_sent"]

    run_ranks(train, size)


def on_a_steady_link(pacer, timings, observe=Pacer.observe):
    """With what was measured made steady, as a busy machine would choose thinner messages."""
    steady = timings.copy()
    for name, seconds in ("transfer", 2e-4), ("step", 2e-3), ("work", 1e-4), ("latency", 1e-4):
        steady[name] = seconds * (timings[name] > 0)
    observe(pacer, steady)


def test_sync_loses_no_progress_however_early_or_often_it_comes():
    def train(rank):
        def losses(codec, steps, period):
            torch.manual_seed(0)
            model, optimizer, hook = start(codec, nn.Linear(128, 128))
            optimizer.param_groups[0]["lr"], generator = 0.01, torch.Generator().manual_seed(rank)

            def loss():
                inputs = torch.randn(256, 128, generator=generator)
                return (model(inputs) - inputs).square().mean()

            for step in range(1, steps + 1):
                optimizer.zero_grad()
                (last := loss()).backward()
                optimizer.step()
                if step % period == 0:
                    hook.sync()
            if rank == 0:  # alone, and without `no_grad`
                loss()
            dist.barrier()
            return last.item(), loss().item(), hook._replica.pacer._samples

        for steps in (8, 60):
            before, after, _ = losses(tw.Trickle(0.03, 2), steps, steps)
            assert after < before + 0.1  # of 1.3 at the start
        for period in (1, 4, 20):
            assert losses(THIN, 160, period)[1] < 0.05
        for codec in ("trickle", tw.Trickle(overlap=False)):
            with mock.patch.object(Pacer, "observe", on_a_steady_link):
                *_, loss, timings = losses(codec, 160, 20)
            assert loss < 0.1
            assert len(timings) == 3

    run_ranks(train, 2)


def test_diloco_is_a_setting():
    def train(rank):
        diloco = tw.Trickle(bits=32, every=4, gain=0.7, momentum=0.9, overlap=False)
        model, optimizer, hook = start(diloco)
        ddp.train(model, optimizer, range(12))
        hook.sync()

        replica, shared = ddp.mlp(), ddp.mlp()
        inner = torch.optim.Adam(replica.parameters(), 3e-3)
        outer = torch.optim.SGD(shared.parameters(), 0.7, 0.9, nesterov=True)
        for first in range(0, 12, 4):
            ddp.train(replica, inner, range(first, first + 4))
            for point, own in zip(shared.parameters(), replica.parameters(), strict=True):
                point.grad = (point - own).detach() / 2
                dist.all_reduce(point.grad)
            outer.step()
            replica.load_state_dict(shared.state_dict())
        torch.testing.assert_close(ddp.weights(model), ddp.weights(shared), rtol=0, atol=1e-5)

    run_ranks(train, 2)


class Odd(nn.Module):
    """With statistics, idle rows, a masked weight, an unused layer and a frozen one."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.norm = nn.Embedding(300, 40, sparse=True), nn.BatchNorm1d(40)
        self.layers, self.unused = ddp.mlp(40, 64, 30), nn.Linear(50, 50)
        self.frozen = nn.Linear(40, 40).requires_grad_(False)
        self.register_buffer("mask", torch.rand(64, 40) < 0.5)
        self.layers[0].weight.register_hook(lambda gradient: gradient * self.mask)

    def forward(self, inputs):
        rows = self.table(torch.arange(16) + 16 * dist.get_rank())
        return self.layers(self.norm(self.frozen(inputs.to(rows.dtype)) + rows))

    def untouched(self):
        masked = self.layers[0].weight[~self.mask]
        return ddp.flat([self.table.weight[64:], masked, *self.unused.parameters()])


def test_untouched_weights_stay_and_statistics_are_shared_in_every_code_and_dtype():
    def train(rank):
        cases = [(0.1, torch.float32), (1.7, torch.bfloat16), (3, torch.float64), (40, torch.half)]
        for bits, dtype in cases:
            module, codec = Odd().to(dtype), tw.Trickle(bits, 1)
            model, optimizer, hook = start(
                codec, module, torch.optim.SGD, find_unused_parameters=True
            )
            optimizer.param_groups[0]["lr"] = 0.5
            untouched, first = module.untouched(), held_out(module)
            ddp.train(model, optimizer, range(30))
            assert not torch.equal(*everyones(ddp.flat([module.norm.running_mean])))
            hook.sync()
            assert torch.equal(module.untouched(), untouched)
            ddp.assert_same_on_all_ranks(ddp.flat(module.state_dict().values()))
            assert held_out(module) < first / 3

    run_ranks(train, 2)


def test_no_step_waits_for_a_peer_within_the_lag_and_none_goes_past_it(tmp_path):
    def train(rank):
        model, optimizer, hook = start(
            tw.Trickle(0.1, 5), Odd(), torch.optim.SGD, find_unused_parameters=True
        )
        ddp.train(model, optimizer, range(1))
        if rank:  # it has not yet sent its first message
            while not (tmp_path / "9").exists():
                time.sleep(0.01)
            time.sleep(0.5)
            assert not (tmp_path / "10").exists()
        for step in range(1, 12):
            marker = tmp_path / str(step)
            with optimizer.register_step_post_hook(lambda *_, marker=marker: marker.touch()):
                ddp.train(model, optimizer, [step])
        hook.sync()
        ddp.assert_same_on_all_ranks(ddp.weights(model))

    run_ranks(train, 2)


def test_a_nan_on_one_rank_stays_there_and_is_reported_to_all():
    def train(rank):
        model, optimizer, hook = start()
        first = held_out(model)
        ddp.train(model, optimizer, range(5))
        with pytest.warns(UserWarning, match="weights on machine 1 became NaN"):
            ddp.train(model, optimizer, range(60), lambda s: ddp.batch(s) / (rank == 0 or s != 3))
        hook.sync()
        ddp.assert_same_on_all_ranks(ddp.weights(model))
        assert held_out(model) < first / 5

    run_ranks(train, 2)


def test_skipped_steps_accumulation_and_the_users_own_collectives():
    def train(rank):
        (model, optimizer, hook), scaler = start(tw.Trickle(0.3, 1)), torch.amp.GradScaler("cpu")
        first = held_out(model)
        for step in range(40):
            optimizer.zero_grad()
            with model.no_sync():
                scaler.scale(ddp.loss_of(model(ddp.batch(step)))).backward()
            loss = ddp.loss_of(model(ddp.batch(100 + step))) / (rank == 0 or step % 8 > 2)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            dist.barrier()
        hook.sync()
        ddp.assert_same_on_all_ranks(ddp.weights(model))
        assert (scaler.get_scale(), hook.stats()["steps"]) == (2 if rank else 2**16, 40)
        assert held_out(model) < first / 5

    run_ranks(train, 2)


def test_ranks_on_one_machine_average_exactly_and_only_its_first_sends():
    def train(rank):
        on_machines((0, 1, 0))
        model, optimizer, hook = start(gradient_as_bucket_view=True, bucket_cap_mb=0.01)
        ddp.loss_of(model(ddp.batch(0))).backward()
        alone = ddp.mlp()
        ddp.loss_of(
            alone(torch.cat([ddp.batch(0, each) for each in {0: (0, 2), 1: (1,)}[rank % 2]]))
        ).backward()
        assert ddp.relative_error(ddp.gradients(model), ddp.gradients(alone)) < 1e-5
        ddp.train(model, optimizer, range(20))
        first, other, neighbour = everyones(ddp.weights(model))
        assert torch.equal(first, neighbour)
        assert not torch.equal(first, other)
        hook.sync()
        ddp.assert_same_on_all_ranks(ddp.weights(model))
        assert (hook.stats()["bytes_sent"] > 5000) == (rank < 2)

    run_ranks(train, 3)


def test_join_takes_uneven_data_inside_and_between_machines():
    def train(rank):
        on_machines((0, 0, 1))
        model, optimizer, _ = start(module=nn.Sequential(nn.BatchNorm1d(40), ddp.mlp()))
        first = held_out(model.module)
        for steps in [(3, 60, 0), (0, 5, 9), (7, 2, 4)]:
            with model.join(divide_by_initial_world_size=False):
                for step in range(steps[rank]):
                    ddp.train(model, optimizer, [step])
            ddp.assert_same_on_all_ranks(ddp.flat(model.state_dict().values()))
            assert held_out(model.module) < first / 3
        with (
            pytest.raises(ValueError, match="leave out throw_on_early_termination"),
            model.join(throw_on_early_termination=True),
        ):
            model(ddp.batch(0))

    run_ranks(train, 3)


def stored(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_runs_repeat_and_resume_bit_for_bit():
    def train(rank):
        on_machines((0, 0, 1))
        diloco = tw.Trickle(1, 3, momentum=0.5, overlap=False)
        cases = [(THIN, 5), (THIN, 6), (THIN, 7), (THIN, 8), (tw.Trickle(2.5, 1), 4), (diloco, 7)]
        for codec, stop in cases:
            model, optimizer, hook = parts = start(codec)
            ddp.train(model, optimizer, range(stop))
            {7: hook.sync, 8: hook.show_shared_point}.get(stop, hook.stats)()
            states = stored([each.state_dict() for each in parts])
            ddp.train(model, optimizer, range(stop, 12))
            hook.sync()
            unbroken = ddp.weights(model)
            for is_new in (True, False):  # a new run, and one that goes back
                model, optimizer, hook = parts = start(codec) if is_new else parts
                for each, state in zip(parts, stored(states), strict=True):
                    each.load_state_dict(state)
                ddp.train(model, optimizer, range(stop, 12))
                hook.sync()
                assert torch.equal(ddp.weights(model), unbroken)
                assert hook.stats()["steps"] == 12
                ddp.train(model, optimizer, range(5))

    run_ranks(train, 3)


def test_machines_that_rest_on_different_checkpoints_are_refused():
    def train(rank):
        model, optimizer, hook = start()
        states = [stored(hook.state_dict())]
        for _ in range(2):
            ddp.train(model, optimizer, range(2))
            hook.sync()
            states.append(stored(hook.state_dict()))
        for behind in states[:2]:  # rank 0's weights would replace the newest
            model, optimizer, hook = start()
            hook.load_state_dict(states[2] if rank else behind)
            with pytest.raises(tw.PeerError, match="on all ranks or on none"):
                ddp.train(model, optimizer, range(1))

    run_ranks(train, 2)


def test_states_and_weights_that_do_not_fit_are_refused():
    def train(rank):
        model, optimizer, hook = start()
        early = stored(model.state_dict())
        ddp.train(model, optimizer, range(5))
        state, own = hook.state_dict(), stored(model.state_dict())
        for key, value in [("point", []), ("pace", [0, 1]), ("own", 5), ("counts", None)]:
            broken = copy.deepcopy(state)
            broken["choices"][0]["trickle"]["running"][key] = value
            with pytest.raises(ValueError, match="Trickle's state is"):
                hook.load_state_dict(broken)

        model.module[0].load_state_dict(ddp.mlp()[0].state_dict())
        with pytest.raises(RuntimeError, match=r"call hook\.sync\(\) before loading"):
            model(ddp.batch(0))
        model.load_state_dict(own)  # as after evaluating a moving average
        ddp.train(model, optimizer, range(3))
        hook.sync()
        model.load_state_dict(early)
        hook.sync()
        assert torch.equal(ddp.weights(model), ddp.weights(ddp.mlp()))

        if rank:
            hook.load_state_dict(state)
        with pytest.raises(tw.PeerError, match="on all ranks or on none"):
            hook.sync()
        with pytest.raises(ValueError, match="whole optimizer"):
            start(
                optimizer=lambda weights, lr: ZeroRedundancyOptimizer(
                    weights, torch.optim.SGD, lr=lr
                )
            )
        other = DistributedDataParallel(ddp.mlp())
        tw.register(other, THIN)
        unnamed = ZeroRedundancyOptimizer(other.parameters(), torch.optim.SGD)
        with pytest.raises(ValueError, match="whole optimizer"):
            ddp.train(other, unnamed, range(1))
        with pytest.raises(ValueError, match="already has a communication hook"):
            tw.register(model, "trickle")
        with pytest.raises(tw.PeerError, match="disagree on codec: trickle:every=1 on rank 0"):
            start(tw.Trickle(every=1 + rank))

        model, optimizer, hook = start(
            module=Odd(), find_unused_parameters=True, optimizer=torch.optim.SGD
        )
        model.module.frozen.requires_grad_()
        with pytest.raises(RuntimeError, match=r"frozen\.weight was frozen"):
            ddp.train(model, optimizer, range(3))

    run_ranks(train, 2)


def test_unequal_starts_are_repaired_by_sending_only_what_differs():
    def train(rank):
        on_machines((0, 1, 1))
        dist.new_group([1])  # after which ranks have made unequally many
        module = Odd()
        module.frozen.weight.data += rank == 2
        module.norm.num_batches_tracked += rank
        *_, hook = start(module=module, init_sync=False)
        assert torch.equal(
            ddp.flat(module.state_dict().values()), ddp.flat(Odd().state_dict().values())
        )
        assert hook.stats()["bytes_sent"] == (6400 + 8 if rank == 0 else 0)

    run_ranks(train, 3)


def test_copies_are_plain_models_and_a_dropped_model_is_freed():
    def train(rank):
        model, optimizer, hook = start()
        ddp.train(model, optimizer, range(5))
        copied = copy.deepcopy(model)
        torch.save(model.module, io.BytesIO())
        assert copy.deepcopy(hook).stats()["steps"] == 5
        with pytest.warns(UserWarning, match="is a copy"):
            ddp.loss_of(copied(ddp.batch(0))).backward()
        ddp.assert_same_on_all_ranks(ddp.gradients(copied))
        ddp.train(torch.compile(model, backend="eager"), optimizer, range(5))
        hook.sync()
        assert hook.stats()["steps"] == 10
        torch.compiler.reset()
        weight = weakref.ref(model.module[0].weight)
        del model, optimizer, hook
        gc.collect()
        gc.collect()
        assert weight() is None

    run_ranks(train, 2)


def test_every_way_into_a_model_counts_its_steps():
    def train(rank):
        def check(model, forward):
            optimizer, hook = torch.optim.Adam(model.parameters()), tw.register(model, THIN)
            ddp.train(forward, optimizer, range(5))
            assert hook.stats()["steps"] == 5
            assert hook.stats()["traffic"]["exchanges"]["sent"] > 0
            hook.sync()

        check(model := DistributedDataParallel(ddp.mlp()), model.forward)
        mesh = dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicas", "shards"))
        model = fully_shard(ddp.mlp(), mesh=mesh)
        model.loss = model.forward
        register_fsdp_forward_method(model, "loss")
        check(model, model.loss)

    run_ranks(train, 2)


def test_waves_and_nccl_change_no_bit():
    def train(rank):
        def result():
            module = nn.Sequential(
                ddp.mlp(40, 700, 400), nn.Unflatten(1, (16, 5, 5)), nn.Conv2d(16, 4, 3)
            )
            model, optimizer, hook = start(module=module.to(memory_format=torch.channels_last))
            ddp.train(model, optimizer, range(7))
            hook.sync()
            return ddp.weights(model)

        on_machines((0, 0, 1))
        expected = result()
        with as_nccl(), mock.patch("thinwire.collectives.trickle.shared_point._HOST_WAVE", 1):
            assert torch.equal(result(), expected)

    run_ranks(train, 3)


def test_a_dead_peer_is_an_error():
    def train(rank):
        model, optimizer, _ = start()
        ddp.train(model, optimizer, range(3))
        if rank:
            os._exit(1)
        ddp.train(model, optimizer, range(10))

    assert isinstance(run_ranks(train, 2, raising=False)[0], tw.PeerError)


def test_hsdp():
    def sharded(*shape):
        mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards"))
        model = ddp.mlp(40, 97, 1)
        for module in (model[0], model):
            fully_shard(module, mesh=mesh)
        return model, torch.optim.Adam(model.parameters(), 3e-3)

    def train(rank):
        on_machines((0, 0, 1, 1))
        for shape in [(2, 2), (4, 1)]:
            model, optimizer = sharded(*shape)
            hook, first = tw.register(model, THIN, optimizer=optimizer), held_out(model)
            model.set_requires_gradient_sync(False)
            ddp.loss_of(model(ddp.batch(0))).backward()
            model.set_requires_gradient_sync(True)
            ddp.loss_of(model(ddp.batch(1))).backward()
            alone, home = ddp.mlp(40, 97, 1), (rank // 2 * 2, rank // 2 * 2 + 1)
            for step in range(2):
                ddp.loss_of(alone(torch.cat([ddp.batch(step, each) for each in home]))).backward()
            gradients = ddp.flat(each.grad.full_tensor() for each in model.parameters())
            assert ddp.relative_error(gradients, ddp.gradients(alone)) < 1e-5

            ddp.train(model, optimizer, range(50))
            state, weights = stored(hook.state_dict()), everyones(frameworks.weights(model))
            assert torch.equal(weights[0], weights[1])
            assert not torch.equal(weights[0], weights[2])
            hook.load_state_dict(state)
            held_out(model)  # which leaves whole parameters in the root
            hook.sync()
            ddp.assert_same_on_all_ranks(frameworks.weights(model).double())
            assert len({*hook.everyones(held_out(model))}) == 1
            assert held_out(model) < first / 3
            assert hook.stats()["steps"] == 51
            with pytest.raises(ValueError, match="registered already"):
                tw.register(model)
        with pytest.raises(ValueError, match="a whole replica on each machine"):
            tw.register(sharded(1, 4)[0], "trickle")
        (model := sharded(2, 2)[0])[0].set_gradient_divide_factor(4.0)
        with pytest.raises(ValueError, match="set_gradient_divide_factor after register"):
            tw.register(model, "trickle")

    run_ranks(train, 4)
