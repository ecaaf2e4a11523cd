"""Residuals follow their weights: to another order in memory, other shards and other ranks."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from support import ddp
from support.ranks import run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw
from thinwire.integrations.checkpoints import load_from, save_to

SHAPE = (24, 24, 3, 3)
# It sends all that it holds within a few steps, and nothing else.
CODEC = "topk:k=0.3,ef=vanilla"


class Given(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(SHAPE))

    def forward(self, gradient):
        return (self.weight * gradient).sum()


def hooked(kind):
    size = dist.get_world_size()
    if kind in ("contiguous", "channels_last"):
        order = torch.channels_last if kind == "channels_last" else torch.contiguous_format
        model = DistributedDataParallel(Given().to(memory_format=order))
    else:
        shape = (size // 2, 2) if kind == "hybrid" else (size,)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
        model = fully_shard(
            Given(), mesh=mesh, shard_placement_fn=lambda _: Shard(int(kind == "columns"))
        )
    return model, tw.register(model, CODEC)


def gradient_of(rank):
    return torch.randn(SHAPE, generator=torch.Generator().manual_seed(rank))


def delivered(model, gradient):
    model.zero_grad()
    model(gradient).backward()
    [found] = [each.grad for each in model.parameters()]
    return found.full_tensor() if hasattr(found, "placements") else found.clone()


def not_yet_delivered(model):
    exact = sum(map(gradient_of, range(size := dist.get_world_size()))) / size
    return exact - delivered(model, gradient_of(dist.get_rank()))


def drained(model):
    """Zeros would leave the residuals waiting."""
    return sum(delivered(model, torch.full(SHAPE, 1e-12)) for _ in range(12))


@pytest.mark.parametrize(
    ("old", "new"),
    [("contiguous", "channels_last"), ("channels_last", "contiguous"), ("rows", "columns")],
)
def test_a_ranks_own_residuals_follow_the_weights(old, new):
    def check(rank):
        (model, hook), (next_model, next_hook) = hooked(old), hooked(new)
        expected = not_yet_delivered(model)
        next_hook.load_state_dict(hook.state_dict())
        torch.testing.assert_close(drained(next_model), expected)

    run_ranks(check, 2)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (("channels_last", 3), ("contiguous", 2)),
        (("hybrid", 4), ("columns", 3)),
        (("rows", 2), ("hybrid", 4)),
    ],
)
def test_a_trainers_checkpoint_delivers_them_at_another_world_size(old, new, tmp_path):
    def save(rank):
        model, hook = hooked(old[0])
        expected = not_yet_delivered(model)
        save_to(hook, tmp_path)
        return expected

    def load(rank):
        model, hook = hooked(new[0])
        load_from(hook, tmp_path)
        assert hook.stats()["steps"] == 1
        torch.testing.assert_close(drained(model), expected)

    expected = run_ranks(save, old[1])[0]
    assert expected.norm() > 20
    run_ranks(load, new[1])


def test_a_list_serves_a_mesh_whose_machines_change_for_only_some_ranks():
    def check(rank):
        for old, new in ("aabb", "aabc"), ("aaab", "aaab"):
            os.environ["THINWIRE_MACHINE"] = old[rank]
            model, hook = hooked("hybrid")
            expected = not_yet_delivered(model)
            dist.all_gather_object(states := [None] * 4, hook.state_dict())
            os.environ["THINWIRE_MACHINE"] = new[rank]
            model, hook = hooked("hybrid")
            hook.load_state_dict(states)
            torch.testing.assert_close(drained(model), expected)

    run_ranks(check, 4)


def test_state_that_fits_nothing_is_refused():
    def check(rank):
        model, hook = hooked("contiguous")
        not_yet_delivered(model)
        state, before = hook.state_dict(), ddp.carried(hook)
        for change in {"position": 1}, {"tensor": 1}, {"tensor": -1}, {"values": torch.ones(7)}:
            wrong = copy.deepcopy(state)
            wrong["carried"]["reply residual"][0] |= change
            with pytest.raises(ValueError, match="this rank keeps none such"):
                hook.load_state_dict(wrong)
        with pytest.raises(ValueError, match="has a momentum"):
            hook.load_state_dict(state | {"carried": {"momentum": state["carried"]["residual"]}})
        dist.all_gather_object(states := [None] * 2, state)
        for wrong in states[::-1], [states[0]] * 2, [states[0], states[1] | {"steps": 9}]:
            with pytest.raises(ValueError, match="every rank's, in order and of one step"):
                hook.load_state_dict(wrong)
        assert torch.equal(ddp.carried(hook), before)

    run_ranks(check, 2)
