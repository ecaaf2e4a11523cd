"""Checkpoints of the hook."""

from pathlib import Path

import pytest
import torch
from support import ddp
from support.ranks import run_ranks
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw

CODECS = [None, "onebit:ef=vanilla,momentum=nesterov", ddp.LOW_RANK]
VECTORS = Path(__file__).parents[1] / "vectors"


def job(codec):
    model = DistributedDataParallel(ddp.mlp(40, *[70] * 6), bucket_cap_mb=0.01)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
    return model, optimizer, tw.register(model, codec, optimizer=optimizer)


@pytest.mark.parametrize("size", [2, 3])
def test_a_resumed_run_equals_an_unbroken_one(size, tmp_path):
    def path(codec, rank):
        return tmp_path / (f"{codec[:6]}{rank}.pt" if codec else "rank0.pt")

    def unbroken(rank):
        for codec in CODECS:
            model, optimizer, _ = parts = job(codec)
            ddp.train(model, optimizer, range(4))
            if codec or rank == 0:
                torch.save([part.state_dict() for part in parts], path(codec, rank))
            ddp.train(model, optimizer, range(4, 8))
            yield ddp.weights(model)

    def resumed(rank):
        for codec in CODECS:
            model, optimizer, _ = parts = job(codec)
            states = torch.load(path(codec, rank), weights_only=True)
            for part, state in zip(parts, states, strict=True):
                part.load_state_dict(state)
            ddp.train(model, optimizer, range(4, 8))
            yield ddp.weights(model)

    expected = run_ranks(lambda rank: torch.cat([*unbroken(rank)]), size)
    for weights in run_ranks(lambda rank: torch.cat([*resumed(rank)]), size):
        assert torch.equal(weights, expected[0])


def test_ranks_that_load_different_states_all_raise():
    def check(rank):
        for codec, learned, subject in [
            (None, {"steps": 1}, "the step: 0 on rank 0, 1 on rank 1"),
            ("auto", {"steps": 30, "choices": ({"auto": [[20, False, 1e9]]},)}, "the step"),
            ("auto", {"choices": ({"auto": [[20, False, 1e9]]},)}, "the codec"),
        ]:
            model, hook = ddp.hooked(ddp.mlp(), codec)
            if rank == 1:
                hook.load_state_dict(hook.state_dict() | learned)
            with pytest.raises(tw.PeerError, match=f"disagree on {subject}.*all ranks or on none"):
                ddp.loss_of(model(ddp.batch(0))).backward()

    run_ranks(check, 2)


def test_foreign_state_is_refused_or_converted():
    def save(rank):
        for codec in ddp.BOTH_KINDS:
            model, hook = ddp.hooked(ddp.mlp(), codec)
            ddp.train(model, torch.optim.SGD(model.parameters(), 0.1), range(2))
            yield hook.state_dict()

    stateless, stateful = run_ranks(lambda rank: [*save(rank)], 3)[0]

    def load(rank):
        _, hook = ddp.hooked(ddp.mlp())
        hook.load_state_dict(stateless)
        assert hook.stats()["steps"] == 2
        with pytest.raises(ValueError, match="saved with codec onebit"):
            hook.load_state_dict(stateful)
        with pytest.raises(ValueError, match="version 3"):
            hook.load_state_dict(stateless | {"version": 3})
        with pytest.raises(ValueError, match=r"another model's.*2\.weight"):
            ddp.hooked(ddp.mlp(40, 96, 50))[1].load_state_dict(stateless)

        _, hook = ddp.hooked(ddp.mlp(), ddp.STATEFUL)
        with pytest.raises(ValueError, match="world size 3, but this hook has world size 2"):
            hook.load_state_dict(stateful)
        with pytest.raises(ValueError, match=f"rank {1 - rank}, but this hook has rank {rank}"):
            hook.load_state_dict(stateful | {"world size": 2, "rank": 1 - rank})
        assert hook.stats()["steps"] == 0
        hook.load_state_dict(stateful, strict=False)
        assert (hook.stats()["steps"], hook.state_dict()["carried"]) == (2, {})

    run_ranks(load, 2)


@pytest.mark.parametrize(
    ("codec", "name"), [(ddp.STATEFUL, "hook-v1.pt"), (ddp.LOW_RANK, "hook-v1-lowrank.pt")]
)
def test_a_version_1_checkpoint_opens_whole(codec, name):
    def check(rank):
        saved = torch.load(VECTORS / name, weights_only=True)[rank]
        model, hook = ddp.hooked(torch.nn.Linear(40, 30), codec)
        hook.load_state_dict(saved)
        # This takes the state up, and is then forgotten.
        (model(ddp.batch(0)).sum() * torch.nan).backward()
        assert hook.stats()["steps"] == 3
        assert not any(hook._engine.state._loose.values())
        carried = hook.state_dict()["carried"]
        for entry in (entry for entries in carried.values() for entry in entries):
            del entry["share"], entry["view"]  # which format 2 adds
        torch.testing.assert_close(carried, saved["carried"], rtol=0, atol=0)
        assert ddp.carried(hook).count_nonzero() > 1200

    run_ranks(check, 2)
