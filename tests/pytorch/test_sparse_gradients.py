"""Embeddings with sparse=True beside dense layers."""

import pytest
import torch
from support import ddp
from support.ranks import run_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw


class Recommender(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        torch.manual_seed(0)
        self.items = nn.Embedding(500, 40, padding_idx=0, sparse=sparse)
        self.tags = nn.EmbeddingBag(300, 40, sparse=sparse)
        self.head = ddp.mlp()

    def forward(self, ids, use_items=True):
        hidden = self.tags(ids % 300)
        # DDP raises if a sparse table is left out of a step, so look up no ids instead.
        hidden = hidden + (self.items(ids).sum(1) if use_items else self.items(ids[:0]).sum())
        return self.head(hidden)


def ids(step, rank):
    generator = torch.Generator().manual_seed(10 * step + rank)
    return (500 * torch.rand(12, 4, generator=generator) ** 3).long()


@pytest.mark.parametrize("size", [2, 3])
def test_sparse_gradients_stay_sparse_and_match_the_dense_mean(size):
    def check(rank):
        steps = [
            (ids(0, rank), True),
            (ids(1, rank) * (rank != 0), True),  # one rank's batch is all padding
            (ids(2, rank) * 0, True),  # every rank's is
            (ids(3, rank), rank == 0),
            (ids(4, rank), False),
            (ids(5, rank), True),
        ]
        for codec in ddp.BOTH_KINDS:
            model, _ = ddp.hooked(Recommender(sparse=True), codec)
            dense = DistributedDataParallel(Recommender(sparse=False))
            for inputs in steps:
                for each in model, dense:
                    each.zero_grad()
                    ddp.loss_of(each(*inputs)).backward()
                ddp.assert_same_on_all_ranks(ddp.gradients(model))
                for name in "module.items.weight", "module.tags.weight":
                    gradient = model.get_parameter(name).grad
                    assert gradient.is_sparse
                    assert gradient._nnz() <= 48 * size
                    torch.testing.assert_close(gradient.to_dense(), dense.get_parameter(name).grad)

    run_ranks(check, size)


def test_sparse_gradients_under_join():
    def check(rank):
        model, _ = ddp.hooked(Recommender(sparse=True))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with model.join():
            ddp.train(model, optimizer, range(3 + 2 * rank), lambda step: ids(step, rank))
        ddp.assert_same_on_all_ranks(ddp.weights(model))

    run_ranks(check, 2)


def test_a_sparse_codec_compresses_the_rows():
    def check(rank):
        exact, _ = ddp.hooked(Recommender(sparse=True), "none")
        model = DistributedDataParallel(Recommender(sparse=True))
        tw.register(model, "none", sparse_codec="rotated:bits=4")
        for each in exact, model:
            ddp.loss_of(each(ids(0, rank))).backward()
        ddp.assert_same_on_all_ranks(ddp.gradients(model))
        ours, theirs = (each.module.tags.weight.grad.to_dense() for each in (model, exact))
        assert 0.03 < ddp.relative_error(ours, theirs) < 0.15

    run_ranks(check, 2)
