import copy
import functools
import inspect
import io
import os

import pytest
import torch
import torch.distributed as dist
from support.ddp import exchanged
from support.ranks import run_ranks
from torch import nn
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import thinwire as tw

FEEDBACK = tw.ErrorFeedback(tw.Rotated(4))
# Replicas and shards, as in HSDP, or just shards.
MESHES = [(3,), (2, 2)]


class Net(nn.Module):
    """No size divides evenly, and some ranks own nothing of the head."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(101, 36)
        self.first, self.second = nn.Linear(36, 77), nn.Linear(77, 36)
        self.branch = nn.Linear(36, 36)
        self.head = nn.Linear(36, 1)

    def forward(self, ids, branch=True, repeats=1):
        hidden = self.table(ids)
        for _ in range(repeats):
            hidden = self.second(self.first(hidden).tanh())
        return self.head(hidden + self.branch(hidden) if branch else hidden).float().square().mean()


def make_mesh(shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])


def sharded(mesh, shard=fully_shard, **options):
    torch.manual_seed(0)
    model = Net()
    for module in (model.table, model.first, model.second, model):
        shard(module, mesh=mesh, **options)
    return model


def batch(step=0):
    """Ids below 60, so the last rows of the table are never used."""
    generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
    return torch.randint(60, [16], generator=generator)


def gradients(model):
    named = model.named_parameters()
    return {name: each.grad.full_tensor() for name, each in named if each.grad is not None}


def weights(model):
    return torch.cat([each.detach().full_tensor().flatten() for each in model.parameters()])


def error(ours, exact):
    return ((ours - exact).norm() / exact.norm()).item()


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(batch(step)).backward()
        optimizer.step()


def on_mesh(fn, shape, *args):
    size = shape[0] * shape[-1] if len(shape) > 1 else shape[0]
    return run_ranks(lambda rank: fn(make_mesh(shape), *args), size)


def once(model):
    model(batch()).backward()


def settle(model):
    """Take the default to a step in which it has come down and does not look. Nothing moves."""
    optimizer = torch.optim.SGD(model.parameters(), 0)
    for step in range(9):
        model(batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()


def accumulating(set_option):
    def run(model):
        for step in range(3):
            getattr(model, set_option)(step == 2)
            model(batch(step)).backward()

    return run


def twice(model):
    once(model)
    model(batch(1)).backward()


def without_branch(model):
    model(batch(), branch=False).backward()


def zeroing_unused(model):
    model.set_reduce_scatter_unused_params(True)
    model(batch(), branch=dist.get_rank() == 0).backward()


def thawing(model):
    model.first.weight.requires_grad_(False)
    once(model)
    model.first.weight.requires_grad_(True)
    once(model)


def recomputing(model):
    """One backward pass reduces the layer twice."""
    model.first.forward = functools.partial(checkpoint, model.first.forward, use_reentrant=True)
    model(batch(), repeats=2).backward()


def stepping_in_backward(model):
    def halve(parameter):
        parameter.grad /= 2

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(halve)
    once(model)


def after_a_failed_backward(model):
    def fail(module, inputs, output):
        output.register_hook(lambda gradient: 1 / 0)

    with model.first.register_forward_hook(fail), pytest.raises(ZeroDivisionError):
        once(model)
    model.reset_iter_state()
    model.zero_grad()
    model(batch(1)).backward()


def finalising(holds_back):
    def run(model):
        model.set_manual_backward_finalization(True)
        for step in range(2):
            model.set_requires_gradient_sync(not holds_back)
            model(batch(2 * step)).backward()
            model(batch(2 * step + 1)).backward()
            model.set_requires_gradient_sync(True)
            model.finalize_backward(async_op=True).wait() if step else model.finalize_backward()

    return run


def with_narrow_gradients(model):
    model.head.weight.grad_dtype = model.first.bias.grad_dtype = torch.bfloat16
    twice(model)


def by_columns(parameter):
    return Shard(1) if parameter.shape[1:] == (36,) else None


CASES = {
    "plain": ({}, once),
    "accumulation": ({}, twice),
    "no sync": ({}, accumulating("set_requires_gradient_sync")),
    "no all-reduce": ({}, accumulating("set_requires_all_reduce")),
    "unused": ({}, without_branch),
    "unused as zeros": ({}, zeroing_unused),
    "frozen, then thawed": ({}, thawing),
    "reentrant checkpoints": ({}, recomputing),
    "hooks": ({}, stepping_in_backward),
    "failed backward": ({}, after_a_failed_backward),
    "by columns": ({"shard_placement_fn": by_columns}, once),
    "offloaded": ({"offload_policy": CPUOffloadPolicy(pin_memory=False)}, twice),
    "bfloat16": ({"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}, once),
    "float16": ({"mp_policy": MixedPrecisionPolicy(reduce_dtype=torch.float16)}, once),
    "bfloat16, reduced in float32": (
        {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
        accumulating("set_requires_gradient_sync"),
    ),
}
# Older releases of PyTorch lack the calls that these cases make.
CAN_ZERO_UNUSED = hasattr(FSDPModule, "set_reduce_scatter_unused_params")
if not CAN_ZERO_UNUSED:
    del CASES["unused as zeros"]
if not hasattr(FSDPModule, "reset_iter_state"):
    del CASES["failed backward"]
if hasattr(FSDPModule, "finalize_backward"):
    CASES["finalised by hand"] = {}, finalising(holds_back=False)
    CASES["reduced only when finalised"] = {}, finalising(holds_back=True)
    CASES["grad_dtype"] = {}, with_narrow_gradients


@pytest.mark.parametrize("shape", [*MESHES, (1,), (2, 1)])
def test_without_compression_gradients_are_those_of_fsdp(shape):
    def compare(mesh):
        for case, (options, run) in CASES.items():
            plain, model = sharded(mesh, **options), sharded(mesh, **options)
            tw.register(model, "none")
            # FSDP by itself adds what a failed pass has left behind to the next one.
            (plain(batch(1)).backward() if run is after_a_failed_backward else run(plain))
            run(model)
            exact, ours = gradients(plain), gradients(model)
            assert ours.keys() == exact.keys(), case
            for name in exact:
                assert ours[name].dtype == exact[name].dtype, (case, name)
                rounding = 1e-2 if case in ("bfloat16", "float16") else 1e-6
                assert error(ours[name], exact[name]) < rounding, (case, name)

        plain, model = sharded(mesh), sharded(mesh)
        tw.register(model, "none")
        model.first.set_gradient_divide_factor(5.0)
        once(plain), once(model)
        total = gradients(plain)["first.weight"] * mesh.size()
        assert error(gradients(model)["first.weight"], total / 5) < 1e-6

    on_mesh(compare, shape)


@pytest.mark.parametrize("shape", MESHES)
@pytest.mark.parametrize(("codec", "limit"), [("rotated:bits=4", 0.2), (None, 0.4)])
def test_default_codec(shape, codec, limit):
    """The default may have a bit less, which doubles the error, and gives some tensors more."""

    def check(mesh):
        plain, model = sharded(mesh), sharded(mesh)
        hook = tw.register(model, codec)
        if codec is None:
            settle(model)
        before = hook.stats()
        once(plain), once(model)
        exact, ours = gradients(plain), gradients(model)
        for name in ("table.weight", "first.weight", "second.weight"):
            assert 0.01 < error(ours[name], exact[name]) < limit, name
        for name in ("first.bias", "head.weight"):
            assert error(ours[name], exact[name]) < 1e-6, name
        assert torch.equal(ours["table.weight"].any(dim=1), exact["table.weight"].any(dim=1))
        assert not ours["table.weight"][60:].any()
        now, earlier = (each["traffic"]["exchanges"] for each in (hook.stats(), before))
        plain, sent = (now[key] - earlier[key] for key in ("plain", "sent"))
        assert hook.stats()["steps"] - before["steps"] == 1
        assert plain > (3.5 if codec else 2.5) * sent > 0
        return ours["first.weight"]

    first, *others = on_mesh(check, shape)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("shape", MESHES)
def test_low_rank_factors_deliver_the_gradient_over_time(shape):
    def check(mesh):
        plain, model = sharded(mesh), sharded(mesh)
        hook = tw.register(model, "lowrank:rank=5,bits=8")
        once(plain)
        for _ in range(40):
            once(model)
        exact, ours = gradients(plain), gradients(model)
        assert all(error(ours[name] / 40, exact[name]) < 0.1 for name in exact)
        assert exchanged(hook).plain > 3.5 * exchanged(hook).sent

    on_mesh(check, shape)


def test_a_small_parameter_does_not_drown_in_its_neighbour():
    def check(mesh):
        model = nn.Module()
        model.large, model.small = (nn.Parameter(torch.ones(33, 35)) for _ in range(2))
        exact = torch.randn(33, 35, generator=torch.Generator().manual_seed(0))
        model.forward = lambda: (exact * (1e4 * model.large + 1e-4 * model.small)).sum()
        tw.register(fully_shard(model, mesh=mesh), "rotated:bits=4")
        model().backward()
        assert error(gradients(model)["small"], 1e-4 * exact) < 0.15

    on_mesh(check, (2,))


@pytest.mark.parametrize("machines", ["aabb", "abab", "aaab"])
def test_only_traffic_between_machines_is_compressed(machines):
    def check(rank):
        os.environ["THINWIRE_MACHINE"] = machines[rank]
        sent = []
        for mesh in map(make_mesh, [(4,), (2, 2)]):
            plain, model = sharded(mesh), sharded(mesh)
            hook = tw.register(model, "rotated:bits=4")
            once(plain), once(model)
            exact, ours = gradients(plain), gradients(model)
            assert all(error(ours[name], exact[name]) < 0.2 for name in exact)
            nbytes = sum(each.nbytes for each in exact.values())
            sent.append(exchanged(hook).sent / nbytes)
            # Weights are gathered once or twice, and two ranks share a link on average.
            gathered = hook.stats()["traffic"]["weights"]["sent"] / nbytes
            if mesh.ndim == 1:
                assert 3 / 4 / 2 <= gathered < 2.1 * 3 / 4 / 2
            elif machines == "aabb":
                assert gathered == 0
        return sent

    flat, hybrid = zip(*run_ranks(check, 4), strict=True)
    if machines == "aabb":
        # A machine sends the other its half of the gradients once, and all of them under HSDP.
        assert sum(flat[:2]) < 1 / 2 / 5
        assert sum(hybrid[:2]) < 1 / 3


def test_the_default_is_the_same_on_all_ranks_of_unequal_machines():
    def check(rank):
        os.environ["THINWIRE_MACHINE"] = "aaabbc"[rank]  # replicas span two machines, or three
        hook = tw.register(model := sharded(make_mesh((3, 2))))
        settle(model)
        return hook.stats()["tensors"]

    first, *others = run_ranks(check, 6)
    assert others == [first] * 5
    assert 4 < first["first.weight"]["bits"] < 9  # one scatter and two more codings


@pytest.mark.skipif(not CAN_ZERO_UNUSED, reason="this PyTorch has nothing to compare with")
@pytest.mark.parametrize("shape", MESHES)
def test_ranks_may_use_different_parameters(shape):
    def check(mesh):
        plain, model = sharded(mesh), sharded(mesh)
        tw.register(model, "none")
        zeroing_unused(plain)
        model(batch(), branch=dist.get_rank() == 0).backward()
        torch.testing.assert_close(gradients(model), gradients(plain))
        model.zero_grad()
        without_branch(model)
        assert model.branch.weight.grad is None

    on_mesh(check, shape)


class Optional(nn.Linear):
    def forward(self, x, is_used=True):
        return super().forward(x).tanh() if is_used else 2 * x


class Choosy(nn.Module):
    """A rank may pass through a layer, drop its output, or not call it."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Optional(8, 8) for _ in range(4))

    def forward(self, x, ways):
        for layer, way in zip(self.layers, ways, strict=True):
            y = x if way == "s" else layer(x, way != "p")
            x = x if way == "d" else y
        return x.square().sum()


@pytest.mark.parametrize(
    ("shape", "steps"),
    [
        ((2,), [("upuu", "uuuu"), ("uuuu", "uuud"), ("uduu", "uupu"), ("uuud", "uuud")]),
        ((2,), [("uuup", "uuuu"), ("uppu", "uuuu"), ("puuu", "pupp")]),
        ((2, 1), [("usus", "ussu"), ("uuss", "sssu"), ("ussu", "ussu"), ("uuuu", "suuu")]),
    ],
)
def test_a_rank_may_use_none_of_a_units_parameters(shape, steps):
    drops = "d" in str(steps)  # FSDP must then gather no weights in the backward pass

    def build(mesh):
        torch.manual_seed(0)
        whole, model = (first := Choosy()), copy.deepcopy(first)
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=not drops)
        return whole, model, tw.register(model, "none")

    def check(mesh):
        whole, model, hook = build(mesh)
        x, rank = torch.randn(2, 3, 8, requires_grad=True), dist.get_rank()
        for ways in steps:
            whole.zero_grad(), model.zero_grad()
            if not drops:
                with torch.no_grad():
                    model(x[rank], ways[rank])
            sum(whole(x[i], ways[i]) / 2 for i in range(2)).backward()
            model(x[rank], ways[rank]).backward()
            exact = {name: p.grad for name, p in whole.named_parameters() if p.grad is not None}
            torch.testing.assert_close(gradients(model), exact)
        (resumed := build(mesh)[2]).load_state_dict(hook.state_dict())
        assert resumed.learned()["order"] == [0, 1, 2, 3]

    on_mesh(check, shape)


def test_a_forward_pass_outside_the_backward_pass_holds_up_no_unit():
    def check(rank):
        torch.manual_seed(0)
        model = copy.deepcopy(whole := Choosy())
        for module in (*model.layers, model):
            fully_shard(module, mesh=make_mesh((2,)))
        tw.register(model, "none")
        x, ways, kept = torch.randn(2, 3, 8, requires_grad=True), ("uppp", "uuuu"), []
        for _ in range(2):
            model(x[rank], ways[rank])  # as in an evaluation without no_grad
            kept.append(model(x[rank], ways[rank]))
            model(x[rank], ways[rank]).backward()
            sum(whole(x[i], ways[i]) / 2 for i in range(2)).backward()
        exact = {name: p.grad for name, p in whole.named_parameters()}
        torch.testing.assert_close(gradients(model), exact)

    run_ranks(check, 2, timeout=20)


def test_each_of_several_roots_travels_only_with_its_own_backward_pass():
    def build(mesh):
        model = nn.ModuleList(fully_shard(nn.Linear(8, 8), mesh=mesh) for _ in range(3))
        return model, tw.register(model, "none")

    def check(mesh):
        (model, hook), (resumed, next_hook) = build(mesh), build(mesh)
        x = torch.ones(8, requires_grad=True)
        for root in 0, 1, 0:
            model[root](x).sum().backward()
        model[2](checkpoint(model[1], model[0](x), use_reentrant=True)).sum().backward()
        assert exchanged(hook).plain == 6 * 72 * 4 // 2
        next_hook.load_state_dict(hook.state_dict())
        resumed[1](x).sum().backward()
        assert gradients(resumed).keys() == {"1.weight", "1.bias"}

    on_mesh(check, (2,))


@pytest.mark.parametrize("when", ["forward", "backward"])
def test_a_lost_peer_raises_peer_error(when):
    def check(rank):
        tw.register(model := sharded(make_mesh((2,))), "none")
        once(model)
        loss = model(batch()) if when == "backward" else None
        dist.barrier()
        if rank:
            os._exit(1)
        once(model) if loss is None else loss.backward()

    assert type(run_ranks(check, 2, raising=False)[0]) is tw.PeerError


@pytest.mark.parametrize("shape", MESHES)
def test_feedback_makes_up_for_errors(shape):
    def check(mesh):
        plain, model = sharded(mesh), sharded(mesh)
        tw.register(model, tw.ErrorFeedback(tw.TopK(0.25)))
        errors = []
        for _ in range(40):  # gradients add up
            once(plain), once(model)
            errors.append(error(*(each.first.weight.grad.full_tensor() for each in (model, plain))))
        assert errors[-1] < errors[0] / 5

    on_mesh(check, shape)


def carried(hook):
    roles = hook.state_dict()["carried"].values()
    return torch.cat([entry["values"] * entry["unit"] for role in roles for entry in role])


@pytest.mark.parametrize("shape", MESHES)
def test_one_overflow_makes_all_ranks_skip_the_step(shape):
    def check(mesh):
        for codec in (None, FEEDBACK):
            model, scaler = sharded(mesh), torch.amp.GradScaler("cpu", 1024)
            optimizer = torch.optim.Adam(model.parameters())
            hook = tw.register(model, codec, scaler=scaler, optimizer=optimizer)

            def spoil(gradient):
                gradient[0, 0] = torch.inf  # in the first shard alone

            def step(overflows, model=model, scaler=scaler, optimizer=optimizer):
                before = weights(model)
                optimizer.zero_grad()
                loss = model(batch())
                if overflows and dist.get_rank() == 1:
                    handle = model.branch.weight.register_hook(spoil)
                scaler.scale(loss).backward()
                if overflows and dist.get_rank() == 1:
                    handle.remove()
                scaler.step(optimizer)
                scaler.update()
                return not torch.equal(weights(model), before)

            assert step(overflows=False)
            residuals = codec and carried(hook)
            assert not step(overflows=True)
            assert scaler.get_scale() == 512
            assert codec is None or torch.equal(carried(hook), residuals)
            assert step(overflows=False)
            assert weights(model).isfinite().all()

    on_mesh(check, shape)


@pytest.mark.parametrize("shape", MESHES)
def test_resume_is_exact(shape):
    def start(mesh, codec):
        model = sharded(mesh)
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        return model, optimizer, tw.register(model, codec, optimizer=optimizer)

    def check(mesh):
        for codec in (None, FEEDBACK):
            model, optimizer, hook = unbroken = start(mesh, codec)
            train(model, optimizer, range(3))
            saved = [copy.deepcopy(each.state_dict()) for each in (model, optimizer)]
            torch.save(hook.state_dict(), file := io.BytesIO())
            saved.append(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
            resumed = start(mesh, codec)
            for each, state in zip(resumed, saved, strict=True):
                each.load_state_dict(state)
            for model, optimizer, _ in (unbroken, resumed):
                train(model, optimizer, range(3, 6))
            assert torch.equal(weights(resumed[0]), weights(unbroken[0]))
        dist.broadcast_object_list(saved := saved[2:])
        if dist.get_rank():
            with pytest.raises(ValueError, match="each rank must load its own"):
                hook.load_state_dict(saved[0])

    on_mesh(check, shape)


def test_traffic_overlaps_backward_and_whole_gradients_do_not_pile_up():
    def check(mesh):
        model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(5)))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        tw.register(model)
        done = []

        def watch(module, inputs, output):
            output.register_hook(
                lambda _: done.append([layer.weight.grad is not None for layer in model[2:]])
            )

        model[1].register_forward_hook(watch)
        model(torch.ones(2, 64)).sum().backward()
        assert done == [[False, True, True]]
        assert len(gradients(model)) == 10

    on_mesh(check, (2,))


@pytest.mark.skipif(
    "mesh" not in inspect.signature(replicate).parameters, reason="an older, different replicate"
)
def test_replicate_and_compile():
    def check(mesh):
        plain, model = sharded(mesh), sharded(mesh, replicate)
        compiled = torch.compile(model, backend="eager")
        hook = tw.register(compiled, "rotated:bits=4")
        once(plain), once(compiled)
        exact, ours = gradients(plain), gradients(model)
        assert 0.01 < error(ours["first.weight"], exact["first.weight"]) < 0.2
        assert hook.stats()["bytes_sent"] > 0

    on_mesh(check, (2,))


def test_refusals_say_what_to_do():
    def check(mesh):
        model = sharded(mesh)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        with pytest.raises(ValueError, match="leave the momentum in the optimizer"):
            tw.register(model, tw.Nesterov(tw.OneBit()), optimizer=optimizer)
        assert optimizer.param_groups[0]["momentum"] == 0.9

        if dist.get_rank() == 3:
            (model := sharded(mesh)).first.set_all_reduce_hook(print)
        with pytest.raises((ValueError, tw.PeerError), match="leave out set_all_reduce_hook"):
            tw.register(model)
        with pytest.raises(tw.PeerError, match="disagree on codec"):
            tw.register(sharded(mesh), tw.Rotated(2 if dist.get_rank() == 3 else 4))

        tw.register(model := sharded(mesh))
        with pytest.raises(ValueError, match="register it once"):
            tw.register(model)

        model = parallelize_module(nn.Linear(8, 8), mesh["shards"], ColwiseParallel())
        with pytest.raises(ValueError, match="tensor or expert parallelism"):
            tw.register(fully_shard(model, mesh=mesh["replicas"]))
        model = nn.Sequential(fully_shard(nn.Linear(8, 8), mesh=mesh["shards"]), nn.Linear(8, 8))
        with pytest.raises(ValueError, match=r"0\.weight has a mesh of its own"):
            tw.register(fully_shard(model, mesh=mesh))
        with pytest.raises(TypeError, match="with fully_shard"):
            tw.register(FullyShardedDataParallel(Net(), device_id=torch.device("cpu")))

    on_mesh(check, (2, 2))
    with pytest.raises(TypeError, match="use DistributedDataParallel"):
        tw.register(nn.DataParallel(Net()))


SETTERS = "set_all_reduce_hook", "set_custom_reduce_scatter", "set_custom_all_reduce"


@pytest.mark.parametrize("setter", [each for each in SETTERS if hasattr(FSDPModule, each)])
def test_a_reduction_that_is_customised_after_register_is_refused(setter):
    def check(mesh):
        tw.register(model := sharded(mesh), "none")
        getattr(model.first, setter)(print)
        with pytest.raises(ValueError, match="leave out set_all_reduce_hook"):
            once(model)

    on_mesh(check, (2, 1))
