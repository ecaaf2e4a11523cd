"""Ranks with different amounts of data, under join()."""

import contextlib

import pytest
import torch
from support import ddp
from support.ranks import run_ranks
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw

BATCHES = 5, 8, 6


def run(rank, codec, every=1, pad=False, **joining):
    """With `pad`, ranks that have run out go on with zero gradients instead of joining."""
    model = DistributedDataParallel(ddp.mlp(), bucket_cap_mb=0.01)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    hook = None if codec == "plain" else tw.register(model, codec, optimizer=optimizer)
    with model.join(enable=not pad, **joining):
        for step in range(8 if pad else BATCHES[rank]):
            optimizer.param_groups[0]["lr"] = 0.5 / (1 + step)
            syncs = step % every == every - 1
            has_data = (step // every + 1) * every <= BATCHES[rank]
            with contextlib.nullcontext() if syncs else model.no_sync():
                (ddp.loss_of(model(ddp.batch(step))) * has_data).backward()
            if syncs:
                optimizer.step()
                optimizer.zero_grad()
    ddp.assert_same_on_all_ranks(ddp.weights(model))
    return ddp.weights(model), hook


@pytest.mark.parametrize("size", [2, 3])
def test_a_joined_rank_counts_as_zero_gradients(size):
    def check(rank):
        for codec in *ddp.BOTH_KINDS, ddp.LOW_RANK:
            for every in 1, 2:
                joined, hook = run(rank, codec, every)
                assert hook.stats()["steps"] == 8 // every
                assert torch.equal(joined, run(rank, codec, every, pad=True)[0])

    run_ranks(check, size)


def test_the_mean_can_be_over_the_remaining_ranks():
    def check(rank):
        ours = run(rank, "none", divide_by_initial_world_size=False)[0]
        plain = run(rank, "plain", divide_by_initial_world_size=False)[0]
        torch.testing.assert_close(ours, plain, rtol=0, atol=1e-6)
        assert (ours - run(rank, "plain")[0]).abs().max() > 1e-3

    run_ranks(check, 2)
