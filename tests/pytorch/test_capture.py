"""CUDA graph capture is refused, with a stand-in for the GPU."""

from unittest import mock

import pytest
import torch
from support import ddp
from support.ranks import run_ranks
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw
from thinwire._kernels.capture import refuse_capture
from thinwire.arrays import interop

GPU = torch.device("cuda", 0)


def capturing(answer=True):
    return mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=answer)


def as_if_on_a_gpu(module):
    return mock.patch(
        f"thinwire.{module}.refuse_capture", lambda _, what: refuse_capture(GPU, what)
    )


def test_only_a_capturing_gpu_is_refused():
    with capturing(False):
        refuse_capture(GPU, "this")
    with capturing():
        refuse_capture(torch.device("cpu"), "this")
        with pytest.raises(RuntimeError, match="this cannot be captured in a CUDA graph"):
            refuse_capture(GPU, "this")


def test_a_mean_is_refused_before_any_message():
    transport = mock.Mock(size=2)
    refused = pytest.raises(RuntimeError, match=r"Group\.mean cannot be captured")
    with capturing(), as_if_on_a_gpu("collectives.group"), refused:
        tw.Group(transport).mean(torch.ones(3), ddp.STATEFUL)
    assert transport.method_calls == []


def test_hooks_are_refused_before_their_state_changes():
    def run(rank):
        for module, wrap in ("ddp", DistributedDataParallel), ("fsdp", fully_shard):
            model = wrap(ddp.mlp())
            hook = tw.register(model, ddp.STATEFUL)
            ddp.loss_of(model(ddp.batch(0))).backward()
            before, loss = ddp.carried(hook), ddp.loss_of(model(ddp.batch(1)))
            refused = pytest.raises(RuntimeError, match="hook cannot be captured")
            with capturing(), as_if_on_a_gpu(f"pytorch.{module}"), refused:
                loss.backward()
            assert hook.stats()["steps"] == 1
            assert before.any()
            assert torch.equal(ddp.carried(hook), before)

    run_ranks(run, 2)


def test_encoding_is_refused_before_its_state_changes():
    codec = tw.ErrorFeedback(tw.OneBit())
    refused = pytest.raises(RuntimeError, match="encode cannot be captured")
    off_the_host = mock.patch.object(interop, "host_address", return_value=0)
    with capturing(), as_if_on_a_gpu("codecs.api"), off_the_host, refused:
        tw.encode(torch.ones(4), codec, key="x")
    assert not codec.state_dict()["tensors"]
