"""Run fuzzers with bounds checks on, in processes under caps on memory and time."""

import argparse
import os
import pkgutil
import resource
import tempfile
import time

import numpy as np
from support.ranks import run_ranks

# Each fuzzer's function, ranks and cases.
FUZZERS = {
    "packets": ("fuzz.packets:packets", 1, 1_000_000),
    "models": ("fuzz.models:models", 1, 100_000),
    "codec-strings": ("fuzz.codec_strings:codec_strings", 1, 1_000_000),
    "codec-states": ("fuzz.states:codec_states", 1, 100_000),
    "hook-states": ("fuzz.states:hook_states", 2, 10_000),
}


def work(rank, function, numbers, seed, progress_file):
    from fuzz import harness

    progress = np.memmap(progress_file, np.int64)  # outlives a crash

    def noted():
        for progress[0] in harness.capped(numbers):
            yield progress[0]

    outcomes = harness.run(pkgutil.resolve_name(function)(quick=False), noted(), seed)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return outcomes, harness.count_kernels(), peak, time.process_time()


def fuzz(name, first, cases, seed):
    function, ranks, usual_cases = FUZZERS[name]
    numbers = range(first, first + (cases or usual_cases))
    with tempfile.NamedTemporaryFile() as file:
        progress = np.memmap(file.name, np.int64, "w+", shape=1)
        try:
            results = run_ranks(work, ranks, function, numbers, seed, file.name, timeout=86_400)
        except Exception as error:
            options = f"{name} --seed {seed} --first {progress[0]} --cases 1"
            error.add_note(f'To repeat the case: make fuzz ARGS="{options}"')
            raise
    outcomes, kernels, peak, seconds = results[0]
    print(
        f"{name}: no fault in {len(numbers):,} cases, {seconds:.0f} processor seconds, "
        f"{kernels} kernels, peak memory {peak // 1024} MiB"
    )
    for outcome, count in sorted(outcomes.items()):
        print(f"  {count:>9,} {outcome}", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("only", nargs="?", choices=FUZZERS, help="one fuzzer instead of all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--cases", type=int, help="how many cases")
    options = parser.parse_args()
    # Threads' stacks and buffers count against the cap on memory, so their number is fixed.
    os.environ.update(NUMBA_BOUNDSCHECK="1", OMP_NUM_THREADS="1", THINWIRE_THREADS="2")
    for name in [options.only] if options.only else FUZZERS:
        fuzz(name, options.first, options.cases, options.seed)


if __name__ == "__main__":
    main()
