"""Copying, pickling and compiling what holds a hook."""

import copy
import gc
import io
import pickle
import warnings
import weakref

import pytest
import torch
from support import ddp
from support.ranks import run_ranks
from torch.distributed.fsdp import fully_shard

import thinwire as tw
from thinwire.collectives.transport import Alone


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def train(model, steps=2):
    ddp.train(model, torch.optim.SGD(model.parameters(), 0.1), range(steps))


def test_a_copy_of_a_hook_is_a_record_that_a_new_hook_can_load():
    def check(rank):
        for codec in ddp.BOTH_KINDS:
            model, hook = ddp.hooked(ddp.mlp(), codec)
            model.module.hook = hook
            train(model)
            for copier in copy.deepcopy, through_a_file:
                record = copier(copier(model.module)).hook
                assert (record.stats(), record.codec) == (hook.stats(), hook.codec)
                _, new = ddp.hooked(ddp.mlp(), codec)
                new.load_state_dict(record.state_dict())
                assert torch.equal(ddp.carried(new), ddp.carried(hook))
            train(model)
            ddp.assert_same_on_all_ranks(ddp.weights(model))
        sharded = tw.register(fully_shard(ddp.mlp()))
        assert pickle.loads(pickle.dumps(sharded)).stats()["steps"] == 0

    run_ranks(check, 2)


def test_a_hook_and_its_weights_are_freed_with_the_model():
    def check(rank):
        gc.disable()
        for codec in ddp.BOTH_KINDS:
            model, hook = ddp.hooked(ddp.mlp(), codec)
            ddp.loss_of(model(ddp.batch(0))).backward()
            alive = weakref.ref(hook), weakref.ref(model.module[0].weight)
            del model, hook
            assert [each() for each in alive] == [None, None]

    run_ranks(check, 2)


def test_a_copy_of_the_wrapper_says_so_if_it_trains_unregistered():
    def check(rank):
        model, _ = ddp.hooked(ddp.mlp())
        for copier in copy.deepcopy, through_a_file:
            with pytest.warns(UserWarning, match="copy, so its gradients travel uncompressed"):
                train(copier(model))
            with warnings.catch_warnings():
                warnings.simplefilter("error", UserWarning)
                with torch.no_grad():
                    copier(model)(ddp.batch(0))
                hook = tw.register(registered := copier(model))
                train(registered), train(model)
            assert hook.stats()["steps"] == 2

    run_ranks(check, 2)


def test_a_compiled_function_may_call_backward():
    def check(rank):
        def weights(codec, wrap, compile):
            model = wrap(ddp.mlp())
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            tw.register(model, codec, optimizer=optimizer)

            @compile
            def step(x):
                optimizer.zero_grad(set_to_none=False)
                ddp.loss_of(model(x)).backward()
                optimizer.step()

            for number in range(3):
                step(ddp.batch(number))
            return [getattr(each, "_local_tensor", each) for each in model.parameters()]

        wrapper = torch.nn.parallel.DistributedDataParallel
        for case in (None, wrapper), (ddp.STATEFUL, wrapper), (None, fully_shard):
            compiled = weights(*case, torch.compile(backend="eager"))
            torch.testing.assert_close(compiled, weights(*case, lambda step: step))

    run_ranks(check, 2)


def test_a_compiled_function_may_call_the_array_routines():
    group, x = tw.Group(Alone()), torch.randn(2048)

    def calls(x):
        coords = tw.mix_hash((100 * x).long(), 7).view(-1, 1)
        merged = tw.sparse.coalesce(coords, x + 1)[1]
        means = group.mean(2 * x, "rotated", seed=1), group.sum(x)
        return tw.decode(tw.encode(2 * x, "rotated", 1)) + tw.reduce(merged, "sum"), means

    torch.testing.assert_close(torch.compile(calls, backend="eager")(x), calls(x))
