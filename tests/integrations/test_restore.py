import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import ddp
from support.ranks import run_ranks
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw
from thinwire.collectives import torch_transport
from thinwire.integrations import checkpoints
from thinwire.integrations.checkpoints import restore
from thinwire.integrations.lightning_events import LightningEvents


def only_own(state):
    """As where each machine has its own disk."""
    return {dist.get_rank(): state}.get


def test_all_ranks_restart_if_one_has_no_state():
    def check(rank):
        model, hook = ddp.hooked(ddp.mlp(), ddp.STATEFUL)
        ddp.train(model, torch.optim.SGD(model.parameters(), 0.1), range(2))
        with pytest.warns(UserWarning, match="restart at zero"):
            restore(hook, only_own(hook.state_dict() if rank else None))
        assert (hook.stats()["steps"], hook.state_dict()["carried"]) == (2, {})

    run_ranks(check, 2)


def test_a_rank_with_no_state_takes_the_codec_that_the_others_load():
    def check(rank):
        model, hook = ddp.hooked(ddp.mlp(), "auto")
        learned = {"steps": 30, "choices": ({"auto": [[20, True, 1e6]]},)}
        restore(hook, only_own(hook.state_dict() | learned if rank else None))
        assert hook.stats()["steps"] == 30
        assert hook.stats()["choices"] == [{"step": 20, "codec": "default", "link_mbit": 8}]
        ddp.loss_of(model(ddp.batch(0))).backward()

    run_ranks(check, 2)


def test_checkpoints_of_different_steps_are_refused():
    def check(rank):
        _, hook = ddp.hooked(ddp.mlp())
        with pytest.raises(tw.PeerError, match="of step 4, and on rank 1 of step 2"):
            restore(hook, only_own(hook.state_dict() | {"steps": 4 - 2 * rank}))

    run_ranks(check, 2)


def test_a_checkpoint_that_only_some_machines_have_is_refused():
    def check(rank):
        refused = pytest.raises(tw.PeerError, match=r"rank 0 resumes .* rank 1 from none")
        for codec in None, "trickle":
            model, hook = ddp.hooked(ddp.mlp(), codec)
            with refused:  # as under Accelerate, where the script decides whether to load
                model(ddp.batch(0)).sum().backward() if rank else restore(hook, {}.get)

            model, events = DistributedDataParallel(ddp.mlp()), LightningEvents(codec)
            trainer = mock.Mock(optimizers=[], precision_plugin=None)
            trainer.strategy.model, trainer.state.fn = model, "fit"
            if rank == 0:
                events.on_load_checkpoint(trainer, model, {})
            with refused:
                events.on_train_start(trainer, model)

    run_ranks(check, 2, timeout=60)


def test_rank_0_collects_states_in_pieces_and_without_the_backend():
    def state(rank):
        return {"rank": rank, "values": torch.arange(1000.0 * rank)}

    def check(rank):
        checkpoints._PIECE = 1000
        _, hook = ddp.hooked(ddp.mlp())
        with mock.patch.object(checkpoints, "_take"):  # rank 0 dies before it reads these
            checkpoints.collect(hook, {"stale": True})
        dist.barrier()
        with mock.patch.object(hook._transport, "start", wraps=hook._transport.start) as start:
            put = checkpoints._put
            checkpoints._put = lambda *arguments: (time.sleep(0.2), put(*arguments))
            with mock.patch.object(checkpoints, "PrefixStore", wraps=dist.PrefixStore) as opened:
                collected = checkpoints.collect(hook, state(rank))
        torch.testing.assert_close(collected, [*map(state, [rank] if rank else range(3))])
        assert (
            max(len(each) for call in start.call_args_list for each in call.args[0].values()) < 99
        )
        dist.barrier()
        assert not dist.PrefixStore(*opened.call_args.args).check(["1/0"])

    run_ranks(check, 3)


def test_hooks_and_restore_send_through_the_models_device():
    def check(rank):
        models = DistributedDataParallel(ddp.mlp()), fully_shard(ddp.mlp())
        torch.cpu.current_device = None  # as useless as another rank's GPU

        def opened(process_group, timeout, opener):
            process_group = dist.new_group()  # which has no device yet
            return torch_transport.StagedTransport(process_group, timeout, "cpu")

        with mock.patch.object(torch_transport, "open_transport", opened):
            hooks = list(map(tw.register, models))
        with mock.patch.object(dist, "all_gather_object", None):  # which uses the current one
            for hook in hooks:
                restore(hook, only_own(hook.state_dict() | {"steps": 7} if rank else None))
                assert hook.stats()["steps"] == 7

    run_ranks(check, 2)
