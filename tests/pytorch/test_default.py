"""How many bits the hook spends when no codec is named."""

import math

import pytest
import torch
from support import ddp
from support.ranks import run_ranks

import thinwire as tw
from thinwire.codecs.policy import default_policy


def test_a_transformer_sends_under_2_2_bits_per_value_between_two_ranks():
    def bits(rank):
        layer = torch.nn.TransformerEncoderLayer(256, 4, 1024)
        model, hook = ddp.hooked(torch.nn.Sequential(layer, torch.nn.Linear(256, 40)))
        model(torch.randn(3, 256)).square().sum().backward()
        return 32 * hook.stats()["bytes_sent"] / hook.stats()["bytes_plain"]

    assert all(2 < each <= 2.2 for each in run_ranks(bits, 2))


@pytest.mark.parametrize(("ranks", "bits"), [(2, 2), (3, 3)])
def test_the_error_is_that_of_the_bits_for_each_kind_of_tensor(ranks, bits):
    def errors(rank):
        model, hook = ddp.hooked(ddp.mlp(40, 200, 200, 30))
        plain, _ = ddp.hooked(ddp.mlp(40, 200, 200, 30), "none")
        for each in model, plain:
            ddp.loss_of(each(ddp.batch(0, rank=0))).backward()
        assert hook.codec == tw.Rotated(bits)
        pairs = zip(model.parameters(), plain.parameters(), strict=True)
        return [ddp.relative_error(ours.grad, exact.grad) for ours, exact in pairs]

    first, bias, _, _, output, tiny_bias = run_ranks(errors, ranks)[0]
    share = 1 / ranks + (ranks > 2)  # of one quantisation's squared error
    assert first == pytest.approx(math.sqrt(share * {2: 0.133, 3: 0.036}[bits]), rel=0.1)
    assert output == pytest.approx(math.sqrt(share * 0.0097), rel=0.1)
    assert 0 < bias < 1.3 * output
    assert tiny_bias == 0


def test_an_output_layer_that_is_much_of_a_large_model_gets_no_extra_bits():
    assert default_policy([(900, 900), (100, 900), (100,)], 1).fine == (2,)
    assert default_policy([(2000, 900), (100, 900), (100,)], 1).fine == (2, 1)


def test_accumulating_without_no_sync_gets_more_bits_which_a_checkpoint_keeps():
    def check(rank):
        for habit, bits in ("zero", 2), ("zero in place", 2), ("no_sync", 2), ("one rank adds", 4):
            model, hook = ddp.hooked(ddp.mlp())
            for step in range(3):
                if habit != "one rank adds" or rank == 0:
                    model.zero_grad(set_to_none=habit != "zero in place")
                if habit == "no_sync":
                    with model.no_sync():
                        ddp.loss_of(model(ddp.batch(9))).backward()
                ddp.loss_of(model(ddp.batch(step))).backward()
            _, resumed = ddp.hooked(ddp.mlp())
            resumed.load_state_dict(hook.state_dict())
            assert hook.codec == resumed.codec == tw.Rotated(bits), habit
            ddp.assert_same_on_all_ranks(ddp.gradients(model))

    run_ranks(check, 2)


def test_accumulation_is_noticed_in_a_loop_that_steps_after_its_first_batch():
    def check(rank):
        model, hook = ddp.hooked(ddp.mlp())
        for step in range(3):
            ddp.loss_of(model(ddp.batch(step))).backward()
            if step % 4 == 0:
                model.zero_grad()
        return hook.codec

    assert run_ranks(check, 2) == [tw.Rotated(4)] * 2
