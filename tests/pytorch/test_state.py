"""Residuals and momentum in the hook, against the formulas that define them."""

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from support import ddp
from support.ranks import run_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw


class Given(nn.Module):
    """Has the gradients that it is given, produced in the order given."""

    def __init__(self, *shapes):
        super().__init__()
        self.parts = nn.ParameterList(torch.ones(shape) for shape in shapes)

    def forward(self, gradients):
        return sum((self.parts[i] * gradient).sum() for i, gradient in gradients.items())


def noise(*key, shape=(40, 50)):
    return torch.from_numpy(np.random.default_rng(key).standard_normal(shape, np.float32))


def owed(hook, tensor, size):
    """What all ranks together still owe the mean gradient of a tensor, times the rate."""
    total = torch.zeros(2000)
    for role, share in ("residual", 1 / size), ("reply residual", 1):
        for entry in hook.state_dict()["carried"][role]:
            if entry["tensor"] == tensor:
                values = entry["values"] * entry["unit"] * share
                total[entry["position"] : entry["position"] + len(values)] += values
    torch.distributed.all_reduce(total)
    return total.view(40, 50)


@pytest.mark.parametrize("codec", [ddp.STATEFUL, "topk:k=0.05,ef=vanilla"])
def test_nothing_is_lost_or_applied_twice(codec):
    """Through a bucket rebuild, changing rates, and a branch idle on one rank and then on all."""
    rates = [0.5, 0.25, 0.0, 0.0, 1.0, 0.1, 0.1, 0.3]

    def used(step, rank):
        return [2, 0] if step in (5, 6) or (step == 4 and rank == 0) else [2, 0, 1]

    def check(rank, find_unused):
        module = Given((40, 50), (40, 50), (40, 50))
        model = DistributedDataParallel(
            module, bucket_cap_mb=0.005, find_unused_parameters=find_unused
        )
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        hook = tw.register(model, codec, optimizer=optimizer)
        exact = torch.ones(3, 40, 50)
        for step, rate in enumerate(rates if find_unused else rates[:4]):
            optimizer.param_groups[0]["lr"] = rate
            optimizer.zero_grad()
            before = module.parts[1].detach().clone()
            model({i: noise(step, rank, i) for i in used(step, rank)}).backward()
            optimizer.step()
            assert torch.equal(module.parts[1], before) == (step in (2, 3, 5, 6))
            for other in range(3):
                for i in used(step, other):
                    exact[i] -= rate * noise(step, other, i) / 3
            for i, part in enumerate(module.parts):
                torch.testing.assert_close(part - owed(hook, i, 3), exact[i], atol=1e-5, rtol=0)

    run_ranks(lambda rank: [check(rank, False), check(rank, True)], 3)


def test_rows_that_no_rank_uses_do_not_move_under_adam():
    def check(rank):
        codecs = ["onebit", "onebit:scaled=false", "dither:1", "topk:k=0.9", "randomk:k=0.5"]
        for codec in *codecs, *ddp.BOTH_KINDS, "lowrank:rank=1":
            torch.manual_seed(0)
            model, _ = ddp.hooked(nn.Embedding(3000, 5), codec)
            before = model.module.weight.detach().clone()
            ids = lambda step: torch.arange(rank + step, 1000, 7) * 3  # noqa: E731
            ddp.train(model, torch.optim.Adam(model.parameters()), range(5), ids)
            moved = (model.module.weight != before).any(dim=1)
            assert moved[::3].sum() > 500, codec
            assert not moved[1::3].any(), codec
            assert not moved[2::3].any(), codec

    run_ranks(check, 3)


def test_momentum_and_weight_decay_follow_byteps():
    def sign(x):
        return torch.where(x < 0, -1.0, 1.0)

    def check(rank):
        module = Given((40, 50), (10,))
        model = DistributedDataParallel(module)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.05)
        tw.register(model, {"compressor": "onebit", "momentum": "nesterov"}, optimizer=optimizer)
        large, small = torch.ones(40, 50), torch.ones(10)
        momenta, small_momentum, kept = torch.zeros(3, 40, 50), 0, 0
        for step in range(4):
            given = torch.stack([noise(step, other) for other in range(3)])
            optimizer.zero_grad()
            model({0: given[rank], 1: given[rank, 0, :10]}).backward()
            optimizer.step()

            momenta = 0.9 * momenta + given
            vote = sign(sign(given + 0.9 * momenta).sum(0))
            kept = 0.9 * kept + 0.05 * large
            large -= 0.1 * (vote + 0.05 * large + 0.9 * kept)
            mean = given[:, 0, :10].mean(0)
            small_momentum = 0.9 * small_momentum + mean
            small -= 0.1 * (mean + 0.9 * small_momentum + 0.05 * small)
            torch.testing.assert_close([part.detach() for part in module.parts], [large, small])

    run_ranks(check, 3)


def test_momentum_is_never_applied_twice():
    def check(rank):
        codec, model = tw.Nesterov(tw.OneBit(), 0.9), DistributedDataParallel(ddp.mlp())
        with pytest.raises(ValueError, match="needs optimizer="):
            tw.register(model, codec)
        sgd = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for optimizer in sgd, torch.optim.AdamW(model.parameters()):
            with pytest.raises(ValueError, match="applied twice"):
                tw.register(model, codec, optimizer=optimizer)
        sgd.param_groups[0]["momentum"] = 0
        tw.register(model, codec, optimizer=sgd)
        torch.optim.lr_scheduler.OneCycleLR(sgd, 0.1, total_steps=9)  # switches momentum on
        with pytest.raises(ValueError, match="applied twice"):
            ddp.train(model, sgd, range(1))

    run_ranks(check, 2)


def test_parameters_outside_the_model_keep_their_momentum():
    def check(rank):
        outside, codec = nn.Parameter(torch.ones(3)), tw.Nesterov(tw.OneBit())
        model = DistributedDataParallel(ddp.mlp())
        groups = [{"params": model.parameters()}, {"params": [outside]}]
        optimizer = torch.optim.SGD(groups, 0.1, momentum=0.9)
        tw.register(model, codec, optimizer=optimizer)
        ddp.train(model, optimizer, range(1))
        assert [group["momentum"] for group in optimizer.param_groups] == [0, 0.9]

        models = [DistributedDataParallel(ddp.mlp()) for _ in range(2)]
        optimizer = torch.optim.SGD(nn.ModuleList(models).parameters(), 0.1, momentum=0.9)
        for model in models:
            tw.register(model, codec, optimizer=optimizer)
        ddp.train(models[0], optimizer, range(1))
        assert optimizer.param_groups[0]["momentum"] == 0

        model = DistributedDataParallel(ddp.mlp())
        optimizer = torch.optim.SGD([*model.parameters(), outside], 0.1, momentum=0.9)
        tw.register(model, codec, optimizer=optimizer)
        with pytest.raises(ValueError, match="parameter group of their own"):
            ddp.train(model, optimizer, range(1))

    run_ranks(check, 2)


def test_momentum_on_accumulated_or_discarded_means_is_refused():
    def check(rank):
        model = DistributedDataParallel(ddp.mlp())
        optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=True)
        hook = tw.register(model, "onebit:momentum=0.9", optimizer=optimizer)
        ddp.train(model, optimizer, range(2))
        (ddp.loss_of(model(ddp.batch(2))) * torch.inf).backward()  # a skipped step
        with model.join():
            ddp.train(model, optimizer, range(1 + 3 * rank))
        with model.no_sync():
            ddp.loss_of(model(ddp.batch(0))).backward()
        ddp.loss_of(model(ddp.batch(0))).backward()
        torch.optim.SGD(ddp.mlp().parameters(), 0.1).step()  # another model's
        before = ddp.carried(hook)
        with pytest.raises(ValueError, match="no_sync"):
            ddp.loss_of(model(ddp.batch(1))).backward()
        assert torch.equal(ddp.carried(hook), before)

    run_ranks(check, 2)


def test_a_checkpoint_keeps_the_momentum_that_the_hook_took():
    def check(rank):
        model = DistributedDataParallel(ddp.mlp())
        damped = torch.optim.SGD(model.parameters(), 0.1, momentum=0.8, dampening=0.5)
        with pytest.raises(ValueError, match="no dampening"):
            tw.register(model, "onebit:momentum=nesterov", optimizer=damped)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.8)
        tw.register(model, "onebit:momentum=nesterov", optimizer=optimizer)
        ddp.train(model, optimizer, range(1))
        without_hook = torch.optim.SGD(ddp.mlp().parameters(), 0.1)
        without_hook.load_state_dict(optimizer.state_dict())
        assert [each.param_groups[0]["momentum"] for each in (optimizer, without_hook)] == [0, 0.8]

    run_ranks(check, 2)


def decaying(sign=1):
    """Trains to the same weights whether it minimises a loss or maximises its negative."""
    model = DistributedDataParallel(Given((40, 50)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.05, maximize=sign < 0)
    hook = tw.register(model, "onebit:momentum=0.9", optimizer=optimizer)
    for step in range(3):
        optimizer.zero_grad()
        model({0: sign * noise(step, torch.distributed.get_rank())}).backward()
        optimizer.step()
    return model, hook


def test_weight_decay_shrinks_weights_under_maximize():
    def check(rank):
        torch.testing.assert_close(ddp.weights(decaying(-1)[0]), ddp.weights(decaying()[0]))

    run_ranks(check, 2)


def test_ranks_stay_equal_after_all_load_the_state_of_one():
    def check(rank):
        model, hook = decaying()
        saved = [hook.state_dict()]
        torch.distributed.broadcast_object_list(saved)
        hook.load_state_dict(saved[0], strict=False)
        model.zero_grad()
        model({0: noise(9, rank)}).backward()
        ddp.assert_same_on_all_ranks(ddp.gradients(model))
        return saved[0]

    def alone():
        optimizer = torch.optim.SGD((model := Given((40, 50))).parameters(), 0.1)
        hook = tw.register(model, "onebit:momentum=0.9", optimizer=optimizer)
        hook.load_state_dict(state, strict=False)
        return hook.stats()["steps"]

    state = run_ranks(check, 2)[0]
    assert alone() == 3


def test_a_parameter_frozen_between_wrapping_and_register():
    def check(rank):
        for codec in ddp.BOTH_KINDS:
            model = DistributedDataParallel(ddp.mlp(), find_unused_parameters=True)
            frozen = model.module[0].weight.requires_grad_(False)
            optimizer, before = torch.optim.SGD(model.parameters(), 0.1), frozen.clone()
            tw.register(model, codec, optimizer=optimizer)
            ddp.train(model, optimizer, range(2))
            assert torch.equal(frozen, before)
            frozen.requires_grad_(True)
            ddp.train(model, optimizer, range(2))
            assert not torch.equal(frozen, before)
            ddp.assert_same_on_all_ranks(ddp.weights(model))

    run_ranks(check, 2)


def test_parameters_that_ddp_does_not_know():
    def check(rank):
        module = ddp.mlp()
        module[0].own = nn.Parameter(torch.zeros(3 + 100_000 * rank))
        ignoring = {"_ddp_params_and_buffers_to_ignore": property(lambda _: ["0.own"])}
        module.__class__ = type("Ignoring", (nn.Sequential,), ignoring)
        model, _ = ddp.hooked(module, ddp.STATEFUL)
        ddp.train(model, torch.optim.SGD(model.parameters(), 0.1), range(2))
        ddp.assert_same_on_all_ranks(ddp.gradients(model))

        model = DistributedDataParallel(ddp.mlp())
        model.module[0].bias = nn.Parameter(torch.zeros(96))
        with pytest.raises(ValueError, match="replaced after"):
            tw.register(model)

    run_ranks(check, 2)


def test_a_checkpoint_that_drops_the_residuals_is_refused(tmp_path):
    def resumed(codec, folder):
        model, hook = ddp.hooked(ddp.mlp(), codec)
        ddp.train(model, torch.optim.SGD(model.parameters(), 0.1), range(2))
        checkpoint.save({"hook": hook}, checkpoint_id=folder)
        _, hook = ddp.hooked(ddp.mlp(), codec)
        checkpoint.load({"hook": hook}, checkpoint_id=folder)
        return hook

    def check(rank):
        assert resumed(None, tmp_path / "stateless").stats()["steps"] == 2
        with pytest.raises(ValueError, match="lost its residuals"):
            resumed(ddp.STATEFUL, tmp_path / "stateful")

    run_ranks(check, 2)


def test_feedback_survives_a_schedule_that_restarts_from_near_zero():
    def train(rank):
        def final_loss(codec):
            model = DistributedDataParallel(ddp.mlp(40, 64, 40)[:-1])
            optimizer = torch.optim.SGD(model.parameters(), 0.3, momentum=0.9, nesterov=True)
            schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 40)
            tw.register(model, codec, optimizer=optimizer)
            for step in range(120):
                optimizer.zero_grad()
                inputs = ddp.batch(step)
                (loss := (model(inputs) - inputs.roll(1, 1).relu()).square().mean()).backward()
                optimizer.step()
                schedule.step()
            return loss.item()

        plain = final_loss("none")
        for codec in tw.LowRank(4), tw.ErrorFeedback(tw.Rotated(1)):
            assert final_loss(codec) < 1.15 * plain

    run_ranks(train, 2)
