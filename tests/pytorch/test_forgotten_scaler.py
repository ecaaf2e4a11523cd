"""A codec with state must be told of the GradScaler that scales its gradients."""

import itertools

import pytest
import torch
from support import ddp
from support.ranks import run_ranks
from torch.amp import GradScaler
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw


def job(codec=ddp.STATEFUL, wrap=DistributedDataParallel, fused=False, names=False, **options):
    model = wrap(ddp.mlp(40, 40))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=fused)
    tw.register(model, codec, optimizer=optimizer if names else None, **options)
    return model, optimizer


def by_hand(scaler, optimizer):
    scaler.unscale_(optimizer)
    optimizer.step()


def take_step(model, optimizer, scaler, apply=lambda scaler, optimizer: scaler.step(optimizer)):
    optimizer.zero_grad()
    scaler.scale(ddp.loss_of(model(ddp.batch(0)))).backward()
    apply(scaler, optimizer)
    scaler.update()


def assert_refused(model, *arguments):
    before = [each.detach().clone() for each in model.parameters()]
    with pytest.raises(ValueError, match="scaler="):
        take_step(model, *arguments)
    assert all(map(torch.equal, before, model.parameters()))


def test_a_forgotten_scaler_is_refused_before_any_weight_moves():
    def check(rank):
        for fused, names in itertools.product((False, True), repeat=2):
            assert_refused(*job(fused=fused, names=names), GradScaler("cpu"))
        assert_refused(*job(), GradScaler("cpu"), by_hand)
        assert_refused(*job(), GradScaler("cpu", init_scale=torch.inf))  # a skipped step
        assert_refused(*job(wrap=fully_shard), GradScaler("cpu"))

        model, optimizer = job()
        take_step(model, optimizer, GradScaler("cpu", enabled=False))

        class Inheriting(GradScaler):
            pass

        class Rewritten(Inheriting):
            def step(self, optimizer):
                optimizer.step()

        for kind in Inheriting, Rewritten:  # both are newer than the hook and its first step
            assert_refused(model, optimizer, kind("cpu"))

    run_ranks(check, 2)


def test_scalers_that_do_no_harm_pass():
    def check(rank):
        scaler, unscaled = GradScaler("cpu"), job()
        others = job(None), job(scaler=False), job(scaler=scaler)
        for other in others:
            ddp.train(*unscaled, range(1))
            ddp.loss_of(unscaled[0](ddp.batch(0))).backward()
            take_step(*other, scaler)
            unscaled[1].step()
        # The same weights under a new wrapper, while the old one still lives.
        model = DistributedDataParallel(unscaled[0].module)
        unscaled[0]._remove_autograd_hooks()
        tw.register(model, ddp.STATEFUL, scaler=scaler)
        take_step(model, unscaled[1], scaler)

    run_ranks(check, 2)


def test_a_scaler_is_noticed_where_the_optimizer_holds_copies_of_the_weights():
    def check(rank):
        (model, _), copy = job(), torch.zeros(3, requires_grad=True)

        def step_the_copy(scaler, optimizer):
            copy.grad = torch.ones(3)
            scaler.step(optimizer)

        arguments = model, torch.optim.SGD([copy], 0.1), GradScaler("cpu"), step_the_copy
        take_step(*arguments)
        assert_refused(*arguments)

    run_ranks(check, 2)
