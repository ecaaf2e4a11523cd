"""Tensors that hold no values of their own are refused by name."""

import pytest
import torch
import torch.distributed as dist
from support.ranks import run_ranks
from torch._subclasses import FakeTensorMode
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.two_tensor import TwoTensor

import thinwire as tw


def calls(spoil, group):
    """Each routine that must read values, with `spoil` applied to one of its arguments."""
    x, ids = torch.ones(4), torch.arange(4)[:, None]
    tracked = x.clone().requires_grad_()
    # PyTorch reduces floats on other devices, and for a meta tensor it works out the shape.
    reduced = [ids] if spoil(x).is_meta else [ids, x, tracked]
    return [
        lambda: tw.encode(spoil(x), "none"),
        lambda: tw.encode(spoil(x.bfloat16()), "none"),
        lambda: tw.decode(tw.encode(x, "none"), spoil(x)),
        *(lambda each=each: tw.reduce(spoil(each), "sum") for each in reduced),
        *(lambda each=each: tw.reduce(each, "sum", (), out=spoil(x)) for each in (x, x.numpy())),
        lambda: tw.mix_hash(spoil(ids), 7),
        lambda: tw.index_hash(spoil(ids), 7),
        lambda: tw.sparse.ravel(spoil(ids), (4,)),
        lambda: tw.sparse.unravel(spoil(ids[:, 0]), (4,)),
        lambda: tw.sparse.sort(spoil(ids), x),
        *(lambda each=each: tw.sparse.coalesce(ids, spoil(each)) for each in (x, tracked)),
        *(lambda each=each: each(spoil(x)) for each in (group.mean, group.sum, group.max)),
        lambda: group.ratio(x, spoil(x)),
        lambda: group.sparse_mean(ids, spoil(x)),
    ]


def assert_refused(spoil, group, match):
    for call in calls(spoil, group):
        with pytest.raises(TypeError, match=match):
            call()


@pytest.mark.parametrize(
    ("spoil", "match"),
    [
        (lambda x: x.to("meta"), "meta tensor"),
        (lambda x: TwoTensor(x, x), "TwoTensor"),
        (lambda x: FakeTensorMode().from_tensor(x), "FakeTensor"),
        (lambda x: torch.nn.UninitializedParameter(), "UninitializedParameter"),
    ],
)
def test_other_kinds(spoil, match):
    tw.run_local(lambda group: assert_refused(spoil, group, match), 1)


@pytest.mark.parametrize("start", [0, 100])
def test_a_tensor_whose_memory_was_freed(start):
    whole = torch.ones(start + 4)
    x = whole[start:]
    whole.untyped_storage().resize_(0)
    for call in 2 * [
        lambda: tw.encode(x, "cast"),
        lambda: tw.encode({"weight": x}, "cast"),
        lambda: tw.decode(tw.encode(torch.ones(4), "cast"), x),
        lambda: tw.reduce(x, "sum"),
        lambda: tw.run_local(lambda group: group.mean(x), 1),
    ]:
        with pytest.raises(TypeError, match="has been freed"):
            call()


def test_a_dtensor():
    def check(rank):
        group, mesh = tw.Group.torch(), init_device_mesh("cpu", (2,))
        advice = r"\.to_local\(\).*\.full_tensor\(\)"
        assert_refused(lambda x: DTensor.from_local(x, mesh), group, advice)
        x = torch.ones(4)
        with pytest.raises(TypeError if rank else tw.PeerError):
            group.mean(DTensor.from_local(x, mesh) if rank else x)
        with pytest.raises(TypeError, match=r"\.wait\(\)"):
            tw.encode(pending := all_reduce(x, "sum", dist.group.WORLD), "none")
        sharded = DTensor.from_local(x, mesh, [Shard(0)])
        plain = pending.wait(), sharded.to_local(), sharded.full_tensor()
        assert [tw.decode(tw.encode(each, "none")).sum() for each in plain] == [8, 4, 8]

    run_ranks(check, 2)


def test_a_subclass_with_values_passes():
    class Tagged(torch.Tensor):
        pass

    for x in torch.ones(4).as_subclass(Tagged), torch.nn.Parameter(torch.ones(4)):
        assert tw.decode(tw.encode(x, "none")).tolist() == [1] * 4
