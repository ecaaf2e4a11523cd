"""Start-up, round trips, time to the same loss and predictions, on links with latency."""

import argparse
from pathlib import Path

from benchmarks.runs import Results
from benchmarks.sites import advice, round_trips, starting, to_loss
from benchmarks.time_to_loss import COMPARED_JOBS, fetch
from benchmarks.timing import print_table

MBIT, ROUND_TRIP = 100, 0.05
PARTS = "starting", "round-trips", "loss", "advice"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--log", type=Path, help="append each run here; skip those already here")
    options = parser.parse_args()
    results = Results(options.log)
    if "starting" in options.only:
        print_table("Starting", starting.HEADER, starting.rows(results, MBIT, ROUND_TRIP))
    if "round-trips" in options.only:
        print_table("Round trips", round_trips.HEADER, round_trips.rows(results))
    if "loss" in options.only:
        fetch(COMPARED_JOBS)
        rows = (to_loss.FarStudy(results, name, MBIT, ROUND_TRIP).row() for name in COMPARED_JOBS)
        print_table("Seconds added on the way to plain DDP's loss", to_loss.HEADER, rows)
    if "advice" in options.only:
        print_table(
            "Milliseconds per step, and advise's error", advice.HEADER, advice.rows(results)
        )


if __name__ == "__main__":
    main()
