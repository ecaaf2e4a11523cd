"""Finding the method that reaches a loss soonest, with as few training runs as possible."""

import math
import re
from typing import NamedTuple

TOLERANCE = 0.01
STRETCHES = (1, 1.5, 2.25)
SEEDS = 3


class Outcome(NamedTuple):
    """A method's time to the loss, in `stretch` times plain DDP's steps, or else a lower bound."""

    seconds: float
    method: str
    stretch: float
    reached: bool = False


def outcomes(method, gap, seconds):
    """Ever better guesses at one method's outcome. Each costs runs, and the last is the answer.

    `gap(method, stretch, seeds)` is the share by which its mean loss exceeds plain DDP's, and
    `seconds(method, stretch)` the time of such a run. One seed goes first, and the others follow.
    """

    def at(stretch, reached=False):
        return Outcome(seconds(method, stretch), method, stretch, reached)

    def excess(rung, seeds):
        return gap(method, STRETCHES[rung], seeds) - TOLERANCE

    rung = 0
    yield at(1)
    for seeds in (1, SEEDS):
        while not excess(rung, seeds) <= 0:  # a run that diverged gives NaN
            yield at(STRETCHES[rung])
            if (rung := rung + 1) == len(STRETCHES):
                return
        while rung and excess(rung - 1, seeds) <= 0:
            rung -= 1
        stretch = STRETCHES[rung]
        if rung and math.isfinite(above := excess(rung - 1, seeds)):
            below = excess(rung, seeds)
            stretch *= (STRETCHES[rung - 1] / stretch) ** (below / (below - above))
        yield at(stretch, reached=seeds == SEEDS)


def fastest(candidates, gap, seconds, ceiling=math.inf):
    """Each candidate's outcome, the best first. Only the one that looks fastest gets more runs.

    The search ends when that one has reached the loss, or looks slower than `ceiling`. Those that
    did not reach it follow, with lower bounds.
    """
    pending = {method: outcomes(method, gap, seconds) for method in candidates}
    known = {method: next(guesses) for method, guesses in pending.items()}
    while pending:
        leader = min(known[method] for method in pending)
        if leader.reached or leader.seconds > ceiling:
            break
        if better := next(pending[leader.method], None):
            known[leader.method] = better
        else:
            del pending[leader.method]
    return ranked(known.values())


def ranked(found):
    """Those that reached the loss, by time; then the others, by their bounds."""
    return sorted(found, key=lambda outcome: (not outcome.reached, outcome.seconds))


def neighbours(method):
    """A low-rank method at half and at twice its rank."""
    if not (match := re.search(r"(?<=rank=)\d+", method)):
        return []
    rank, (start, end) = int(match[0]), match.span()
    return [f"{method[:start]}{near}{method[end:]}" for near in (rank // 2, rank * 2) if near]
