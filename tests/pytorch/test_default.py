"""How many bits the hook spends when no codec is named."""

import math

import pytest
from support import ddp
from support.ranks import run_ranks

import thinwire as tw


@pytest.mark.parametrize(("ranks", "bits"), [(2, 3), (3, 4)])
def test_a_mean_that_is_quantised_twice_gets_a_bit_more(ranks, bits):
    def errors(rank):
        model, hook = ddp.hooked(ddp.mlp(40, 200, 200, 30))
        plain, _ = ddp.hooked(ddp.mlp(40, 200, 200, 30), "none")
        for each in model, plain:
            ddp.loss_of(each(ddp.batch(0, rank=0))).backward()
        assert hook.codec == tw.Rotated(bits)
        pairs = zip(model.parameters(), plain.parameters(), strict=True)
        return [ddp.relative_error(ours.grad, exact.grad) for ours, exact in pairs]

    weight, bias, *_ = run_ranks(errors, ranks)[0]
    share = 1 / ranks + (ranks > 2)  # of one quantisation's squared error
    assert weight == pytest.approx(math.sqrt(share * {3: 0.036, 4: 0.0097}[bits]), rel=0.1)
    assert bias == 0


def test_accumulating_without_no_sync_gets_more_bits_which_a_checkpoint_keeps():
    def check(rank):
        for habit, bits in ("zero", 3), ("zero in place", 3), ("no_sync", 3), ("one rank adds", 4):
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
