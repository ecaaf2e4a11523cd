"""Small DDP jobs for the hook's tests. Everything here runs inside a rank."""

import itertools
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw

STATEFUL = "onebit:ef=vanilla"
LOW_RANK = "lowrank:rank=2"
# A stateless and a stateful codec; None is the default.
BOTH_KINDS = (None, STATEFUL)


def mlp(*widths):
    torch.manual_seed(0)
    widths = widths or (40, 96, 96, 30)
    layers = [(nn.Linear(a, b), nn.Tanh()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*(layer for pair in layers for layer in pair))


def batch(step, rank=None, width=40):
    rank = dist.get_rank() if rank is None else rank
    return torch.randn(16, width, generator=torch.Generator().manual_seed(1000 * step + rank))


def loss_of(output):
    return (output.float() - 0.5).square().mean()


def hooked(module, codec=None, **options):
    model = DistributedDataParallel(module, **options)
    return model, tw.register(model, codec)


def exchanged(hook):
    """The bytes `plain` and `sent`, of gradients alone."""
    return SimpleNamespace(**hook.stats()["traffic"]["exchanges"])


def with_round_trip(seconds):
    """Hooks that are made in here find their machines this far apart."""
    return mock.patch("thinwire.pytorch.hook.round_trip", return_value=seconds)


def train(model, optimizer, steps, inputs=batch):
    for step in steps:
        optimizer.zero_grad()
        loss = loss_of(model(inputs(step)))
        loss.backward()
        optimizer.step()
    return loss.item()


def flat(tensors):
    dense = (tensor.detach().to_dense() for tensor in tensors if tensor is not None)
    return torch.cat(
        [(torch.view_as_real(t) if t.is_complex() else t).flatten().double() for t in dense]
    )


def weights(model):
    return flat(model.parameters())


def gradients(model):
    return flat(parameter.grad for parameter in model.parameters())


def assert_same_on_all_ranks(tensor):
    theirs = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(theirs, tensor)
    for other in theirs:
        assert torch.equal(other.view(torch.int64), tensor.view(torch.int64))


def relative_error(value, exact):
    return ((value - exact).norm() / exact.norm()).item()


def carried(hook):
    """All of a hook's residuals and momentum, in their own worth."""
    entries = [entry for role in hook.state_dict()["carried"].values() for entry in role]
    return flat([torch.zeros(0), *(entry["values"] * entry["unit"] for entry in entries)])
