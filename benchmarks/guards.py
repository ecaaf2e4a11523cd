"""What the checks for overflow, idle parameters and ranks out of step add to the hook's time."""

import contextlib
import functools
import time
from unittest import mock

import numpy as np

import thinwire as tw
from benchmarks.timing import print_table, verdict
from thinwire._kernels.cpu.dense import tile_decoder
from thinwire._kernels.cpu.host import Host
from thinwire.codecs.state import State
from thinwire.collectives.exchange import Exchange
from thinwire.harness.network import this_machine
from thinwire.harness.ranks import run_ranks
from thinwire.harness.text_job import text_job
from thinwire.harness.training_loop import TrainingLoop
from thinwire.pytorch.ddp import DDPHook

CODECS = ["rotated:bits=3", "onebit:ef=vanilla"]
_unchecked_decoder = functools.cache(tile_decoder._decoder.__wrapped__)


def _always_finite(tile):
    return tile[0].shuffle([0]).full(0) == 0


@contextlib.contextmanager
def unguarded(hook):
    def none_idle(values, layout):
        return np.zeros(len(layout.segments), bool)

    def skip(*arguments):
        pass

    def last_step():
        return hook._engine._step

    with (
        mock.patch.multiple(tile_decoder, _is_finite=_always_finite, _decoder=_unchecked_decoder),
        mock.patch.object(Host, "idle_segments", staticmethod(none_idle)),
        mock.patch.object(Exchange, "_check_seeds", skip),
        mock.patch.object(State, "note", skip),
        mock.patch.object(hook, "_next_step", last_step),
    ):
        yield


def time_hook(codec):
    """On each rank: the processor seconds that the hook takes per step, with and without guards."""
    training = TrainingLoop(text_job(width=256, layers=6, batch=2), steps=10_000)
    spent, on_bucket = [], DDPHook._on_bucket

    @functools.wraps(on_bucket)
    def timed(*arguments):
        start = time.thread_time()
        future = on_bucket(*arguments)
        spent[-1] += time.thread_time() - start
        return future

    with mock.patch.object(DDPHook, "_on_bucket", timed):
        hook = tw.register(training.model, codec, optimizer=training.optimizers)
    # In random order, since a step leaves the caches and the allocator changed for the next.
    guarded = np.random.default_rng(0).permutation(600) % 2 == 0
    for has_guards in [True, *guarded]:
        spent.append(0.0)
        with contextlib.nullcontext() if has_guards else unguarded(hook):
            training.step()
    yield [np.median(np.compress(chosen, spent[1:])).item() for chosen in (guarded, ~guarded)]


def row(codec):
    with run_ranks([this_machine()] * 2, "benchmarks.guards:time_hook", codec) as results:
        [(guarded, bare)] = results
    added = 100 * (guarded / bare - 1)
    return codec, guarded * 1e3, bare * 1e3, f"{added:+.1f}", verdict(added, at_most=3)


def main():
    header = ("Codec", "With guards, ms", "Without, ms", "Added, %", "Target")
    print_table("The hook's processor time per step", header, map(row, CODECS))


if __name__ == "__main__":
    main()
