"""Which history goes on when workers meet. Each works that out from the same standings."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from thinwire.collectives.elastic.history import Mark


class Standing(NamedTuple):
    job: dict[str, str]  # what all must have in common
    head: Mark
    prepared: Mark | None
    held: Mark  # as far as it can bring its own state: the head, unless there is a gap
    is_active: bool  # its state has been the job's, and it has been contributing
    is_away: bool
    company: int  # how many workers it last knew of

    def __bytes__(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def read(cls, data: bytes) -> "Standing":
        job, head, prepared, held, *rest = json.loads(data)
        return cls(job, Mark(*head), prepared and Mark(*prepared), Mark(*held), *rest)


class Verdict(NamedTuple):
    job: dict[str, str]
    head: Mark
    players: list[str]  # who take part in the rounds
    donors: list[str]  # those of them who hold the state, and contribute from the start
    doubt: str  # a reason to wait a while for other workers
    is_lost: bool  # there has been training, and nobody here holds any of it


def decide(standings: Mapping[str, Standing]) -> Verdict:
    """The job that most are running goes on, with the history that has the most work."""

    def merit(each: Standing, mark: Mark) -> tuple[int, int, bool, str]:
        return mark.work, mark.rounds, each.is_active, mark.digest

    def following(each: Standing) -> tuple[int, Mark]:
        return sum(o.is_active for o in standings.values() if o.job == each.job), each.head

    job = max(standings.values(), key=following).job
    alike = {name: each for name, each in standings.items() if each.job == job}
    first = max(alike.values(), key=lambda each: merit(each, each.head))
    at_top = [each for each in alike.values() if each.head == first.head]
    # A round that anyone has committed was prepared by all. So if all here have it, it counts.
    head = first.prepared or first.head
    if any(each.prepared != head for each in at_top):
        head = first.head
    holders = [
        name
        for name, each in alike.items()
        if each.held == head or (each.held == each.head and each.prepared == head)
    ]
    doubt, company = "", max(each.company for each in at_top)
    if not holders:
        best = max(alike.values(), key=lambda each: merit(each, each.held))
        head, doubt = best.held, "the workers that held the latest state have gone"
        holders = [name for name, each in alike.items() if each.held == head]
    elif 2 * len(alike) < company:
        doubt = f"only {len(alike)} of {company} workers are left, and they may be the ones cut off"
    players = [name for name, each in alike.items() if not each.is_away]
    present = [name for name in holders if name in players]
    donors = [name for name in present if alike[name].is_active]
    return Verdict(
        first.job, head, players, donors or present[:1], doubt, head.work == 0 < first.head.work
    )
