"""The hook on ordinary training."""

import copy
import gc
import importlib
import inspect
import io
import weakref

import pytest
import torch
from support import ddp
from support.ranks import run_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw


@pytest.mark.parametrize("size", [2, 3, 5])
def test_gradients_are_identical_on_all_ranks_and_close_to_the_mean(size):
    def check(rank):
        plain = DistributedDataParallel(ddp.mlp())
        model, hook = ddp.hooked(ddp.mlp(), "rotated:bits=4", bucket_cap_mb=0.01)
        for step in range(3):
            for each in plain, model:
                each.zero_grad()
                ddp.loss_of(each(ddp.batch(step))).backward()
            ddp.assert_same_on_all_ranks(ddp.gradients(model))
            for ours, exact in zip(model.parameters(), plain.parameters(), strict=True):
                error = ddp.relative_error(ours.grad, exact.grad)
                assert error < 1e-6 if ours.dim() == 1 else 0.01 < error < 0.2
        return hook.stats()

    for stats in run_ranks(check, size):
        values = sum(parameter.numel() for parameter in ddp.mlp().parameters())
        assert stats["steps"] == 3
        assert stats["bytes_plain"] == pytest.approx(3 * 8 * values * (size - 1) / size, abs=20)
        assert stats["bytes_sent"] + stats["bytes_saved"] == stats["bytes_plain"]
        assert 0.11 < stats["bytes_sent"] / stats["bytes_plain"] < 0.18
        assert stats["coding_seconds"] > 0
        assert stats["waiting_seconds"] > 0


def test_every_kind_of_codec_trains():
    def check(rank):
        codecs = [None, "cast", "dither:7", "topk:k=0.1,ef=vanilla", "randomk:k=0.25", ddp.STATEFUL]
        for codec in codecs:
            model, _ = ddp.hooked(ddp.mlp(), codec)
            loss = ddp.train(model, torch.optim.SGD(model.parameters(), 1.0), range(60))
            ddp.assert_same_on_all_ranks(ddp.weights(model))
            assert loss < 0.01, codec

    run_ranks(check, 2)


def test_messages_follow_buckets_and_start_during_backward():
    def check(rank):
        model, hook = ddp.hooked(ddp.mlp(40, *[40] * 30), bucket_cap_mb=0.05)
        ddp.train(model, torch.optim.SGD(model.parameters(), 0.1), range(3))
        events, start = [], hook._transport.start_shortened
        hook._transport.start_shortened = lambda *buffers: (
            events.append("message") or start(*buffers)
        )
        model.module[0].weight.register_hook(lambda _: events.append("last gradient"))
        ddp.loss_of(model(ddp.batch(3))).backward()
        return events, len(model.reducer._get_zeros_like_grad_buckets())

    events, buckets = run_ranks(check, 3)[0]
    assert 3 <= buckets <= 5
    assert events.count("message") == 2 * buckets
    # Both rounds of earlier buckets are under way before backward ends.
    assert events.index("last gradient") == 2 * (buckets - 1) - 1


def test_ranks_that_disagree_all_learn_the_difference():
    def check(rank):
        for codec, options, message in [
            (tw.Rotated(2 + rank), {}, "codec: rotated:bits=2 on rank 0, rotated:bits=3 on rank 1"),
            (None, {"bucket_cap_mb": 1 + rank}, "bucket_bytes_cap"),
            (None, {"bucket_cap_mb": [None, 25][rank]}, "bucket_bytes_cap_default"),
            (None, {"bucket_cap_mb_list": [1 + rank, 5]}, "bucket_bytes_cap_list"),
            (["rotated:bits=9", None][rank], {}, "bits must be a whole number from 1 to 8"),
        ]:
            if not options.keys() <= inspect.signature(DistributedDataParallel).parameters.keys():
                continue  # an older PyTorch
            with pytest.raises((tw.PeerError, ValueError), match=message):
                ddp.hooked(ddp.mlp(), codec, **options)
        model, hook = ddp.hooked(ddp.mlp())
        hook.load_state_dict(hook.state_dict() | {"steps": 7 * rank})
        with pytest.raises(tw.PeerError, match=r"disagree on the step.* 7 on rank 1"):
            ddp.loss_of(model(ddp.batch(0))).backward()

    run_ranks(check, 2)


def test_unsupported_set_ups_are_refused_with_advice():
    def check(rank):
        with pytest.raises(TypeError, match="DistributedDataParallel"):
            tw.register(ddp.mlp())
        model, _ = ddp.hooked(ddp.mlp())
        with pytest.raises(ValueError, match="already has a communication hook"):
            tw.register(model)
        with pytest.raises(ValueError, match="skip_all_reduce_unused_params"):
            ddp.hooked(ddp.mlp(), find_unused_parameters=True, skip_all_reduce_unused_params=True)
        model = DistributedDataParallel(nn.Embedding(4, 4, sparse=True))
        optimizer = torch.optim.SGD(model.parameters(), weight_decay=0.1)
        with pytest.raises(ValueError, match="sparse=False"):
            tw.register(model, "onebit:momentum=0.9", optimizer=optimizer)
        model = DistributedDataParallel(ddp.mlp())
        optimizer = torch.optim.SGD(model.parameters(), weight_decay=0.1)
        tw.register(model, "onebit:momentum=0.9", optimizer=optimizer)
        with pytest.raises(ValueError, match="set weight_decay=0"), model.join():
            ddp.train(model, optimizer, range(1))
        importlib.import_module("torch._dynamo.config").optimize_ddp = "python_reducer"
        with pytest.raises(ValueError, match="Python reducer"):
            ddp.hooked(ddp.mlp())

    run_ranks(check, 2)


def test_a_hooked_model_can_be_saved_copied_and_freed():
    def check(rank):
        model, hook = ddp.hooked(ddp.mlp())
        ddp.train(model, torch.optim.SGD(model.parameters(), 0.1), range(2))
        torch.save(model, io.BytesIO())
        assert torch.equal(ddp.weights(copy.deepcopy(model)), ddp.weights(model))
        alive = [weakref.ref(model), weakref.ref(hook)]
        del model, hook
        gc.collect()
        gc.collect()
        assert [each() for each in alive] == [None, None]

    run_ranks(check, 2)


def test_a_world_of_one_is_exact():
    def check(rank):
        for codec in ddp.BOTH_KINDS:
            (model, hook), plain = ddp.hooked(ddp.mlp(), codec), ddp.mlp()
            for each in model, plain:
                ddp.train(each, torch.optim.SGD(each.parameters(), 0.1), range(3))
            assert torch.equal(ddp.weights(model), ddp.weights(plain))
            assert hook.stats()["bytes_sent"] == 0

    run_ranks(check, 1)


def test_a_script_without_a_process_group_keeps_working():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    hook = tw.register(model, tw.Nesterov(tw.OneBit(), 0.9), optimizer=optimizer)
    hook.load_state_dict(hook.state_dict())
    assert hook.stats()["bytes_sent"] == 0
    assert (optimizer.param_groups[0]["momentum"], optimizer.param_groups[0]["nesterov"]) == (
        0.9,
        True,
    )


def test_buckets_that_travel_in_waves_give_the_same_bits_as_small_ones():
    def check(rank):
        results = []
        for cap in 4, 100:
            model, _ = ddp.hooked(ddp.mlp(40, 1500, 1500, 1000, 30), bucket_cap_mb=cap)
            ddp.train(model, torch.optim.SGD(model.parameters(), 0.1), range(3))
            results.append(ddp.weights(model))
        assert torch.equal(*results)

    run_ranks(check, 3)


def test_a_lone_script_gets_momentum_back_from_a_distributed_checkpoint():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    saved = optimizer.state_dict()
    tw.register(model, tw.Nesterov(tw.OneBit(), 0.8), optimizer=optimizer)
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["momentum"] == 0.8
