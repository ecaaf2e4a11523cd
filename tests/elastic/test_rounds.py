"""The protocol, over a network that delivers in any order and is cut at any moment."""

import functools
import random
from collections import deque
from types import SimpleNamespace

import pytest

from thinwire.collectives.elastic import meeting
from thinwire.collectives.elastic.history import History, Mark
from thinwire.collectives.elastic.meeting import View
from thinwire.collectives.elastic.rounds import Rounds, Terms
from thinwire.collectives.elastic.standings import Standing, decide


class Network:
    def __init__(self):
        self.wires, self.ends = {}, {}

    def lane(self, rank, peer, tag, deliver):
        wire, self.ends[peer, rank, tag] = (
            self.wires.setdefault((rank, peer, tag), deque()),
            deliver,
        )
        return SimpleNamespace(threads=[], send=wire.append, arrived=0)

    def deliver_one(self, draw):
        if busy := [route for route, wire in self.wires.items() if wire]:
            route = draw.choice(busy)
            self.ends[route](self.wires[route].popleft()[8:])
        return bool(busy)


def meet(workers, attempt, monkeypatch):
    monkeypatch.setattr(meeting, "Lane", (network := Network()).lane)
    for rank, each in enumerate(workers):
        with each.changed:
            each.open(View(attempt, tuple(w.name for w in workers), ""), rank)
    return network


@pytest.mark.parametrize("seed", range(150))
def test_a_round_counts_on_all_survivors_or_on_none(seed, monkeypatch):
    draw, landed = random.Random(seed), {}
    workers = [Rounds(f"w{i}", Terms({}, 1, 1e9, True), History(0)) for i in range(5)]
    for each in workers:
        each.history.head = each.history.landed = Mark(1, 1, "")
        each.is_active, landed[each] = True, []
    for attempt in range(3):
        network = meet(workers, attempt, monkeypatch)
        committed = [landed[each] + each.history.since(each.history.landed) for each in landed]
        while network.deliver_one(draw):
            pass
        for each in workers:
            assert each.is_active
            landed[each] += each.history.take()
        contents = [
            [(r.after, {n: bytes(m) for n, m in r.messages.items()}) for r in landed[each]]
            for each in workers
        ]
        assert all(each == contents[0] for each in contents)
        # Not even the dead had committed anything else.
        marks = [mark for mark, _ in contents[0]]
        assert all([r.after for r in own] == marks[: len(own)] for own in committed)
        for _ in range(draw.randrange(150)):
            with (speaker := draw.choice(workers)).changed:
                if speaker.may_speak:
                    speaker.speak(1, [draw.randbytes(3)])
            network.deliver_one(draw)
        workers = draw.sample(workers, len(workers) - 1)


def standing(work, name="x", *, held=None, active=True, company=0, away=False, job="a"):
    head = Mark(work, work, name)
    return Standing({"model": job}, head, None, held or head, active, away, company)


fresh = functools.partial(standing, 0, active=False)


def test_fresh_workers_never_give_the_state_however_many_they_are():
    newcomers = {f"new {i}": fresh("z" * i) for i in range(1, 6)}
    for old in standing(0, ""), standing(5, active=False):
        assert decide(newcomers | {"old": old}).donors == ["old"]


def test_old_checkpoints_do_not_outvote_a_worker_that_went_on():
    restarted = {name: standing(10, active=False) for name in "abc"}
    assert decide(restarted | {"d": standing(90)}).donors == ["d"]


def test_a_minority_waits_for_the_others_and_half_do_not():
    assert "1 of 3" in decide({"a": standing(9, company=3)}).doubt
    assert not decide({name: standing(9, company=4) for name in "ab"}).doubt


def test_without_a_holder_of_the_latest_state_the_best_that_is_left_serves():
    waiting = standing(90, held=Mark(0, 0, "own"), active=False)
    assert decide({"a": waiting}).is_lost
    verdict = decide({"a": waiting, "b": standing(40, active=False)})
    assert (verdict.head.work, verdict.donors, verdict.is_lost) == (40, ["b"], False)
    assert verdict.doubt


def test_those_of_another_job_or_away_take_no_part():
    standings = {"a": standing(9), "b": standing(9, away=True), "c": standing(3, job="b")}
    assert decide(standings).players == ["a"]
    assert decide(standings | {"c": standing(999, job="b", active=False)}).players == ["a"]
