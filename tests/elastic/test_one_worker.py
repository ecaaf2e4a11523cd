"""What a worker refuses, and what it does on its own."""

import copy
import io
import os
from types import SimpleNamespace

import pytest
import torch
from support.ranks import run_ranks
from torch import nn
from torch.optim.lr_scheduler import LinearLR, MultiStepLR, SequentialLR

pytest.importorskip("torchft")

from torchft.coordination import LighthouseServer

import thinwire as tw
from thinwire.integrations.torchft import register
from thinwire.pytorch.elastic.belongings import Belongings, packed, unpacked

pytestmark = pytest.mark.torchft
both = pytest.mark.parametrize("codec", ["trickle", None])


@pytest.fixture
def worker(monkeypatch):
    monkeypatch.setattr(os, "environ", {**os.environ})
    hooks = []

    def make(codec, address="http://127.0.0.1:{}", **options):
        server = LighthouseServer("127.0.0.1:0", 1)
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 200), nn.Tanh(), nn.Linear(200, 8))
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        url = address.format(server.address().rpartition(":")[2])
        hook = register(model, codec, **{"optimizer": optimizer, "lighthouse": url, **options})
        hooks.append((hook, server))
        return model, optimizer, hook

    yield make
    for hook, server in hooks:
        hook.close()
        server.shutdown()


def step(model, optimizer, forward=None):
    optimizer.zero_grad()
    ((forward or model)(torch.eye(8)) - 1).square().mean().backward()
    optimizer.step()


@both
def test_alone_it_trains_as_without_thinwire(codec, worker):
    model, optimizer, hook = worker(codec, " HTTP://127.0.0.1:{}/ ")
    plain = copy.deepcopy(model)
    torch.save(model, io.BytesIO())
    plain_optimizer = torch.optim.Adam(plain.parameters(), 1e-2)
    for _ in range(40):
        step(model, optimizer)
        step(plain, plain_optimizer)
    hook.sync()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=1e-4, rtol=0)
    assert (hook.steps, hook.stats()["workers"]) == (40, [hook.stats()["name"]])
    with pytest.raises(RuntimeError, match="load before the first step"):
        hook.load_state_dict(hook.state_dict())


def test_weights_that_are_not_the_checkpoints_do_not_count_as_progress(worker):
    model, optimizer, hook = worker("trickle")
    for _ in range(20):
        step(model, optimizer)
    hook.sync()
    other, _, resumed = worker("trickle", "127.0.0.1:{}")
    resumed.load_state_dict(hook.state_dict())
    other(torch.eye(8))
    torch.testing.assert_close(other.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_a_change_after_sync_is_kept(worker):
    model, optimizer, hook = worker("trickle")
    step(model, optimizer)
    hook.sync()
    model[0].bias.data.fill_(3)
    model(torch.eye(8))
    assert (model[0].bias == 3).all()


@both
def test_steps_that_would_go_unnoticed_are_refused(codec, worker):
    model, optimizer, _ = worker(codec)
    step(model, optimizer)
    with pytest.raises(RuntimeError, match="model that was registered"):
        step(model, optimizer, model.forward)


def test_accumulation_goes_on_after_a_skipped_step(worker):
    model, optimizer, hook = worker(None)
    for _ in range(2):
        with hook.no_sync():
            loss = model(torch.eye(8)).sum()
            optimizer.zero_grad(set_to_none=False)
            loss.backward()
        model(torch.eye(8)).sum().backward()
    assert hook.steps == 2


def test_a_donor_offers_a_frozen_tensor_that_has_moved(worker):
    *_, hook = worker(None)
    teacher = hook._frozen["teacher"] = nn.Parameter(torch.zeros(10**5), requires_grad=False)
    request = {"digests": hook._digests(["frozen teacher"])}
    assert not hook._offer(request)["parts"]
    teacher.data.lerp_(torch.ones(10**5), 0.01)
    assert [*hook._offer(request)["parts"]] == ["frozen teacher"]


def test_a_newcomer_follows_a_schedule_with_milestones():
    def belongings():
        optimizer = torch.optim.SGD([torch.zeros(1)], 1)
        parts = LinearLR(optimizer), MultiStepLR(optimizer, [2])
        return Belongings([optimizer], {"lr": SequentialLR(optimizer, [*parts], [3])})

    newcomer = belongings()
    newcomer.load_progress(unpacked(packed(belongings().progress())))
    for _ in range(6):
        newcomer.optimizers[0].step()
        newcomer.extras["lr"].step()
    assert newcomer.groups[0]["lr"] == pytest.approx(0.1)


def test_accumulation_needs_no_sync(worker):
    model, _, hook = worker(None)
    inputs = torch.eye(8, requires_grad=True)
    torch.autograd.grad(model(inputs).sum(), inputs)
    model(inputs).sum().backward()
    assert hook.steps == 1
    with pytest.raises(RuntimeError, match="no_sync"):
        model(inputs).sum().backward()


def test_trickle_refuses_a_scheduler_that_a_newcomer_would_not_get(worker):
    _, optimizer, hook = worker("trickle")
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda steps: steps / 10)
    with pytest.raises(ValueError, match="pass the scheduler"):
        hook.join()
    everything = SimpleNamespace(
        state_dict=lambda: {"inner": scheduler.state_dict()}, load_state_dict=None
    )
    for extra in scheduler, everything:
        Belongings([optimizer], {"any name": extra}).check_has_scheduler()


def test_too_few_workers_wait_and_then_say_why(worker):
    model, optimizer, _ = worker("trickle", min_workers=2, timeout=1)
    with pytest.raises(tw.PeerError, match="1 of at least 2 workers"):
        step(model, optimizer)


class Unsendable:
    load_state_dict = None

    def state_dict(self):
        return {"call": print}


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"codec": "lowrank:rank=4"}, ValueError, "cannot follow a change of workers"),
        ({"codec": "auto"}, ValueError, "cannot follow a change of workers"),
        ({"lighthouse": "https://127.0.0.1"}, ValueError, "must be like"),
        ({"lighthouse": None}, ValueError, "name the Lighthouse"),
        ({"min_workers": 0}, ValueError, "min_workers"),
        ({"optimizer": None}, TypeError, "pass the optimizer"),
        ({"extras": {"step": 3}}, TypeError, "no state_dict"),
        ({"extras": {"odd": Unsendable()}}, TypeError, "'odd'.* nothing is pickled"),
    ],
)
def test_bad_arguments(options, error, cause, worker):
    with pytest.raises(error, match=cause):
        worker(**{"codec": "trickle", **options})


def test_shards_of_a_model_or_an_optimizer_are_refused():
    def check(rank):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.optim import ZeroRedundancyOptimizer

        model = nn.Linear(8, 8)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD)
        with pytest.raises(ValueError, match="ZeRO's is sharded"):
            register(model, optimizer=optimizer, lighthouse="127.0.0.1")
        with pytest.raises(TypeError, match="must hold the whole model"):
            register(fully_shard(model), optimizer=optimizer, lighthouse="127.0.0.1")

    run_ranks(check, 1)


def test_a_rough_copy_of_adams_state_gives_nearly_the_same_step():
    scales = 10 ** torch.linspace(-7, 2, 4096) * (torch.arange(4096) % 9 > 0)
    weights = [nn.Parameter(torch.zeros(4096)) for _ in range(2)]
    donor, newcomer = (torch.optim.Adam([each], eps=1e-12) for each in weights)
    for _ in range(30):
        weights[0].grad = scales * (1 + torch.randn(4096))
        donor.step()
    packet = bytes(tw.encode(Belongings([donor], {}).memory(roughly=True), "exact"))
    assert len(packet) < 1.2 * 4096
    Belongings([newcomer], {}).load_memory(tw.decode(packet))
    assert not newcomer.state[weights[1]]["exp_avg"].any()
    for each, optimizer in zip(weights, (donor, newcomer), strict=True):
        each.data.zero_()
        optimizer.state[each]["exp_avg"].zero_()
        each.grad = scales / 100
        optimizer.step()
    torch.testing.assert_close(*weights, rtol=0.05, atol=0)
