"""Trickle beside scripts that change the weights themselves."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from support import ddp
from support.nccl_jobs import on_machines
from support.ranks import run_ranks
from support.trickle_jobs import THIN, start
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import fully_shard

import thinwire as tw


def test_bounds_and_masks_that_are_set_after_each_step_hold_in_every_pass_and_after_sync():
    def train(rank):
        on_machines((0, 0, 1))
        for codec in THIN, tw.Trickle(bits=3, every=1), "trickle":
            model, hook = ddp.hooked(ddp.mlp(), codec)
            bounded, masked = model.module[0].weight, model.module[2].weight
            others = [each for each in model.parameters() if each is not bounded]
            optimizers = torch.optim.Adam(others, 3e-3), torch.optim.Adam([bounded], 3e-3)
            mask = torch.arange(masked.numel()).view_as(masked) % 3 > 0

            def constrain(bounded=bounded, masked=masked, mask=mask):
                bounded.data.clamp_(1e-12, 0.05)
                masked.data.mul_(mask)

            def check(*_, bounded=bounded, masked=masked, mask=mask):
                assert torch.equal(bounded, bounded.clamp(1e-12, 0.05))
                assert not masked[~mask].any()

            constrain()
            model.module.register_forward_pre_hook(check)
            for step in range(90):
                model.zero_grad()
                ddp.loss_of(model(ddp.batch(step))).backward()
                for each in optimizers:
                    each.step()
                constrain()
                if step % 29 == 2:
                    hook.sync()
                    ddp.assert_same_on_all_ranks(ddp.weights(model))
                    check()

    run_ranks(train, 3)


def test_a_change_after_sync_costs_no_other_tensor_its_lead():
    def train(rank):
        def resumed(change):
            model, optimizer, hook = start()
            ddp.train(model, optimizer, range(60))
            hook.sync()
            model.module[0].bias.data.add_(change)
            shown = copy.deepcopy(model.module)
            ddp.train(model, torch.optim.SGD(model.parameters(), 0), [0])
            return model.module, shown

        (untouched, _), (changed, shown) = resumed(0), resumed(1)
        assert torch.equal(changed[0].bias, shown[0].bias)
        assert torch.equal(changed[0].weight, untouched[0].weight)
        assert not torch.equal(changed[0].weight, shown[0].weight)

    run_ranks(train, 2)


def test_weights_that_are_written_while_the_point_is_shown_are_kept():
    def train(rank):
        model, optimizer, hook = start(tw.Trickle(0.15, 4))
        ddp.train(model, optimizer, range(9))
        own = copy.deepcopy(model.module)
        for each in model.parameters():
            each.data.zero_()  # as for a moving average
        hook.show_shared_point()
        for each, stored in zip(model.parameters(), own.parameters(), strict=True):
            each.data.copy_(stored)
        model(ddp.batch(0))
        assert torch.equal(ddp.weights(model), ddp.weights(own))

    run_ranks(train, 2)


def test_an_early_sync_gives_about_the_loss_of_the_machines_own_weights():
    def train(rank):
        torch.manual_seed(1)
        teacher = nn.Sequential(nn.Linear(40, 32), nn.Tanh(), nn.Linear(32, 8))
        teacher.requires_grad_(False)

        def loss(model, inputs):
            return (model(inputs) - 4 * teacher(inputs)).square().mean()

        held_out = torch.cat([ddp.batch(-i, 0) for i in range(1, 33)])
        for steps in 60, 80, 160:
            model, optimizer, hook = start(tw.Trickle(0.05, 3), ddp.mlp(40, 64, 64, 8)[:-1])
            for step in range(steps):
                optimizer.zero_grad()
                loss(model, ddp.batch(step)).backward()
                optimizer.step()
            before = loss(model.module, held_out)
            hook.sync()
            assert loss(model.module, held_out) < 1.2 * before

    run_ranks(train, 2)


def test_a_checkpoint_of_a_step_that_one_machine_skipped_resumes_bit_for_bit():
    def train(rank):
        on_machines((0, 0, 1))
        model, optimizer, hook = parts = start()
        ddp.train(model, optimizer, range(5))
        ddp.loss_of(model(ddp.batch(5))).backward()
        if rank < 2:
            optimizer.step()
        states, results = copy.deepcopy([each.state_dict() for each in parts]), []
        for _ in range(2):
            ddp.train(model, optimizer, range(6, 12))
            hook.sync()
            results.append(ddp.weights(model))
            model, optimizer, hook = parts = start()
            for each, state in zip(parts, copy.deepcopy(states), strict=True):
                each.load_state_dict(state)
        assert torch.equal(*results)

    run_ranks(train, 3)


def test_master_weights_are_refused():
    def with_masters(is_flat, direct):
        model, _ = ddp.hooked(ddp.mlp().bfloat16(), THIN)
        own, copied = [*model.parameters()][:direct], [*model.parameters()][direct:]
        flat = nn.utils.parameters_to_vector(copied).detach().float()
        masters = flat.split([each.numel() for each in copied])
        optimizer = torch.optim.SGD([*own, *([flat] if is_flat else masters)])
        for step in range(3):
            ddp.loss_of(model(ddp.batch(step).bfloat16())).backward()
            optimizer.step()
            for each, master in zip(copied, masters, strict=True):
                each.data.copy_(master.view_as(each))

    def train(rank):
        for case in (False, 0), (True, 0), (False, 2):
            with pytest.raises(ValueError, match="trains copies of the weights"):
                with_masters(*case)

    run_ranks(train, 2)


def test_steps_by_hand_beside_an_optimizer_of_a_twin_or_of_the_same_memory_are_not_refused():
    def train(rank):
        for is_twin in True, False:
            flat = nn.utils.parameters_to_vector((module := ddp.mlp()).parameters()).detach()
            nn.utils.vector_to_parameters(flat, module.parameters())  # which become its views
            (model, hook), losses = ddp.hooked(module, THIN), []
            optimizer = torch.optim.SGD(ddp.mlp().parameters() if is_twin else [flat])
            for step in range(30):
                model.zero_grad()
                losses.append(ddp.loss_of(model(ddp.batch(step))))
                losses[-1].backward()
                for each in model.parameters():
                    each.data.sub_(each.grad)
                optimizer.step()
            hook.sync()
            assert losses[-1] < losses[0] / 3

    run_ranks(train, 2)


def test_a_machine_recovers_from_a_nan_that_a_second_optimizer_wrote():
    def train(rank):
        on_machines((0, 1, 1))
        model, _ = ddp.hooked(ddp.mlp(), THIN)
        layers = model.module[:2], model.module[2:]
        optimizers = [torch.optim.SGD(each.parameters()) for each in layers]
        for step in range(12):
            model.zero_grad()
            (loss := ddp.loss_of(model(ddp.batch(step) / (rank != 2 or step != 4)))).backward()
            for each in optimizers:
                each.step()
            assert loss.isfinite() or step in (4, 5)

    def warned(rank):
        with pytest.warns(UserWarning, match="became NaN"):
            train(rank)

    run_ranks(warned, 3)


def test_shards_that_differ_on_showing_the_point_go_on_together():
    def train(rank):
        on_machines((0, 0, 1, 1))
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
        model = fully_shard(ddp.mlp(), mesh=mesh)
        optimizer, hook = torch.optim.Adam(model.parameters()), tw.register(model, THIN)
        hook.watch_for_own_weights()
        for _ in range(2):
            ddp.train(model, optimizer, range(5))
            model[0].bias.data.to_local().mul_(1 + rank % 2)
            hook.show_shared_point()
            assert hook._replica.shows_point == (rank % 2 == 0)
            with torch.no_grad():
                model(ddp.batch(0))
        hook.sync()

    run_ranks(train, 4, timeout=120)


def test_two_models_can_join_only_in_turn_as_each_would_wait_for_the_other():
    def train(rank):
        first, second = (start() for _ in range(2))
        for model, optimizer, _ in first, second:
            with model.join():
                ddp.train(model, optimizer, range(1 + 4 * rank))
        Join([first[0], second[0]])
        with pytest.raises(ValueError, match="put the models in one module"):
            first[0](ddp.batch(0))

    run_ranks(train, 2)


def test_sync_outlives_the_wrapper_which_a_trainer_may_drop():
    def train(rank):
        model, optimizer, hook = start(module=nn.Sequential(nn.BatchNorm1d(40), ddp.mlp()))
        ddp.train(model, optimizer, range(3))
        module, wrapper = model.module, weakref.ref(model)
        del model
        gc.collect()
        assert wrapper() is None
        hook.sync()
        ddp.assert_same_on_all_ranks(ddp.flat(module.state_dict().values()))

    run_ranks(train, 2)


def test_shards_that_were_replaced_are_refused():
    def train(rank):
        mesh = dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicas", "shards"))
        tw.register(model := fully_shard(ddp.mlp(), mesh=mesh), THIN)
        model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
        with pytest.raises(RuntimeError, match="register after load_state_dict"):
            ddp.train(model, torch.optim.SGD(model.parameters()), [0])

    run_ranks(train, 2)
