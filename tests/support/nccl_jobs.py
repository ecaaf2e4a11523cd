"""Jobs that must give the same bits over NCCL as on CPUs over gloo. Each runs inside a rank."""

import os

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw

TABLE = (6144, 256)
SHAPES = [TABLE, (7,), (64, 64), (300, 41)]
# Which of the table's rows have a gradient, by step.
FEW, ALL, NONE = slice(0, None, 100), slice(None), slice(0)
ROWS = [FEW, FEW, FEW, ALL, NONE]


class Given(nn.Module):
    """Its inputs are its gradients, which so have the same bits on every device."""

    def __init__(self, shapes=SHAPES):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(shape) for shape in shapes)

    def forward(self, gradients):
        return sum((w * g).sum() for w, g in zip(self.weights, gradients, strict=True))


def gradients(step, place, rows=ALL):
    random = np.random.default_rng([step, dist.get_rank()])
    table, *others = (random.standard_normal(shape, np.float32) for shape in SHAPES)
    used = np.zeros(len(table), bool)
    used[rows] = True
    table[~np.roll(used, dist.get_rank())] = 0
    return [torch.from_numpy(each).to(place) for each in (table, *others)]


def on_machines(machines):
    os.environ["THINWIRE_MACHINE"] = str(machines[dist.get_rank()])


def _flat(tensors):
    parts = [getattr(each, "_local_tensor", each) for each in tensors]
    return torch.cat([part.flatten() for part in parts]).numpy(force=True)


def _train(model, hook, place):
    results, sent = [], [0]
    for step, rows in enumerate(ROWS):
        model.zero_grad()
        model(gradients(step, place, rows)).backward()
        results.append(_flat(each.grad for each in model.parameters()))
        sent.append(hook.stats()["traffic"]["exchanges"]["sent"])
    return np.stack(results), np.diff(sent)


def ddp(place, machines, codec=None):
    """Each step's gradients, and the bytes that it sent."""
    on_machines(machines)
    model = DistributedDataParallel(Given().to(place), bucket_cap_mb=0.01)
    return _train(model, tw.register(model, codec, scaler=False), place)


def in_order(place, machines):
    torch.use_deterministic_algorithms(True)
    try:
        return ddp(place, machines)
    finally:
        torch.use_deterministic_algorithms(False)


def fsdp(place, machines, mesh):
    on_machines(machines)
    mesh = init_device_mesh(place, mesh, mesh_dim_names=("replicas", "shards")[-len(mesh) :])
    model = fully_shard(Given(), mesh=mesh)
    return _train(model, tw.register(model), place)


def trickle(place, machines, bits=0.1, mesh=None):
    """The weights after a run from unequal starts, in which the hook's state was loaded once."""
    on_machines(machines)
    module = Given().to(place)
    if mesh:
        mesh = init_device_mesh(place, mesh, mesh_dim_names=("replicas", "shards"))
        model = fully_shard(module, mesh=mesh)
    else:
        module.weights[2].data += dist.get_rank()
        model = DistributedDataParallel(module, init_sync=False)
    optimizer = torch.optim.SGD(model.parameters(), 2**-4)  # its products are exact
    hook = tw.register(model, tw.Trickle(bits, every=1), optimizer=optimizer)
    for step, rows in enumerate(ROWS):
        optimizer.zero_grad()
        model(gradients(step, place, rows)).backward()
        optimizer.step()
        if step == 2:
            hook.load_state_dict(hook.state_dict())
    hook.sync()
    return _flat(model.parameters()), None


def mean(place, machines):
    """Rank 0's second array is on the host in any case."""
    on_machines(machines)
    group, (table, *_) = tw.Group.torch(), gradients(0, place, FEW)
    means = [
        group.mean(x, "rotated:bits=4", seed=1).cpu().numpy()
        for x in (table, table if group.rank else table.cpu())
    ]
    model = group.mean({"table": table, "bias": table[0] + 1}, "rotated:bits=4", seed=1)
    assert all(each.device == table.device for each in model.values())
    return np.append(means, _flat(model.values())), None


JOBS = {
    2: {
        "ddp": (ddp, (0, 1)),
        "feedback": (ddp, (0, 1), "rotated:bits=4,ef=vanilla"),
        "fsdp": (fsdp, (0, 1), (2,)),
        "mean": (mean, (0, 1)),
        "thin trickle": (trickle, (0, 1)),
        "dense trickle": (trickle, (0, 1), 4.5),
    },
    4: {
        "four machines": (ddp, (0, 1, 2, 3)),
        "two machines": (ddp, (0, 0, 1, 1)),
        "interleaved machines": (ddp, (0, 1, 1, 0)),
        "unequal machines, in order": (in_order, (0, 0, 0, 1)),
        "fsdp": (fsdp, (0, 0, 1, 1), (4,)),
        "hsdp": (fsdp, (0, 0, 1, 1), (2, 2)),
        "mean": (mean, (0, 0, 1, 1)),
        "trickle on three machines": (trickle, (0, 0, 1, 2)),
        "trickle under hsdp": (trickle, (0, 0, 1, 1), 0.1, (2, 2)),
    },
}


def run_all(rank, place):
    results = {}
    for name, (job, *arguments) in JOBS[dist.get_world_size()].items():
        print(f"rank {rank}: {name}", flush=True)  # shows where a hang was
        results[name] = job(place, *arguments)
    return results


def check(actual, expected):
    """Both are what `run_all` gave on each rank."""
    for rank, (ours, reference) in enumerate(zip(actual, expected, strict=True)):
        for name, (values, sent) in ours.items():
            assert values.any()
            np.testing.assert_array_equal(values, reference[name][0], f"{name}, rank {rank}")
            if sent is not None and sent.any():
                assert sent[ROWS.index(ALL) - 1] < sent[ROWS.index(ALL)] / 5, (name, rank, sent)
