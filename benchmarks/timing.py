"""Timing on a noisy machine, and printing the results."""

import time
import timeit


def best_times(calls, seconds=0.1, rounds=5):
    """The best seconds per call of each named function, given about `seconds` apiece.

    The functions take turns, so that a noisy spell hits them all and their ratios hold.
    """
    repeats = {}
    for name, call in calls.items():
        for _ in range(2):  # compiles, records a program, and touches fresh pages
            call()
        start = time.perf_counter()
        call()
        repeats[name] = max(1, int(seconds / rounds / (time.perf_counter() - start)))
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        for name, call in calls.items():
            best[name] = min(best[name], timeit.timeit(call, number=repeats[name]) / repeats[name])
    return best


def verdict(measured, *, at_least=None, at_most=None):
    """A target, and whether `measured` meets it."""
    if at_least is not None:
        return f">= {at_least}: {'met' if measured >= at_least else 'MISSED'}"
    return f"<= {at_most}: {'met' if measured <= at_most else 'MISSED'}"


def print_table(title, header, rows):
    """Print Markdown, row by row as results arrive."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{' --- |' * len(header)}", flush=True)
    for row in rows:
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)
