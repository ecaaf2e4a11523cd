"""Zeros are left out of messages, and nothing else changes."""

import numpy as np
import pytest
import torch
from support import ddp
from support.launchers import run_mpi
from support.ranks import run_ranks

import thinwire as tw
from thinwire.collectives.squeeze import restore, squeeze


@pytest.mark.parametrize("length", [16, 4096, 4097, 50_031])
@pytest.mark.parametrize("share", [0, 0.03, 0.5, 0.9, 1])
def test_a_squeezed_message_is_restored_and_never_longer(length, share):
    random = np.random.default_rng(length)
    used = np.repeat(random.random(length // 66 + 1) < share, 66)[:length]
    message = (random.integers(1, 256, length) * used).astype(np.uint8)
    message[0] = 0
    short = squeeze(message)
    assert len(short) <= length * (min(1, 1.8 * share + 0.02) if length >= 4096 else 1)
    arrived = np.full(length + 1, 255, np.uint8)[1:]
    arrived[: len(short)] = short
    restore(arrived)
    assert (arrived == message).all()


def test_zeros_that_fill_no_block_do_not_make_a_message_longer():
    message = np.tile(np.repeat(np.uint8([0, 1]), 16), 1000)
    assert squeeze(message) is message


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_unused_rows_of_an_embedding_cost_next_to_nothing(ranks):
    def check(rank):
        results = []
        for squeezes in True, False:
            torch.manual_seed(0)
            model, hook = ddp.hooked(torch.nn.Embedding(5000, 256))
            hook._transport.takes_short_messages &= squeezes
            model(torch.arange(rank, 5000, 100)).square().sum().backward()
            results.append((ddp.gradients(model), hook.stats()["bytes_sent"]))
        (squeezed, few), (whole, many) = results
        assert torch.equal(squeezed, whole)
        assert few < many / 20

    run_ranks(check, ranks)


def test_mpi_leaves_zeros_out_unless_a_message_goes_in_pieces():
    def run():
        from thinwire.collectives import mpi_transport, squeeze

        group, results = tw.Group.mpi(), []
        x = np.ones((1000, 64), np.float32) * (np.arange(1000)[:, None] % 100 == group.rank)
        start = group.transport.start

        def counted(sends, receives):
            sent.extend(map(len, sends.values()))
            return start(sends, receives)

        group.transport.start = counted
        for squeeze.LONGEST_PIECE in 1 << 30, 10_000:
            mpi_transport.LONGEST_PIECE, sent = squeeze.LONGEST_PIECE, []
            results.append((group.mean(x), sum(sent)))
        return results

    for (squeezed, few), (whole, many) in run_mpi(run, 3):
        assert np.count_nonzero(whole) == 30 * 64
        assert (squeezed == whole).all()
        assert few < many / 20
