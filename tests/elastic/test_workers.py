"""Real workers that are killed, frozen and cut off."""

import os
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
import support.ranks
import torch
import torch.distributed as dist
from support.cli import needs_shaping
from torch import nn

torchft = pytest.importorskip("torchft")

from benchmarks.elastic.farm import Farm  # noqa: E402
from benchmarks.elastic.small_job import SmallJob, digest, end, have_met  # noqa: E402
from benchmarks.elastic.soak import soak  # noqa: E402
from thinwire.integrations.torchft import register  # noqa: E402

pytestmark = pytest.mark.torchft
both = pytest.mark.parametrize("codec", ["trickle", None])


def patient_farm(machines, **options):
    """A busy machine makes no worker count as lost here. Only one that has died does."""
    return Farm(machines, heartbeat_timeout=60, join_timeout=60, **options)


def started(farm, job, names, **options):
    workers = [farm.start(i, job.run, farm.url, name) for i, name in enumerate(names)]
    farm.until(lambda: have_met(workers), **options)
    return workers


def log_of(worker):
    return [line for event in worker.events for line in event.get("log", ())]


@both
def test_the_others_go_on_and_a_newcomer_catches_up(codec):
    job = SmallJob(codec, sleep=0.01)
    with Farm(3, heartbeat_timeout=4, join_timeout=60) as farm:
        first, *others = started(farm, job, "abc")
        farm.until(lambda: first.steps > 60)
        first.kill()
        farm.until(lambda: have_met(others))
        newcomer = farm.start(0, job.run, farm.url, "d")
        farm.until(lambda: have_met([newcomer, *others]))
        assert newcomer.events[0]["steps"] > 60
        assert newcomer.events[0]["loss"] < 0.5  # it is over 1 at first
        for each in others:
            steps = [event["steps"] for event in each.events]
            assert steps == sorted(steps)
            changes = Counter(line.partition(";")[0] for line in log_of(each))
            assert changes[f"thinwire: worker {first.latest('name')} is lost"] == 1
            assert changes[f"thinwire: worker {newcomer.latest('name')} takes part"] == 1
        assert end(farm, [newcomer, *others], 20) > 10


def test_the_dead_are_not_waited_for_until_their_heartbeats_expire():
    with Farm(2, heartbeat_timeout=1000, join_timeout=1000) as farm:
        first, second = started(farm, SmallJob(None, sleep=0.01), "ab")
        first.kill()
        farm.until(lambda: have_met([second]))
        end(farm, [second], 3)


def test_trickle_keeps_stepping_and_a_worker_that_returns_gets_only_the_difference():
    job = SmallJob("trickle:bits=0.02,every=4", width=512, sleep=0.01)
    with Farm(3, join_timeout=60) as farm:
        frozen, *others = workers = started(farm, job, "abc")
        # By then their kernels are compiled, which could take all the time that follows.
        farm.until(lambda: have_met(workers) and frozen.latest("mark")[1] > 2)
        frozen.freeze()
        earlier = len(others[0].events)
        farm.until(lambda: have_met(others))
        steps = others[0].steps
        farm.until(lambda: others[0].steps > steps + 20)
        marks = Counter(e["mark"] for e in others[0].events[earlier:] if len(e["workers"]) == 3)
        assert max(marks.values()) > 20  # steps without an exchange
        before, rounds = frozen.latest("bytes_fetched"), frozen.latest("mark")[1]
        frozen.freeze(False)
        farm.until(lambda: frozen.steps > steps and have_met(workers))
        messages, values = 2 * (frozen.latest("mark")[1] - rounds), 512 * 552
        assert 0 < frozen.latest("bytes_fetched") - before < messages * values * 0.1 / 8 + 10_000
        end(farm, workers, 10)


@both
def test_a_worker_whose_training_stalls_stands_down_and_comes_back(codec):
    job = SmallJob(codec, sleep=0.01, options={"patience": 1})
    with patient_farm(2) as farm:
        slow, quick = workers = started(farm, job, "ab")
        slow.stall()
        farm.until(lambda: have_met([quick]))
        steps = quick.steps
        slow.stall(False)
        farm.until(lambda: slow.steps > steps and have_met(workers))
        end(farm, workers, 10)


@both
def test_a_checkpoint_resumes_at_another_number_of_workers(codec, tmp_path):
    job, saved = SmallJob(codec, sleep=0.005), tmp_path / "run.pt"
    with patient_farm(2) as farm:
        workers = started(farm, job, "ab")
        farm.until(lambda: workers[0].steps > 100)
        workers[0].tell(("save", saved))
        farm.until(lambda: workers[0].latest("saved"))
        steps = workers[0].latest("saved")
    with patient_farm(3) as farm:
        job = replace(job, options={"min_workers": 3})
        files = None, saved, saved  # one machine is new
        workers = [farm.start(i, job.run, farm.url, None, file) for i, file in enumerate(files)]
        farm.until(lambda: have_met(workers))
        assert all(each.events[0]["steps"] > steps for each in workers)
        assert all(each.events[0]["loss"] < 0.5 for each in workers)
        fetched = sorted(each.latest("bytes_fetched") for each in workers)
        assert fetched[0] == 0 < fetched[1] < fetched[2] / 3
        end(farm, workers, 10)


@needs_shaping
def test_a_fresh_worker_does_not_go_on_from_its_own_weights_when_its_donor_dies():
    job = SmallJob(width=1024, options={"patience": 1})
    with patient_farm(2, mbit=10) as farm:
        [donor] = started(farm, job, "a")
        farm.until(lambda: donor.latest("mark")[0])
        newcomer = farm.start(1, job.run, farm.url)
        farm.until(lambda: newcomer.link_bytes()[0] > 300_000)
        donor.kill()
        farm.finish(newcomer, raising=False)
        assert "PeerError: the workers that held the latest state have gone" in newcomer.error
        assert not newcomer.events


@needs_shaping
def test_a_state_starves_neither_heartbeats_nor_exchanges_and_only_the_link_is_listened_on():
    job = SmallJob(width=768, sleep=0.05, options={"min_workers": 2})
    with Farm(3, mbit=10, heartbeat_timeout=2, join_timeout=60) as farm:
        old = started(farm, job, "ab")
        newcomer = farm.start(2, job.run, farm.url)
        farm.until(lambda: newcomer.link_bytes()[0] > 300_000)
        rounds = old[0].latest("mark")[1]
        farm.until(lambda: newcomer.link_bytes()[0] > 3_000_000)
        assert old[0].latest("mark")[1] > rounds + 1
        farm.until(lambda: have_met([*old, newcomer]))
        assert not any("lost" in line for each in old for line in log_of(each))
        assert 4 < newcomer.latest("bytes_fetched") / (768 * 808) < 5.2
        network = Path(f"/proc/{newcomer.machine.holder}/net")
        rows = (row.split() for kind in ("tcp", "tcp6") for row in (network / kind).open())
        assert {row[1].partition(":")[0] for row in rows if row[3] == "0A"} == {"030200C0"}


@needs_shaping
def test_a_minority_with_the_lighthouse_commits_nothing_while_the_others_may_return():
    job = SmallJob(sleep=0.02)
    with Farm(3, mbit=100, join_timeout=60) as farm:
        alone, *others = workers = started(farm, job, "abc")
        for each in others:
            each.cut_off()
        farm.wait(2.5)
        assert alone.latest("mark")[1] <= min(each.latest("mark")[1] for each in others) + 1
        fetched, rounds = [each.latest("bytes_fetched") for each in others], alone.latest("mark")[1]
        for each in others:
            each.cut_off(False)
        farm.until(lambda: all(each.latest("mark")[1] > rounds + 5 for each in workers))
        assert all(
            o.latest("bytes_fetched") < n + 20_000 for o, n in zip(others, fetched, strict=True)
        )


def test_a_worker_of_another_job_is_turned_away():
    with Farm(3, heartbeat_timeout=2, join_timeout=60) as farm:
        workers = started(farm, job := SmallJob(), "ab")
        farm.until(lambda: workers[0].latest("mark")[0])
        farm.finish(other := farm.start(2, replace(job, width=32).run, farm.url), raising=False)
        assert "differs from the running job in its model" in other.error
        end(farm, workers, 10)


class Forgetful(SmallJob):
    def register(self, model, url, extras, **options):
        extras["lr"].gamma = 0.999 if options["name"] == "new" else 0.9995
        return super().register(model, url, **options)


def test_a_worker_that_takes_other_steps_is_turned_away():
    by_value()
    with patient_farm(2) as farm:
        [old] = started(farm, job := Forgetful(None), ["old"])
        farm.finish(new := farm.start(1, job.run, farm.url, "new"), raising=False)
        assert re.search("differ from old:.* in its learning rate", new.error)
        farm.until(lambda: have_met([old]))


class Evaluating(SmallJob):
    def register(self, model, url, **options):
        self.hook = super().register(model, url, **options)
        return self.hook

    def run(self, *arguments):
        for event in super().run(*arguments):
            yield event
            if "final" not in event and self.hook.steps % 40 == 0:
                self.hook.sync()


def test_a_worker_that_misses_the_end_of_a_sync_does_not_wait_for_the_next():
    by_value()
    with Farm(2, heartbeat_timeout=0.5) as farm:
        slow, quick = workers = started(farm, Evaluating(steps=200), "ab")
        slow.stall()
        farm.until(lambda: quick.steps == 40)
        farm.wait(0.1)
        quick.freeze()
        slow.stall(False)
        farm.until(lambda: slow.steps > 85)
        quick.freeze(False)
        farm.until(lambda: all(each.latest("final") for each in workers))
        assert slow.latest("final") == quick.latest("final")


class OneOfTwoRanks(SmallJob):
    def distribute(self, model):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", self.store.as_uri(), rank=self.rank, world_size=2)
        return nn.parallel.DistributedDataParallel(model)


def by_value():
    support.ranks.pickled_by_value(print)


@both
def test_a_worker_of_two_ranks(codec, tmp_path):
    by_value()
    with patient_farm(2) as farm:
        [single] = started(farm, SmallJob(codec, steps=150), "a")
        farm.until(lambda: single.steps > 20)
        ranks = []
        for rank in range(2):
            job = OneOfTwoRanks(codec, steps=150)
            job.rank, job.store = rank, tmp_path / "store"
            ranks.append(farm.start(1, job.run, farm.url))
        farm.until(lambda: all(each.latest("final") for each in (single, *ranks)))
        first, second = ([(e["steps"], e.get("weights")) for e in each.events] for each in ranks)
        assert first == second
        assert 20 < first[0][0] < 150
        assert len({each.latest("final") for each in (single, *ranks)}) == 1


class Clamped(SmallJob):
    def register(self, model, url, **options):
        weight, optimizer = model[0].weight, options["optimizer"]
        self.bound = weight.data.clamp_(-0.05, 0.05).max()

        def check(*_):
            assert weight.abs().max() <= self.bound

        def step(step=optimizer.step):
            step()
            weight.data.clamp_(-0.05, 0.05)

        model[0].register_forward_pre_hook(check)
        optimizer.step = step
        hook = super().register(model, url, **options)
        hook.close = lambda close=hook.close: (check(), close())
        return hook


def test_a_bound_that_is_set_after_each_step_holds_in_every_pass_and_after_sync():
    by_value()
    with patient_farm(2) as farm:
        workers = started(farm, Clamped(sleep=0.005, options={"min_workers": 2}), "ab")
        end(farm, workers, 100)


class Unclipped(SmallJob):
    def register(self, model, url, **options):
        hook = super().register(model, url, **options)

        def close(close=hook.close):
            point = hook.state_dict()["choices"][0]["worker"]["point"]
            assert digest(point) == digest(model.parameters())
            close()

        hook.close = close
        return hook

    def run(self, url, name):
        yield from super().run(url, name)
        yield {"closed": True}


def test_a_worker_that_waits_in_sync_gets_all_that_one_who_then_leaves_has_learned():
    by_value()
    with patient_farm(2) as farm:
        waiting, other = started(farm, Unclipped(sleep=0.005), "ab")
        waiting.tell(("end", steps := other.steps))
        farm.until(lambda: other.steps > steps + 200)
        other.kill()
        farm.until(lambda: waiting.latest("closed"))
        assert waiting.steps < steps + 100


class Managed(SmallJob):
    def register(self, model, url, name, **options):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        self.store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        manager = torchft.Manager(
            *(torchft.ProcessGroupGloo(timedelta(seconds=10)), None, None, 2),
            **{"rank": 0, "world_size": 2, "hostname": "127.0.0.1", "replica_id": name},
            **{"store_addr": "127.0.0.1", "store_port": self.store.port, "lighthouse_addr": url},
        )
        return register(model, self.codec, manager=manager, **options)


def test_a_users_manager():
    by_value()
    with Farm(3, join_timeout=60) as farm:
        first, *others = started(farm, Managed(), "abc")
        assert min(len(event["workers"]) for event in first.events) >= 2
        first.kill()
        farm.until(lambda: have_met(others))
        end(farm, others, 10)


def some_steps(url, seeds):
    """Each seed is a worker's data. With several, this is their plain mean in one process."""
    torch.manual_seed(0)
    model = nn.ModuleDict({name: nn.Linear(8, 8).double() for name in ("all", "one", "none")})
    model.forward = lambda x, seed: {"y": model["one"](x) if seed else model["all"](x)}
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.1)
    hook = url and register(model, "none", optimizer=optimizer, lighthouse=url, min_workers=2)
    for step in range(5):
        optimizer.zero_grad()
        for seed in seeds:
            data = torch.randn(2, 4, 8, generator=torch.Generator().manual_seed(seed + 2 * step))
            first, second = data.double()
            with hook.no_sync() if hook else torch.enable_grad():
                (model(first, seed)["y"].square().sum() / len(seeds)).backward()
            (model(second, seed)["y"].square().sum() / len(seeds)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    yield {"weights": [each.tolist() for each in model.parameters()]}
    yield {"digest": digest(model.parameters())}
    if hook:
        hook.close()


def test_each_step_has_the_mean_of_all_gradients_as_under_ddp():
    by_value()
    with patient_farm(2) as farm:
        farm.finish(*(workers := [farm.start(i, some_steps, farm.url, [i]) for i in range(2)]))
    expected = next(some_steps(None, [0, 1]))["weights"]
    torch.testing.assert_close(workers[0].latest("weights"), expected, rtol=1e-12, atol=1e-12)
    assert workers[0].latest("digest") == workers[1].latest("digest")


@both
@needs_shaping
def test_a_slice_of_the_soak(codec):
    counts, compared, _ = soak(codec, faults=4, seed=1)
    assert len(counts) == 4
    assert compared > 10


def test_the_example():
    command = [sys.executable, Path(__file__).parents[2] / "examples/workers_come_and_go.py"]
    output = subprocess.check_output(command, text=True, timeout=support.ranks.PATIENCE)
    assert re.search(r"is lost; 1 in all.*step [1-9]\d+, from", output, re.S)
    first, second = re.findall(r"ends with a loss of (\S+)", output)
    assert first == second
    assert float(first) < 0.05
