"""Models and DDP options off the beaten path, each against plain DDP."""

import pytest
import torch
from support import ddp
from support.ranks import run_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint


class Custom(nn.Module):
    def __init__(self, forward, *parts):
        super().__init__()
        self.run = forward
        self.parts = nn.ParameterList(parts)

    def forward(self, x):
        return self.run(x, *self.parts)


def matrix(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype) / 6


def tied():
    model = ddp.mlp(40, 40, 40)
    model[2].weight = model[0].weight
    return model


def frozen():
    model = ddp.mlp()
    model[2].requires_grad_(False)
    return model


def mixed(x, a, b, c, d):
    return (((x.bfloat16() @ a).half() @ b).double() @ c).float() @ d


def convolution():
    layers = nn.Unflatten(1, (10, 2, 2)), nn.Conv2d(10, 33, 3, padding=1), nn.Conv2d(33, 40, 1)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


FLOATS = torch.bfloat16, torch.float16, torch.float64, torch.float32
CASES = {
    "biases only": (lambda: Custom(lambda x, a, b: x * a + b, matrix(40), matrix()), {}),
    "matrices only": (lambda: Custom(lambda x, a: x @ a, matrix(40, 7001)), {}),
    "mixed dtypes": (lambda: Custom(mixed, *(matrix(40, 40, dtype=d) for d in FLOATS)), {}),
    "complex": (
        lambda: Custom(lambda x, a: (x.cfloat() @ a).abs(), matrix(40, 50, dtype=torch.cfloat)),
        {},
    ),
    "empty parameter": (
        lambda: Custom(lambda x, a, b: x @ a + b.sum(), matrix(40, 50), matrix(0)),
        {},
    ),
    "transposed": (lambda: Custom(lambda x, a: x @ a, matrix(50, 40).T), {}),
    "checkpointing": (
        lambda: Custom(lambda x, part: checkpoint(part, x, use_reentrant=False), ddp.mlp()),
        {},
    ),
    "tied": (tied, {}),
    "frozen": (frozen, {}),
    "channels_last": (convolution, {"gradient_as_bucket_view": True}),
    "bucket views": (ddp.mlp, {"gradient_as_bucket_view": True, "bucket_cap_mb": 0.01}),
    "static graph": (ddp.mlp, {"static_graph": True, "bucket_cap_mb": 0.01}),
}


def summed_gradients(model, steps, scale=1):
    total = 0
    for step in range(steps):
        model.zero_grad()
        (ddp.loss_of(model(ddp.batch(step % 2))) * scale).backward()
        ddp.assert_same_on_all_ranks(ddp.gradients(model))
        total += ddp.gradients(model)
    return total


def assert_follows_plain(build, codec, options, scale=1, wrap=lambda model: model):
    """Noise averages out, and feedback makes up for bias, so sums over steps come close."""
    torch.manual_seed(0)
    steps = 20 if codec else 40  # one bit less takes that many to come as close
    exact = summed_gradients(DistributedDataParallel(build(), **options), 2, scale) * steps / 2
    torch.manual_seed(0)
    model, _ = ddp.hooked(build(), codec, **options)
    assert ddp.relative_error(summed_gradients(wrap(model), steps, scale), exact) < 0.05


@pytest.mark.parametrize("codec", [None, "rotated:bits=4,ef=vanilla"])
def test_odd_models(codec):
    def check(rank):
        for name, (build, options) in CASES.items():
            print(name)
            assert_follows_plain(build, codec, options)
        assert_follows_plain(ddp.mlp, codec, {}, scale=rank)  # all zeros on one rank
        compiled = lambda model: torch.compile(model, backend="aot_eager")  # noqa: E731
        assert_follows_plain(ddp.mlp, codec, {}, wrap=compiled)

    run_ranks(check, 2)


def test_zero_gradients_on_all_ranks_stay_zero():
    def check(rank):
        for codec in *ddp.BOTH_KINDS, "onebit:scaled=false":
            model, _ = ddp.hooked(ddp.mlp(), codec)
            summed_gradients(model, 2)
            assert not summed_gradients(model, 2, scale=0).any()

    run_ranks(check, 3)


def test_two_models_in_one_backward_pass_do_not_mix():
    def check(rank):
        for codec in ddp.BOTH_KINDS:
            results = []
            for together in True, False:
                models = [
                    ddp.hooked(ddp.mlp(40, n, n), codec, bucket_cap_mb=0.01)[0] for n in (80, 90)
                ]
                for step in range(3):
                    losses = [ddp.loss_of(model(ddp.batch(step))) for model in models]
                    for loss in [sum(losses)] if together else losses:
                        loss.backward()
                results.append(ddp.flat(map(ddp.gradients, models)))
            assert torch.equal(*results)

    run_ranks(check, 3)


def test_zero_rows_follow_memory_order():
    def check(rank):
        model, _ = ddp.hooked(convolution())
        model(ddp.batch(0))[:, 1::2].square().sum().backward()
        gradient = model.module[2].weight.grad
        assert not gradient[::2].any()
        assert gradient[1::2].all()

    run_ranks(check, 2)


def test_odd_models_stay_in_step_with_low_rank_factors():
    def check(rank):
        for name, (build, options) in CASES.items():
            torch.manual_seed(0)
            exact = summed_gradients(DistributedDataParallel(build(), **options), 2)
            torch.manual_seed(0)
            ours = summed_gradients(ddp.hooked(build(), "lowrank:rank=4", **options)[0], 20)
            assert torch.cosine_similarity(ours, exact, dim=0) > 0.9, name

    run_ranks(check, 2)
