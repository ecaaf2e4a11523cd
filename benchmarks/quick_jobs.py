"""Jobs of a second or two, of many kinds, whose gradients are unlike a transformer's."""

import dataclasses
import functools
import itertools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.data import TensorDataset

from thinwire.harness.text_job import text_job
from thinwire.harness.training_loop import Job


def _job(model, optimizer, loss, inputs, targets, batch, **options):
    """A fifth of the examples is held out."""
    order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))
    held_out, trained = order.tensor_split([len(order) // 5])
    examples = (TensorDataset(inputs[part], targets[part]) for part in (trained, held_out))
    return Job(model, lambda weights, _: optimizer(weights), loss, *examples, batch, **options)


def _mlp(*widths, activation=nn.ReLU):
    layers = [(nn.Linear(a, b), activation()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*[layer for pair in layers for layer in pair][:-1])


def _adam(rate):
    return functools.partial(optim.Adam, lr=rate, fused=True)


def _regression(features=64, noise=0.3):
    """Normal features, and what a random net makes of them."""
    torch.manual_seed(1)
    x = torch.randn(20_000, features)
    y = torch.tanh(x @ torch.randn(features, 8) / features**0.5) @ torch.randn(8, 1)
    return x, y / y.std() + noise * torch.randn_like(y)


def _table(name):
    """One of scikit-learn's tables, in its raw units."""
    from sklearn import datasets  # slow to load

    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    return torch.tensor(x, dtype=torch.float32), torch.tensor(y)


def _on_regression(x, y, model=lambda: _mlp(64, 64, 1), **options):
    return _job(model, _adam(3e-3), F.mse_loss, x, y, 256, decays=False, **options)


def large_feature(factor):
    x, y = _regression()
    x[:, 0] *= factor
    return _on_regression(x, y)


def breast_cancer():
    x, y = _table("breast_cancer")
    loss = F.binary_cross_entropy_with_logits
    return _job(lambda: _mlp(30, 64, 1), _adam(3e-3), loss, x, y[:, None].float(), 256)


def masked(kept):
    """A hook multiplies the first weight's gradient by `kept()`."""

    def model():
        net, mask = _mlp(64, 64, 1), kept()
        net[0].weight.data *= mask
        net[0].weight.register_hook(lambda gradient: gradient * mask)
        return net

    return _on_regression(*_regression(), model)


def rare_classes(width):
    """2,000 classes by Zipf's law, in no order."""
    torch.manual_seed(1)
    y = torch.randperm(2000)[torch.multinomial(1 / torch.arange(1, 2001), 20_000, True)]
    x = torch.randn(2000, 32)[y] + torch.randn(len(y), 32)
    model = functools.partial(_mlp, 32, width, 2000)
    return _job(model, _adam(1e-2), F.cross_entropy, x, y, 128, decays=False)


def _text(optimizer, batch=32):
    return dataclasses.replace(text_job(width=64, layers=2, batch=batch), optimizer=optimizer)


def muon():
    def optimizers(parameters, _):
        first, second, *others, last, bias = parameters
        hidden = [each for each in others if each.dim() == 2]
        rest = [first, second, last, bias, *(each for each in others if each.dim() != 2)]
        return [optim.Muon(hidden, 0.02), optim.AdamW(rest, 1e-2, fused=True)]

    return _text(optimizers)


def accumulation():
    """32 micro-batches without `no_sync()`, from the fifth step on."""
    job = _on_regression(*_regression(), micro_batches=lambda step: 1 if step < 4 else 32)
    return dataclasses.replace(job, optimizer=lambda weights, _: _adam(1e-2)(weights), decays=True)


def mixed_units():
    """Features on scales from 0.1 to 100, under Adagrad."""
    x, y = _regression(48)
    adagrad = functools.partial(optim.Adagrad, lr=0.03)
    return _job(
        lambda: _mlp(48, 96, 96, 1), adagrad, F.mse_loss, x * torch.logspace(-1, 2, 48), y, 128
    )


class _Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.characters, self.cell = nn.Embedding(128, 16), cell(16, 48, batch_first=True)
        self.head = nn.Linear(48, 128)

    def forward(self, text):
        return self.head(self.cell(self.characters(text))[0])


def gru():
    job = _text(lambda weights, _: optim.RMSprop(weights, 1e-2))
    return dataclasses.replace(job, model=lambda: _Recurrent(nn.GRU))


def lstm():
    job = _text(lambda weights, _: optim.Adagrad(weights, 0.2))
    return dataclasses.replace(job, model=lambda: _Recurrent(nn.LSTM))


def _noisy_digits(copies=8):
    x, y = _table("digits")
    torch.manual_seed(1)
    x = x.repeat(copies, 1) / 16
    return x + 0.5 * torch.randn_like(x), y.repeat(copies)


def batch_norm():
    def stage(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

    def model():
        return nn.Sequential(*stage(1, 16), *stage(16, 32), nn.Flatten(), nn.Linear(128, 10))

    x, y = _noisy_digits()
    sgd = functools.partial(optim.SGD, lr=0.05, momentum=0.9)
    return _job(model, sgd, F.cross_entropy, x.view(-1, 1, 8, 8), y, 64)


class _Experts(nn.Module):
    """Each example goes to two of eight experts, whose weights share a tensor."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(64, 8)
        self.up = nn.Parameter(torch.randn(64, 8, 24) / 8)
        self.down = nn.Parameter(torch.randn(8, 24, 10) / 5)

    def forward(self, x):
        scores = self.router(x).softmax(1)
        gates = scores * (scores >= scores.topk(2).values[:, 1:])
        hidden = torch.einsum("bi,ieh->beh", x, self.up).relu() * gates[..., None]
        return hidden.flatten(1) @ self.down.flatten(0, 1)


def experts():
    return _job(_Experts, _adam(1e-2), F.cross_entropy, *_noisy_digits(), 64)


class _Adapted(nn.Module):
    """A frozen layer with an update of rank 8, which starts at zero."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.frozen = nn.Linear(inputs, outputs).requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, 8, bias=False), nn.Linear(8, outputs, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.frozen(x) + 2 * self.up(self.down(x))


def lora():
    def model():
        head = nn.Linear(192, 1).requires_grad_(False)
        return nn.Sequential(_Adapted(128, 192), nn.GELU(), _Adapted(192, 192), nn.GELU(), head)

    return _job(model, _adam(5e-3), F.mse_loss, *_regression(128), 128)


def plain_sgd():
    sgd = functools.partial(optim.SGD, lr=0.1)
    return _job(lambda: _mlp(64, 128, 64, 1), sgd, F.mse_loss, *_regression(), 128)


def diffusion():
    """Predicts the noise in a digit, given the features of its level."""
    clean = _table("digits")[0].repeat(12, 1) / 8 - 1
    torch.manual_seed(1)
    angle, noise = torch.rand(len(clean), 1) * torch.pi / 2, torch.randn_like(clean)
    x = torch.cat([clean * angle.cos() + noise * angle.sin(), (angle * torch.arange(16)).cos()], 1)
    model = functools.partial(_mlp, 80, 128, 128, 64, activation=nn.SiLU)
    return _job(model, _adam(5e-3), F.mse_loss, x, noise, 128)


def contrastive():
    """Two noisy views of a digit must find each other in the batch."""

    def loss(views, _):
        first, second = F.normalize(views, dim=2).unbind(1)
        return F.cross_entropy(first @ second.T / 0.2, torch.arange(len(views)))

    x, y = _noisy_digits()
    views = torch.stack([x, x.roll(len(x) // 8, 0)], 1)
    adamw = functools.partial(optim.AdamW, lr=3e-3, fused=True)
    return _job(lambda: _mlp(64, 128, 32), adamw, loss, views, y, 128)


def policy_gradient():
    """REINFORCE on a bandit with 32 arms. The held-out loss is the policy's expected cost."""

    def loss(scores, drawn):
        costs, gumbel = drawn.unbind(1)
        if not torch.is_grad_enabled():
            return (scores.softmax(1) * costs).sum(1).mean()
        arms = (scores + gumbel).argmax(1, keepdim=True)
        paid = costs.gather(1, arms)
        return ((paid - paid.mean()) * scores.log_softmax(1).gather(1, arms)).mean()

    torch.manual_seed(1)
    x = torch.randn(40_000, 32)
    costs = torch.sigmoid(x[:, :6] @ torch.randn(6, 32) / 3)
    drawn = torch.stack([costs, -torch.empty_like(costs).exponential_().log()], 1)
    model = functools.partial(_mlp, 32, 64, 32, activation=nn.Tanh)
    return _job(model, _adam(5e-3), loss, x, drawn, 256)


class Lion(optim.Optimizer):
    """Steps by the sign of the momentum (arXiv 2302.06675)."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                weight -= group["lr"] * momentum.lerp(weight.grad, 0.1).sign()
                momentum.lerp_(weight.grad, 0.01)


def lion():
    optimizer = functools.partial(Lion, lr=1e-3)
    return _job(lambda: _mlp(64, 128, 64, 10), optimizer, F.cross_entropy, *_noisy_digits(), 128)


def skewed_table():
    """Log-normal amounts beside rare one-hot categories, under RMSprop."""
    x, y = _regression(16)
    kinds = torch.multinomial(1 / torch.arange(1, 65), len(x), True)
    x = torch.cat([x.exp() * torch.logspace(0, 1, 16), F.one_hot(kinds).float()], 1)
    rmsprop = functools.partial(optim.RMSprop, lr=3e-3)
    y = y + torch.randn(64, 1)[kinds]
    return _job(lambda: _mlp(80, 64, 32, 1), rmsprop, F.mse_loss, x, y, 256)


def opposed_sites():
    """Even and odd ranks' labels are off in opposite ways, so their gradients mostly cancel."""
    x, y = _regression()

    def loss(predicted, labels):
        y, bias = labels.split(1, 1)
        sign = (-1) ** dist.get_rank() * torch.is_grad_enabled()
        return F.mse_loss(predicted, y + sign * bias)

    labels = torch.cat([y, torch.full_like(y, 3)], 1)
    return _job(lambda: _mlp(64, 64, 1), _adam(3e-3), loss, x, labels, 256, decays=False)


class _Wakes(nn.Module):
    """Multiplies the first feature by 100 from the 300th batch on."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * torch.where(torch.arange(x.shape[1]) == 0, 100 if self.calls > 300 else 1, 1)


def late_feature():
    x, y = _regression()
    return _on_regression(x, y, lambda: nn.Sequential(_Wakes(), _mlp(64, 64, 1)))


def rare_outliers():
    """One batch in twenty has a value that is 3,000 times too large."""
    x, y = _regression()
    x[torch.rand(len(x)) < 2e-4, 0] = 3000
    model = functools.partial(_mlp, 64, 64, 1)
    return _job(model, _adam(3e-3), _capped_huber, x, y, 256, decays=False)


def _capped_huber(predicted, labels):
    """Huber's loss. When held out it is capped, or a single outlier would decide it."""
    losses = F.huber_loss(predicted, labels, reduction="none")
    return (losses if torch.is_grad_enabled() else losses.clamp(max=3)).mean()


def one_small_feature():
    """One of 512 features is 30 times smaller than the others, and explains half of the label."""
    x, y = _regression(512)
    y = y + x[:, 100:101]
    x[:, 100] /= 30
    return _job(lambda: _mlp(512, 16, 1), _adam(1e-2), F.mse_loss, x, y, 256)


def wide_table():
    """16 features that matter, one of them times 300, before 8,000 faint ones that do not."""
    x, y = _regression(16)
    x[:, 0] *= 300
    faint = torch.randn(512, 8000) / 300

    class Widened(nn.Module):
        def forward(self, x):
            return torch.cat([x, faint[(x[:, 1] * 1e4).long() % 512]], 1)

    return _job(
        lambda: nn.Sequential(Widened(), _mlp(8016, 32, 1)), _adam(3e-3), F.mse_loss, x, y, 64
    )


def uncentred():
    """All features lie near 10, so one direction holds nearly all of the first gradient."""
    x, y = _regression()
    return _job(
        lambda: _mlp(64, 64, 1, activation=nn.GELU), _adam(3e-3), F.mse_loss, x + 10, y, 256
    )


def smooth_function():
    """A function of two numbers, without noise, so that the loss can fall as far as it likes."""
    torch.manual_seed(1)
    x = 2 * torch.rand(20_000, 2) - 1
    y = (3 * x[:, :1]).sin() * (4 * x[:, 1:]).cos()
    model = functools.partial(_mlp, 2, 64, 64, 1, activation=nn.Tanh)
    return _job(model, _adam(1e-2), F.mse_loss, x, y, 512)


# Each job's maker and its number of steps. The first of these broke a fixed 3 bits.
HARMED = {
    "feature-x100": (lambda: large_feature(100), 400),
    "feature-x1000": (lambda: large_feature(1000), 400),
    "breast-cancer": (breast_cancer, 400),
    "random-mask": (lambda: masked(lambda: torch.rand(64, 64) < 0.2), 400),
    "column-mask": (lambda: masked(lambda: torch.arange(64) % 2), 400),
    "rare-classes-32": (lambda: rare_classes(32), 250),
    "rare-classes-256": (lambda: rare_classes(256), 250),
    "muon": (muon, 300),
    "accumulation": (accumulation, 40),
}
TUNED_ON = {
    "mixed-units": (mixed_units, 300),
    "gru": (gru, 200),
    "batch-norm": (batch_norm, 300),
    "experts": (experts, 300),
    "lora": (lora, 300),
    "plain-sgd": (plain_sgd, 300),
}
# Nothing in thinwire is tuned on these.
UNSEEN = {
    "diffusion": (diffusion, 300),
    "contrastive": (contrastive, 300),
    "policy-gradient": (policy_gradient, 300),
    "lion": (lion, 300),
    "lstm": (lstm, 200),
    "skewed-table": (skewed_table, 300),
}
# These were built to break the default.
HOSTILE = {
    "opposed-sites": (opposed_sites, 400),
    "late-feature": (late_feature, 700),
    "rare-outliers": (rare_outliers, 400),
    "one-small-feature": (one_small_feature, 400),
    "wide-table": (wide_table, 300),
    "uncentred": (uncentred, 1000),
    "smooth-function": (smooth_function, 600),
}
QUICK_JOBS = HARMED | TUNED_ON | UNSEEN | HOSTILE
