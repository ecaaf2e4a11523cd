"""`register(model, "auto")`, mostly on a simulated clock, so that no test depends on timing."""

import io
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import ddp
from support.ranks import run_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import thinwire as tw
from thinwire._kernels.devices import HOST
from thinwire.collectives import link
from thinwire.pytorch import auto

CODING_SECONDS = 1e-3
SLOW, FAST = 1e6, 1e10  # bytes per second; the model has 64 kB


def simulate(hook, speed):
    """Make steps seem to take what coding and a link of this speed would."""
    speed = speed if dist.get_rank() == 0 else 2 * speed  # ranks measure different things

    def now():
        so_far = ddp.exchanged(hook)
        coded = so_far.plain - so_far.sent > now.saved
        now.seconds += coded * CODING_SECONDS + (so_far.sent - now.sent) / speed
        now.sent, now.saved = so_far.sent, so_far.plain - so_far.sent
        return now.seconds

    now.sent = now.saved = now.seconds = 0
    auto.time = SimpleNamespace(perf_counter=now)
    auto.link_speed = lambda *_: speed


def choices(hook):
    return [(each["step"], each["codec"]) for each in hook.stats()["choices"]]


def test_it_follows_the_link_and_all_ranks_agree():
    def check(rank):
        model, hook = ddp.hooked(ddp.mlp(), " Auto ", bucket_cap_mb=0.01)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for speed in SLOW, 1.5 * SLOW, FAST, SLOW:
            simulate(hook, speed)
            ddp.train(model, optimizer, range(100 if hook.stats()["steps"] else 50))
        ddp.assert_same_on_all_ranks(ddp.weights(model))
        assert hook.stats()["choices"][0]["link_mbit"] == pytest.approx(8)
        return choices(hook)

    assert run_ranks(check, 3) == [[(15, "default"), (219, "none"), (303, "default")]] * 3


def test_a_close_call_is_settled_by_trying_both():
    def check(rank):
        model, hook = ddp.hooked(ddp.mlp(), "auto")
        simulate(hook, 2e7)
        auto.link_speed = lambda *_: FAST  # so that the probe alone cannot decide
        ddp.train(model, torch.optim.SGD(model.parameters(), 0.1), range(35))
        return choices(hook)

    assert run_ranks(check, 2) == [[(31, "default")]] * 2


def test_without_compression_it_is_plain_ddp_and_a_checkpoint_keeps_the_choice():
    def check(rank):
        model, hook = ddp.hooked(ddp.mlp(), "auto")
        simulate(hook, FAST)
        ddp.train(model, torch.optim.SGD(model.parameters(), 0.1), range(35))
        torch.save(hook.state_dict(), file := io.BytesIO())
        state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)

        model, resumed = ddp.hooked(ddp.mlp(), "auto")
        resumed.load_state_dict(state)
        plain = torch.nn.parallel.DistributedDataParallel(ddp.mlp())
        for each in model, plain:
            ddp.train(each, torch.optim.SGD(each.parameters(), 0.1), range(3))
        assert choices(resumed) == choices(hook) == [(31, "none")]
        before, after = map(ddp.exchanged, (hook, resumed))
        assert resumed.stats()["codec"] == "none"
        assert after.sent - before.sent == after.plain - before.plain > 0
        assert resumed.stats()["traffic"]["probes"] == {"sent": 2 * 3 * 2**18, "plain": 0}
        assert torch.equal(ddp.weights(model), ddp.weights(plain))
        for malformed in 5, [[1, True]], [[1, True, 0.0]], [["1", True, 1.0]]:
            with pytest.raises(ValueError, match="choices in the hook's state are malformed"):
                resumed.load_state_dict(state | {"choices": ({"auto": malformed},)})

    run_ranks(check, 2)


def test_real_measurements_end_in_one_choice_under_join_and_fsdp():
    def check(rank):
        model, hook = ddp.hooked(ddp.mlp(), "auto")
        with model.join():
            ddp.train(model, torch.optim.SGD(model.parameters(), 0.1), range(5 + 30 * rank))
        ddp.assert_same_on_all_ranks(ddp.weights(model))
        sharded = fully_shard(ddp.mlp(), mesh=init_device_mesh("cpu", (2,)))
        other = tw.register(sharded, "auto")
        ddp.train(sharded, torch.optim.SGD(sharded.parameters(), 0.1), range(35))
        return hook.stats()["choices"] + other.stats()["choices"]

    first, second = run_ranks(check, 2)
    assert len(first) == 2
    assert first == second


def test_ranks_whose_traffic_differs_probe_and_decide_alike():
    def check(rank):
        model, hook = ddp.hooked(torch.nn.Embedding(5000, 64, sparse=True), "auto")
        probes = []
        auto._PROBE_BYTES = 1, 1 << 23
        auto.link_speed = lambda transport, device, nbytes: probes.append(nbytes) or 1e5
        auto.time = SimpleNamespace(perf_counter=itertools.count().__next__)
        for _ in range(35):
            model.zero_grad()
            model(torch.arange(1 + 4000 * rank)).sum().backward()
        return probes, choices(hook)

    first, second = run_ranks(check, 2)
    assert first == second
    assert len(first[1]) == 1


def test_a_resumed_run_measures_its_own_link_at_once():
    def check(rank):
        model, hook = ddp.hooked(ddp.mlp(), "auto")
        hook.load_state_dict(
            hook.state_dict() | {"steps": 30, "choices": ({"auto": [[20, False, FAST]]},)}
        )
        simulate(hook, SLOW)
        ddp.train(model, torch.optim.SGD(model.parameters(), 0.1), range(15))
        return choices(hook)

    assert run_ranks(check, 2) == [[(20, "none"), (45, "default")]] * 2  # once that has settled


def test_hsdp_is_judged_by_the_exchanges_that_reach_the_replicas():
    def check(rank):
        with torch.device("meta"):  # as large models are built
            model = ddp.mlp()
        mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicas", "shards"))
        hook = tw.register(fully_shard(model, mesh=mesh), "auto")
        for parameter in model.to_empty(device="cpu").parameters():
            torch.nn.init.constant_(parameter, 0.01)
        simulate(hook, SLOW)
        for step in range(25):
            model.set_requires_all_reduce(step % 4 == 3)
            ddp.loss_of(model(ddp.batch(step))).backward()
        return choices(hook)

    assert run_ranks(check, 2) == [[(24, "default")]] * 2


def test_the_links_speed_leaves_out_latency_and_slow_tries():
    def measure(group):
        return link.link_speed(group.transport, HOST, 1000)

    # Each try reads the clock twice for one byte, and twice for all.
    ticks = [0, 5, 0, 9, 0, 2, 0, 6, 0, 3, 0, 30]
    transport = mock.Mock(peers=[1], size=1, gather=bytes)
    with mock.patch.object(link, "time", SimpleNamespace(perf_counter=iter(ticks).__next__)):
        assert link.link_speed(transport, HOST, 1000) == 1000 / (6 - 2)
    assert len(set(tw.run_local(measure, 3))) == 1


def test_only_register_takes_it():
    with pytest.raises(ValueError, match="'auto' is for register alone"):
        tw.encode(torch.zeros(3), "auto")
