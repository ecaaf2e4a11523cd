"""Loss scaling."""

import gc

import pytest
import torch
from support import ddp
from support.ranks import run_ranks
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

import thinwire as tw

CODECS = [None, "randomk:k=0.01", "onebit:scaled=false", "topk:k=0.1,ef=vanilla,momentum=0.5"]


def scaled_job(codec, **scaling):
    model = DistributedDataParallel(ddp.mlp(), bucket_cap_mb=0.01)
    optimizer, scaler = (
        torch.optim.SGD(model.parameters(), 0.1),
        torch.amp.GradScaler("cpu", **scaling),
    )
    hook = tw.register(model, codec, scaler=scaler, optimizer=optimizer)

    def take(step, autocast=False):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=autocast):
            loss = ddp.loss_of(model(ddp.batch(step)))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return model, scaler, hook, take


@pytest.mark.parametrize("size", [2, 3])
def test_one_bad_value_on_one_rank_skips_the_step_everywhere(size):
    def check(rank):
        for codec in [*CODECS, ddp.STATEFUL, ddp.LOW_RANK]:
            model, scaler, hook, take = scaled_job(codec, init_scale=1024)
            take(0, autocast=True)
            # The first layer is in the last bucket, so earlier buckets must be taken back.
            for parameter, bad in (model.module[0].weight, "inf"), (model.module[4].bias, "nan"):
                before = ddp.weights(model), ddp.carried(hook), scaler.get_scale()

                def poison(gradient, bad=bad):
                    if rank == 1:
                        return gradient.put(torch.tensor(17), torch.tensor(float(bad)))

                with parameter.register_hook(poison):
                    take(1, autocast=True)
                assert torch.equal(ddp.weights(model), before[0]), codec
                assert torch.equal(ddp.carried(hook), before[1]), codec
                assert scaler.get_scale() == before[2] / 2
                take(2, autocast=True)
                assert ddp.weights(model).isfinite().all()
                assert not torch.equal(ddp.weights(model), before[0])
                ddp.assert_same_on_all_ranks(ddp.weights(model))

    run_ranks(check, size)


def test_a_step_skipped_for_another_models_overflow_leaves_no_trace():
    def train(fused, overflows):
        models = [DistributedDataParallel(ddp.mlp()) for _ in range(2)]
        optimizer = torch.optim.SGD(torch.nn.ModuleList(models).parameters(), 0.1, fused=fused)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        hooks = [tw.register(m, CODECS[-1], scaler=scaler, optimizer=optimizer) for m in models]
        for step, factors in (0, (1, 1)), *[(1, each) for each in overflows], (2, (1, 1)):
            optimizer.zero_grad()
            for model, factor in zip(models, factors, strict=True):
                scaler.scale(factor * ddp.loss_of(model(ddp.batch(step)))).backward()
            scaler.step(optimizer)
            scaler.update()
        return torch.cat([*map(ddp.weights, models), *map(ddp.carried, hooks)])

    def check(rank):
        for fused in False, True:
            assert torch.equal(train(fused, [(1, torch.inf), (torch.inf, 1)]), train(fused, []))

    run_ranks(check, 2)


def test_a_hook_may_be_collected_while_an_optimizer_steps():
    def check(rank):
        earlier = [scaled_job(ddp.STATEFUL)]
        register_optimizer_step_post_hook(lambda *_: (earlier.clear(), gc.collect()))
        _, _, hook, take = scaled_job(ddp.STATEFUL)
        register_optimizer_step_post_hook(lambda *_: None)
        take(0)
        return hook.stats()["steps"]

    assert run_ranks(check, 1) == [1]


def test_a_changing_scale_does_not_distort_state():
    def check(rank):
        for codec in ddp.STATEFUL, CODECS[-1]:
            results = []
            for scaling in {"enabled": False}, {"init_scale": 4, "growth_interval": 2}:
                model, scaler, _, take = scaled_job(codec, **scaling)
                for step in range(8):
                    take(step)
                    if step == 4:
                        scaler.update(0.125)
                results.append(ddp.weights(model))
            assert torch.equal(*results)  # the scales are powers of two

    run_ranks(check, 2)
