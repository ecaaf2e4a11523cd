"""Traffic, step time and loss under FSDP2 and HSDP, beside FSDP's own reduction in bfloat16."""

import argparse
import statistics

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import thinwire as tw
from benchmarks.ddp import MODELS
from benchmarks.jobs import JOBS
from benchmarks.links import busiest_link_bytes, median_times, on_links
from benchmarks.timing import print_table, verdict
from thinwire.harness.network import this_machine
from thinwire.harness.ranks import run_ranks
from thinwire.harness.text_job import text_job
from thinwire.harness.training_loop import TrainingLoop

# Replicas, and shards of each. Either way there are two machines.
MESHES = {"FSDP": (1, 2), "HSDP": (2, 2)}
MBIT = 1000
SETTLING = 40  # steps, for the default to come down


def sharder(name):
    """A function that shards each layer of a transformer, and then the rest."""
    mesh = init_device_mesh("cpu", MESHES[name], mesh_dim_names=("replicas", "shards"))
    mesh = mesh if name == "HSDP" else mesh["shards"]

    def shard(model):
        # Computing in bfloat16 too would take twenty times as long on a CPU without AVX-512.
        policy = MixedPrecisionPolicy(reduce_dtype=torch.bfloat16)
        for layer in model.layers:
            fully_shard(layer, mesh=mesh, mp_policy=policy)
        return fully_shard(model, mesh=mesh, mp_policy=policy)

    return shard


def measure_steps(name):
    """On each rank: link bytes and seconds per step, with no gradient exchange, FSDP's and ours."""
    job, shard = text_job(*MODELS["transformer"], learning_rate=1e-3), sharder(name)
    trainings = {
        kind: TrainingLoop(job, 10_000, 0, shard) for kind in ("none", "plain", "thinwire")
    }
    trainings["none"].model.set_requires_gradient_sync(False)
    tw.register(trainings["thinwire"].model)
    for _ in range(SETTLING):
        trainings["thinwire"].step()
    yield sum(parameter.numel() for parameter in trainings["plain"].model.parameters())
    yield median_times({kind: training.step for kind, training in trainings.items()}, rounds=5)
    yield {
        kind: statistics.median(busiest_link_bytes(training.step) for _ in range(3))
        for kind, training in trainings.items()
    }


def traffic_row(name):
    replicas, shards = MESHES[name]
    count, seconds, sent = on_links(
        "benchmarks.fsdp:measure_steps", name, mbit=MBIT, ranks_each=replicas * shards // 2
    )
    gathers = sent["none"]
    plain, ours = sent["plain"] - gathers, sent["thinwire"] - gathers
    # Of 2 bytes per value, a machine must send half to scatter them, and all to average them.
    least = count * replicas
    return (
        name,
        *(f"{each / 1e6:.2f}" for each in (gathers, plain, least, ours)),
        f"{least / ours:.2f}",
        verdict(least / ours, at_least=3),
        *(f"{seconds[kind] * 1e3:.0f}" for kind in ("plain", "thinwire")),
    )


def train(name, seeds):
    """On each rank: the held-out loss of the text job for each seed, without and with the hook."""
    make, steps = JOBS["text"]
    job, shard = make(), sharder(name)
    for seed in seeds:
        for compressed in (False, True):
            training = TrainingLoop(job, steps, seed, shard)
            if compressed:
                tw.register(training.model)
            for _ in range(steps):
                training.step()
            yield training.held_out_loss()


def loss_row(name, seeds):
    replicas, shards = MESHES[name]
    machines = [this_machine()] * (replicas * shards)
    with run_ranks(machines, "benchmarks.fsdp:train", name, seeds) as reports:
        losses = list(reports)
    plain, ours = losses[::2], losses[1::2]
    changes = [100 * (loss / base - 1) for loss, base in zip(ours, plain, strict=True)]
    return (
        name,
        *(f"{statistics.fmean(each):.4f}" for each in (plain, ours)),
        ", ".join(f"{each:+.2f}" for each in changes),
        f"{statistics.fmean(changes):+.2f}",
        verdict(statistics.fmean(changes), at_most=1),
    )


def main(arguments=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["traffic", "loss"])
    parser.add_argument("--meshes", nargs="+", choices=MESHES, default=list(MESHES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args(arguments)
    if options.only != "loss":
        print_table(
            f"MB that a machine sends in a step, and the step's time at {MBIT} Mbit/s",
            [
                *("Mesh", "Weights", "Gradients: plain", "Least in bf16", "thinwire"),
                *("Least / thinwire", "Target", "Plain, ms", "thinwire, ms"),
            ],
            map(traffic_row, options.meshes),
        )
    if options.only != "traffic":
        print_table(
            "Held-out loss of the text job",
            ["Mesh", "Plain", "thinwire", "Change by seed, %", "Mean change, %", "Target"],
            (loss_row(name, options.seeds) for name in options.meshes),
        )


if __name__ == "__main__":
    main(None)
