"""Calls, messages, connections and Python time per step, as rank 0 of up to 1,024 fake ranks."""

import contextlib
import functools
import time
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

import thinwire as tw
from benchmarks.timing import best_times, print_table, verdict
from thinwire._kernels import devices
from thinwire.codecs.dense import DenseCodec
from thinwire.collectives import group, torch_transport
from thinwire.collectives.exchange import Exchange
from thinwire.collectives.host_transport import HostTransport
from thinwire.collectives.torch_transport import StagedTransport
from thinwire.pytorch.ddp import DDPHook
from thinwire.pytorch.fsdp import FSDPHook

BUCKETS, WARM_UP, STEPS = 13, 4, 25
# Ranks, and how many of them share a machine.
WORLDS = [(2, 1), (8, 1), (16, 8), (128, 8), (1024, 8)]


class Tally:
    """One step's time in the hook, and what it asked of the backend."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.seconds, self.calls, self.addressed = 0.0, 0, []

    def timing(self, owner, name):
        method = getattr(owner, name)

        @functools.wraps(method)
        def timed(*arguments, **options):
            began = time.perf_counter()
            result = method(*arguments, **options)
            self.seconds += time.perf_counter() - began
            return result

        return mock.patch.object(owner, name, timed)

    @contextlib.contextmanager
    def counting(self):
        launch, start = StagedTransport.launch, HostTransport.start

        def on_nccl(transport, peers, call, *arguments):
            assert call is not dist.batch_isend_irecv, "these jobs should need only collectives"
            self.calls += 1
            if call.__name__ in ("all_to_all_single", "alltoall_base"):
                self.addressed += [(transport, peer) for peer in peers]
                return launch(transport, peers, list)  # the fake one crashes on even parts
            return launch(transport, peers, call, *arguments)

        def on_gloo(transport, sends, receives):
            self.calls += len(sends) + len(receives)
            self.addressed += [(transport, peer) for peer in sends]
            return start(transport, sends, receives)

        self.reset()
        with (
            mock.patch.object(StagedTransport, "launch", on_nccl),
            mock.patch.object(HostTransport, "start", on_gloo),
        ):
            yield


def _nothing(*arguments, **options):
    return True


def only_queueing():
    """NCCL queues a collective, where the fake backend would copy each rank's part on the host."""
    launch, done = StagedTransport.launch, dist.group.WORLD.barrier()

    def queue(*arguments):
        return done

    def launch_nothing(transport, peers, call, *arguments):
        return launch(transport, peers, queue, *arguments)

    def gather_copies(transport, message, gather=StagedTransport.gather_on_device):
        gather(transport, message)  # whose result was never filled in
        return bytearray(message) * transport.size

    return mock.patch.multiple(
        StagedTransport, launch=launch_nothing, gather_on_device=gather_copies
    )


def _as_nccl(process_group, timeout, opener="Group.torch"):
    transport = StagedTransport(process_group, timeout, "cpu", opener=opener)
    return transport.for_place(torch.device("cpu"))


@contextlib.contextmanager
def fake_world(ranks, per_machine, backend):
    """The code for `backend` runs on the CPU, with no kernels and no peers."""

    def machines(transport, call):
        hosts = np.array(dist.get_process_group_ranks(transport.group)) // per_machine
        return tuple(np.unique(hosts, return_inverse=True)[1].tolist())

    tally = Tally()
    patches = [
        mock.patch.object(
            group, "find_machines", lambda t, c: machines(t, c) if t.size > 1 else (0,)
        ),
        mock.patch.multiple(DenseCodec, encode=_nothing, decode=_nothing, reply=_nothing),
        mock.patch.object(Exchange, "_check_seeds", _nothing),
        tally.timing(DDPHook, "_on_bucket"),
        tally.timing(FSDPHook, "_on_unit"),
        tally.timing(FSDPHook, "_end_backward"),
        tally.timing(_fsdp_param_group, "foreach_reduce"),  # what the hook replaces
    ]
    if backend == "NCCL":
        patches.append(mock.patch.object(torch_transport, "open_transport", _as_nccl))
        patches.append(mock.patch.object(devices, "has_kernels", _nothing))
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    with contextlib.ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        for patch in patches:
            stack.enter_context(patch)
        yield tally


def wrapped(kind, ranks, per_machine):
    """A model with a bucket or unit for each layer."""
    layers = [nn.Linear(128, 1024, bias=False) for _ in range(BUCKETS)]
    model = SideBySide(layers)
    if kind == "DDP":
        return DistributedDataParallel(model, bucket_cap_mb=0.5, init_sync=False)
    shape = (ranks,) if kind == "FSDP" else (ranks // per_machine, per_machine)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
    for module in (*layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    return model


class SideBySide(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        return sum(layer(x).sum() for layer in self.layers)


def step_row(kind, backend, ranks, per_machine):
    with fake_world(ranks, per_machine, backend) as tally:
        model = wrapped(kind, ranks, per_machine)
        if backend:
            tw.register(model, "rotated:bits=3")  # the default needs kernels to settle

        def step():
            tally.reset()
            model.zero_grad()
            model(torch.ones(1, 128, requires_grad=True)).backward()
            return tally.seconds

        with tally.counting():
            for _ in range(WARM_UP):
                step()
        counts = tally.calls, len(tally.addressed), len(set(tally.addressed))
        with only_queueing():
            ms = 1e3 * float(np.median([step() for _ in range(STEPS)]))
    if not backend:
        return kind, "no hook", ranks, ranks // per_machine, "", "", "", ms, ""
    return kind, backend, ranks, ranks // per_machine, *counts, ms, verdict(ms, at_most=2)


def control_row(backend, ranks):
    with fake_world(ranks, 1, backend) as tally:
        transport = tw.Group.torch(dist.group.WORLD).transport
        transport.gather(bytes(32))  # the first has a check of its own
        with tally.counting():
            transport.gather(bytes(32))
        with only_queueing():
            [seconds] = best_times({"gather": lambda: transport.gather(bytes(32))}).values()
    return backend, ranks, tally.calls, len(set(tally.addressed)), 1e3 * seconds


def main():
    torch.set_num_threads(1)
    jobs = [("DDP", "NCCL", *world) for world in WORLDS]
    for kind in "FSDP", "HSDP":
        jobs += [(kind, None, *WORLDS[2]), *((kind, "NCCL", *world) for world in WORLDS[2:])]
    jobs += [("DDP", "gloo", *world) for world in WORLDS]
    header = ("Job", "Code for", "Ranks", "Machines", "Calls", "Messages", "Connections")
    print_table("A step", (*header, "Python, ms", "Target"), (step_row(*job) for job in jobs))
    rows = (control_row(name, ranks) for name in ("NCCL", "gloo") for ranks in (8, 128, 1024))
    print_table("A control message", ("Code for", "Ranks", "Calls", "Connections", "ms"), rows)


if __name__ == "__main__":
    main()
