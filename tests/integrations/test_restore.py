import pytest
import torch
from support import ddp
from support.ranks import run_ranks

from thinwire.integrations.checkpoints import restore


def test_all_ranks_restart_if_one_has_no_state():
    def check(rank):
        model, hook = ddp.hooked(ddp.mlp(), ddp.STATEFUL)
        ddp.train(model, torch.optim.SGD(model.parameters(), 0.1), range(2))
        with pytest.warns(UserWarning, match="restart at zero"):
            restore(hook, hook.state_dict() if rank else None)
        assert (hook.stats()["steps"], hook.state_dict()["carried"]) == (2, {})

    run_ranks(check, 2)


def test_a_rank_with_no_state_takes_the_codec_that_the_others_load():
    def check(rank):
        model, hook = ddp.hooked(ddp.mlp(), "auto")
        learned = {"steps": 30, "accumulates": True, "choices": [[20, True, 1e6]]}
        restore(hook, hook.state_dict() | learned if rank else None)
        assert learned.items() <= hook.state_dict().items()
        ddp.loss_of(model(ddp.batch(0))).backward()

    run_ranks(check, 2)
