"""The time and memory that the hook adds to a DDP step, beside plain DDP and the fp16 hook."""

import ctypes
import gc
import os
import statistics
import threading

import thinwire as tw
from benchmarks.links import HOOKS, all_times, on_links
from benchmarks.timing import print_table, verdict
from thinwire.harness.text_job import text_job
from thinwire.harness.training_loop import TrainingLoop
from thinwire.pytorch.watch.default import _CODES

# Width, layers, and sequences per step over both ranks.
MODELS = {"transformer": (256, 6, 32), "many small tensors": (32, 64, 4)}
SMALL_MODEL = (32, 2, 2)
# Model, Mbit/s, steps for the default to settle, and timed steps.
CASES = [
    ("transformer", 100, 60, 7),
    ("transformer", 1000, 240, 64),
    ("many small tensors", 100, 60, 7),
    ("many small tensors", 1000, 240, 32),
]


def hooked(job, hook):
    training = TrainingLoop(job, steps=10_000)
    HOOKS[hook](training.model)
    return training


def time_steps(model, settling, rounds):
    """On each rank: the model's size, the default's bits per value, and each hook's seconds."""
    job = text_job(*MODELS[model], learning_rate=1e-3)
    trainings = {hook: hooked(job, hook) for hook in ("no-op", "plain", "fp16")}
    trainings |= {hook: TrainingLoop(job, steps=10_000) for hook in ("rotated:bits=3", "default")}
    tw.register(trainings["rotated:bits=3"].model, "rotated:bits=3")
    hook = tw.register(trainings["default"].model)
    for _ in range(settling):
        trainings["default"].step()
    yield [parameter.numel() for parameter in trainings["plain"].model.parameters()]
    before = hook.stats()
    times = all_times({hook: training.step for hook, training in trainings.items()}, rounds)
    sent, plain = (hook.stats()[key] - before[key] for key in ("bytes_sent", "bytes_plain"))
    yield 32 * sent / plain
    yield times


def speed_rows(model, mbit, settling, rounds):
    """The default looks at its noise in a few steps, which only the mean shows."""
    sizes, bits, times = on_links("benchmarks.ddp:time_steps", model, settling, rounds, mbit=mbit)
    for average in statistics.median, statistics.mean:
        base, *others = (1e3 * average(each) for each in times.values())
        added = [each - base for each in others]
        yield (
            f"{model} ({sum(sizes) / 1e6:.2f}M in {len(sizes)})",
            *(mbit, average.__name__),
            *(f"{each:.1f}" for each in (base, *added)),
            *(bits, added[1] / added[-1]),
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


def load_every_code():
    """The default loads a code's kernels when a tensor first needs it, whatever the model."""
    for codec in None, *_CODES:
        training = TrainingLoop(text_job(*SMALL_MODEL), steps=10_000)
        tw.register(training.model, codec)
        training.step()


def weigh_hooks():
    """On each rank: bytes over the no-op hook's, between steps and at a step's peak."""
    small, job = text_job(*SMALL_MODEL), text_job(*MODELS["transformer"][:2], batch=2)
    hooked(job, "no-op").step()  # PyTorch's own scratch space grows once
    load_every_code()
    used = {}
    alive = []  # so that nothing is freed while a later hook is weighed
    for hook in ("no-op", "fp16", "thinwire"):
        alive.append(hooked(small, hook))
        alive[-1].step()  # loads code, which does not grow with the model
        before = settled_bytes()
        alive.append(training := hooked(job, hook))
        for _ in range(40 if hook == "thinwire" else 3):  # until the default has come down
            training.step()
        used[hook] = settled_bytes() - before, peak_bytes(training.step) - before
    gradients = sum(parameter.nbytes for parameter in training.model.parameters())
    base = used.pop("no-op")
    for hook, amounts in used.items():
        yield hook, *((each - least) / gradients for each, least in zip(amounts, base, strict=True))


def weigh_over_time(hook):
    """On each rank: live bytes after 100 steps of a small model, and after 1,000 more."""
    load_every_code()
    training = hooked(text_job(*SMALL_MODEL), hook)
    for steps in (100, 1000):
        for _ in range(steps):
            training.step()
        yield settled_bytes()


def print_speed():
    print_table(
        "Milliseconds that traffic adds to a step, 2 ranks",
        [
            *("Model", "Mbit/s", "Average", "No-op step", "Plain", "fp16", "Rotated(3)"),
            *("Default", "Its bits", "fp16 / default"),
        ],
        (row for case in CASES for row in speed_rows(*case)),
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
