"""A recommender whose users and items are raw 64-bit ids, trained by three workers.

A step touches few of the table's rows, and only those travel. Under DistributedDataParallel,
`tw.register(model)` does the job of `average`.
"""

import copy

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import thinwire as tw

WORKERS, BUCKETS, USERS, ITEMS = 3, 200_000, 300, 200


def clicks(count, generator):
    """Pairs of ids, and whether the user liked the item: each has one of four tastes."""
    users, items = (torch.randint(n, (count,), generator=generator) for n in (USERS, ITEMS))
    ids = torch.stack([users << 40, -(items << 32) - 1], dim=1)
    return ids, users % 4 == items % 4


def scores(table, ids):
    return table(ids).prod(dim=1).sum(dim=1)


def average(group, gradient):
    gradient = gradient.coalesce()
    rows, values = group.sparse_mean(gradient.indices().T, gradient.values())
    return torch.sparse_coo_tensor(rows.T, values, gradient.shape, check_invariants=False)


def train(group, table):
    generator = torch.Generator().manual_seed(group.rank)
    optimizer = torch.optim.SparseAdam(table.parameters(), lr=0.1)
    for _ in range(100):
        ids, liked = clicks(256, generator)
        optimizer.zero_grad()
        binary_cross_entropy_with_logits(scores(table, ids), liked.float()).backward()
        table.weight.grad = average(group, table.weight.grad)
        optimizer.step()
    ids, liked = clicks(2000, generator)
    return group.ratio(((scores(table, ids) > 0) == liked).sum(), len(liked))


def main():
    torch.manual_seed(0)
    table = tw.HashedEmbedding(BUCKETS, 8, sparse=True)
    torch.nn.init.normal_(table.weight, std=0.1)
    accuracies = tw.run_local(lambda group: train(group, copy.deepcopy(table)), WORKERS)
    print(f"accuracy {accuracies[0]:.3f}")


if __name__ == "__main__":
    main()
