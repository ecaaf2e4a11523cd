"""Modules that hold a DDP module."""

import pytest
import torch
from support import ddp
from support.ranks import run_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw


def test_a_wrapper_is_registered_if_one_ddp_module_has_all_that_it_trains():
    def check(rank):
        first, second = (DistributedDataParallel(ddp.mlp(40, 40)) for _ in range(2))
        with pytest.raises(TypeError, match=r"trains 1\.module\.0\.weight outside.*register each"):
            tw.register(nn.Sequential(first, second))
        model = nn.Sequential(nn.Linear(40, 40), nn.Sequential(first))
        with pytest.raises(TypeError, match=r"trains 0\.weight outside"):
            tw.register(model)
        model[0].requires_grad_(False)
        hook = tw.register(model, "none")
        ddp.train(model, torch.optim.SGD(model.parameters(), 0.1), range(1))
        assert hook.stats()["steps"] == 1
        assert list(hook.stats()["tensors"]) == ["0.weight", "0.bias"]

    run_ranks(check, 2)
