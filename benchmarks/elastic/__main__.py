"""Workers that come and go: what a fault costs, the loss under many, and a soak."""

import argparse
import statistics

from benchmarks.elastic import churn, costs
from benchmarks.elastic.farm import context
from benchmarks.elastic.soak import soak
from benchmarks.timing import print_table

PARTS = "costs", "churn", "soak"
CODECS = {"trickle": "trickle", "default": None}


def soak_rows(codecs, faults, seed):
    for name in codecs:
        counts, compared, seconds = soak(CODECS[name], faults, seed)
        yield name, sum(counts.values()), compared, statistics.median(seconds), max(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--codecs", nargs="+", choices=CODECS, default=CODECS)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    context.set_forkserver_preload(["torch._dynamo", "benchmarks.elastic.churn"])
    if "costs" in options.only:
        print_table("A killed worker, and its return", costs.HEADER, costs.rows())
    if "churn" in options.only:
        rows = churn.rows(codecs=[CODECS[each] for each in options.codecs])
        print_table("Held-out loss", churn.HEADER, rows)
    if "soak" in options.only:
        header = ["Codec", "Faults", "Marks compared", "Recovery, median s", "Longest"]
        print_table("Soak", header, soak_rows(options.codecs, options.faults, options.seed))


if __name__ == "__main__":
    main()
