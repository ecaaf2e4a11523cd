"""The time and memory that the hook adds to a DDP step, beside plain DDP and the fp16 hook."""

import ctypes
import gc
import os
import threading

from benchmarks.links import HOOKS, median_times, on_links
from benchmarks.timing import print_table, verdict
from thinwire.cli.text_job import text_job
from thinwire.cli.training import Training

# Width, layers, and sequences per step over both ranks.
MODELS = {"transformer": (256, 6, 32), "many small tensors": (32, 64, 4)}
SMALL_MODEL = (32, 2, 2)


def hooked(job, hook):
    training = Training(job, steps=10_000)
    HOOKS[hook](training.model)
    return training


def time_steps(model, rounds):
    """On each rank: the model's size, and seconds per step under each hook."""
    job = text_job(*MODELS[model], learning_rate=1e-3)
    trainings = {hook: hooked(job, hook) for hook in HOOKS}
    yield [parameter.numel() for parameter in trainings["plain"].model.parameters()]
    yield median_times({hook: training.step for hook, training in trainings.items()}, rounds)


def speed_row(model, mbit, rounds, target):
    sizes, seconds = on_links("benchmarks.ddp:time_steps", model, rounds, mbit=mbit)
    base = seconds.pop("no-op")
    added = {hook: each - base for hook, each in seconds.items()}
    gain = added["fp16"] / added["thinwire"]
    return (
        f"{model} ({sum(sizes) / 1e6:.2f}M in {len(sizes)})",
        mbit,
        *(f"{each * 1e3:.0f}" for each in (base, *added.values())),
        gain,
        verdict(gain, at_least=target) if target else "",
    )


class _Mallinfo(ctypes.Structure):
    _fields_ = (("counters", ctypes.c_size_t * 10),)


_mallinfo = ctypes.CDLL(None).mallinfo2
_mallinfo.restype = _Mallinfo


def live_bytes():
    """All that malloc has handed out, to PyTorch and NumPy too. Resident size is too coarse."""
    counters = _mallinfo().counters
    mapped, on_heap = counters[4], counters[7]
    return mapped + on_heap


def settled_bytes():
    gc.collect()
    return live_bytes()


def peak_bytes(call):
    """The most live bytes seen during a call, sampled every millisecond."""
    samples, finished = [], threading.Event()

    def sample():
        while not finished.wait(0.001):
            samples.append(live_bytes())

    threading.Thread(target=sample, daemon=True).start()
    call()
    finished.set()
    return max(samples)


def weigh_hooks():
    """On each rank: bytes over the no-op hook's, between steps and at a step's peak."""
    small, job = text_job(*SMALL_MODEL), text_job(*MODELS["transformer"][:2], batch=2)
    hooked(job, "no-op").step()  # PyTorch's own scratch space grows once
    used = {}
    alive = []  # so that nothing is freed while a later hook is weighed
    for hook in ("no-op", "fp16", "thinwire"):
        alive.append(hooked(small, hook))
        alive[-1].step()  # loads code, which does not grow with the model
        before = settled_bytes()
        alive.append(training := hooked(job, hook))
        for _ in range(3):
            training.step()
        used[hook] = settled_bytes() - before, peak_bytes(training.step) - before
    gradients = sum(parameter.nbytes for parameter in training.model.parameters())
    base = used.pop("no-op")
    for hook, amounts in used.items():
        yield hook, *((each - least) / gradients for each, least in zip(amounts, base, strict=True))


def weigh_over_time(hook):
    """On each rank: live bytes after 100 steps of a small model, and after 1,000 more."""
    training = hooked(text_job(*SMALL_MODEL), hook)
    for steps in (100, 1000):
        for _ in range(steps):
            training.step()
        yield settled_bytes()


def print_speed():
    print_table(
        "Milliseconds that traffic adds to a step, 2 ranks",
        ["Model", "Mbit/s", "No-op step", "Plain", "fp16", "thinwire", "fp16 / thinwire", "Target"],
        (
            speed_row(*case)
            for case in [
                ("transformer", 100, 7, 7),
                ("transformer", 1000, 21, 4),
                ("many small tensors", 100, 7, None),
                ("many small tensors", 1000, 21, None),
            ]
        ),
    )


def print_memory():
    # PyTorch's log of recent collectives would grow for thousands of calls.
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
    print_table(
        "Memory over the no-op hook, in copies of the transformer's gradients",
        ["Hook", "Between steps", "Peak", "Target"],
        (
            (hook, f"{held:.2f}", f"{peak:.2f}", verdict(max(held, peak), at_most=1))
            for hook, held, peak in on_links("benchmarks.ddp:weigh_hooks")
        ),
    )
    weights = {
        hook: on_links("benchmarks.ddp:weigh_over_time", hook) for hook in ("plain", "thinwire")
    }
    print_table(
        "Growth of live memory over 1,000 steps",
        ["Hook", "Bytes"],
        ((hook, last - first) for hook, (first, last) in weights.items()),
    )


def main():
    print_speed()
    print_memory()


if __name__ == "__main__":
    main()
