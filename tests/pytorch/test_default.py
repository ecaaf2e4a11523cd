"""What the hook does when no codec is named, and what it says of one that is."""

import contextlib
import io
import math
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import ddp
from support.ranks import as_nccl, run_ranks
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw
from thinwire.pytorch.watch.sample import positions

SHAPE = (64, 64)
LARGE_COLUMN = torch.where(torch.arange(64) == 3, 1000.0, 1.0)
SMALL_COLUMN = 1 / LARGE_COLUMN


class Given(nn.Module):
    """Its inputs are its gradients."""

    def __init__(self, shapes):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(shape) for shape in shapes)

    def forward(self, gradients):
        return sum((w * each).sum() for w, each in zip(self.weights, gradients, strict=True))


class Job:
    """Each tensor's gradient is normal noise times its entry of `scales`."""

    def __init__(self, *scales, codec=None, optimizer=optim.Adam, mesh=None, shapes=None, frozen=0):
        self.scales, self.shapes, self.draws = list(scales), shapes or [SHAPE] * len(scales), 0
        self.module = Given(self.shapes)
        for weight in [*self.module.weights][:frozen]:
            weight.requires_grad_(False)
        if mesh:
            names = ("replicas", "shards")[-len(mesh) :]
            self.model = fully_shard(
                self.module, mesh=init_device_mesh("cpu", mesh, mesh_dim_names=names)
            )
        else:
            self.model = DistributedDataParallel(self.module, bucket_cap_mb=0.02)
        self.hook = tw.register(self.model, codec)
        self.optimizer = optimizer([*self.model.parameters()])
        self.common = 0  # added on even ranks, and taken away on odd ones

    def gradients(self, rank):
        draw = torch.Generator().manual_seed(100 * self.draws + rank)
        return [
            scale * (torch.randn(shape, generator=draw) + (-1) ** rank * self.common)
            for scale, shape in zip(self.scales, self.shapes, strict=True)
        ]

    def step(self, micro_batches=1, context=contextlib.nullcontext, in_place=False):
        """Each tensor's delivered and exact gradient."""
        self.optimizer.zero_grad(set_to_none=not in_place)
        parts, size = [], dist.get_world_size()
        for left in reversed(range(micro_batches)):
            self.draws += 1
            parts += map(self.gradients, range(size))
            with context() if left else contextlib.nullcontext():
                self.model(parts[dist.get_rank() - size]).backward()
        found = [each.grad for each in self.model.parameters()]
        found = [
            each.full_tensor() if hasattr(each, "placements") else each.clone() for each in found
        ]
        self.optimizer.step()
        return list(
            zip(found, [sum(each) / size for each in zip(*parts, strict=True)], strict=True)
        )

    def train(self, steps, **options):
        return [self.step(**options) for _ in range(steps)][-1]

    def stat(self, name):
        return [each[name] for each in self.hook.stats()["tensors"].values()]

    @property
    def bits(self):
        return [round(each) for each in self.stat("bits")]

    def resumed_as(self, other):
        torch.save(self.hook.state_dict(), file := io.BytesIO())
        states = [file.getvalue()]
        dist.broadcast_object_list(states)  # rank 0's serves all
        other.hook.load_state_dict(torch.load(io.BytesIO(states[0]), weights_only=True))
        other.draws = self.draws
        return other


@pytest.mark.parametrize(("ranks", "bits", "noise"), [(2, 3, 0.0355), (3, 4, 2 * 0.0097)])
def test_it_starts_safe_and_settles_where_the_measured_noise_is_the_real_one(ranks, bits, noise):
    def check(rank):
        job = Job(1, 1, 0, shapes=[SHAPE, (100,), (2000,)])
        assert (job.bits, job.stat("noise")) == ([16, 32, 16], [None, 0, None])
        assert ddp.relative_error(*job.step()[0]) < 0.002
        weight, bias, _ = job.train(60)
        assert job.bits == [bits, 32, 16]  # zeros are no evidence
        assert ddp.relative_error(*weight) == pytest.approx(math.sqrt(noise), rel=0.1)
        assert job.stat("noise")[0] == pytest.approx(noise, rel=0.25)
        assert ddp.relative_error(*bias) < 1e-6
        ddp.assert_same_on_all_ranks(ddp.gradients(job.model))
        assert str(job.hook.codec) == job.stat("codec")[0] == f"masked:bits={bits}"

    run_ranks(check, ranks)


def test_the_smallest_tensors_get_two_more_bits_while_they_are_a_small_share_together():
    def check(rank):
        job = Job(1, 1, 1, 1, shapes=[(32, 32), (32, 64), (64, 32), (384, 256)])
        job.train(30)
        assert job.bits == [5, 3, 3, 3]

    run_ranks(check, 2)


def test_frozen_weights_do_not_make_the_others_small():
    def check(rank):
        job = Job(1, 1, shapes=[(512, 512), SHAPE], mesh=(2,), frozen=1)
        for _ in range(30):
            job.draws += 1
            job.optimizer.zero_grad()
            job.model(job.gradients(rank)).backward()
            job.optimizer.step()
        assert job.bits == [3]

    run_ranks(check, 2)


def test_scalars_without_a_gradient_do_not_hide_accumulation():
    def check(rank):
        job = Job(*[1, 0] * 4, shapes=[SHAPE, (1,)] * 4)
        job.train(12)
        delivered, exact = job.train(2, micro_batches=32)[0]
        assert ddp.relative_error(delivered, exact) < 0.2

    run_ranks(check, 2)


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, {}),
        (3, {"codec": "auto"}),
        (3, {"nccl": True}),
        (2, {"mesh": (2,)}),
        (4, {"mesh": (2, 2)}),
    ],
    ids=str,
)
def test_zero_stays_zero_from_the_step_at_which_a_mask_appears(ranks, options):
    def check(rank):
        shapes = [SHAPE, SHAPE, (8, 6, 5, 7), (5001,)]
        with as_nccl() if options.pop("nccl", False) else contextlib.nullcontext():
            job = Job(1, 1, 1, 1, shapes=shapes, **options)
        job.train(10)
        assert max(job.bits) < 8
        draw = torch.Generator().manual_seed(0)
        for _ in range(3):
            along = [SHAPE, (64,), (6, 1, 1), (5001,)]
            job.scales = [torch.rand(each, generator=draw) < 0.6 for each in along]
            for found, exact in job.step():
                assert not found[exact == 0].any()
                assert ddp.relative_error(found, exact) < 0.35

    run_ranks(check, ranks)


@pytest.mark.parametrize("mesh", [None, (2,)], ids=str)
def test_small_entries_are_not_drowned_and_bits_follow_a_change(mesh):
    def check(rank):
        job = Job(1, LARGE_COLUMN, SMALL_COLUMN, LARGE_COLUMN**4, mesh=mesh)
        for found, exact in job.train(30):
            assert ((found - exact).norm(dim=0) < 0.3 * exact.norm(dim=0)).all()
        assert job.bits == [3, 8, 8, 16]
        job.scales[0] = LARGE_COLUMN
        job.train(12)
        assert job.bits[0] == 8

    run_ranks(check, 2)


def test_one_odd_column_among_many_is_found():
    def check(rank):
        small, large = torch.ones(1024), torch.ones(8000)
        small[700], large[5000] = 0.01, 100
        job = Job(small, large, shapes=[(16, 1024), (4, 8000)])
        job.train(20)
        assert min(job.bits) > 4

    run_ranks(check, 2)


@pytest.mark.parametrize(
    "shape", [(64, 100), (128, 300), (256, 784), (64, 4096), (1, 5001), (4000, 3), (9, 7, 3, 3)]
)
def test_the_sample_has_every_column_and_every_row_that_shares_a_tile(shape):
    width = math.prod(shape[1:])
    rows, columns = divmod(positions(shape), width)
    assert set(columns) == set(range(width))
    assert width % 256 == 0 or set(rows) == set(range(shape[0]))


def test_one_small_column_or_row_is_found_anywhere():
    def check(rank):
        shapes = [(64, 100), (64, 4096), (1000, 64), (50, 300)]
        scales = [torch.ones(shape) for shape in shapes]
        scales[0][:, 99] = scales[1][:, 4001] = scales[2][777] = scales[3][31] = 1e-3
        job = Job(*scales, shapes=shapes)
        for (found, exact), scale in zip(job.train(30), scales, strict=True):
            assert ddp.relative_error(found[scale < 1], exact[scale < 1]) < 0.3

    run_ranks(check, 2)


def test_a_column_that_shrinks_late_is_found_within_fifteen_looks():
    def check(rank):
        job = Job(1, optimizer=optim.SGD)
        job.train(260)
        assert job.bits == [3]
        job.scales = [SMALL_COLUMN]
        job.train(15 * 32)
        assert job.bits[0] > 4
        found, exact = job.train(12 * 32)[0]
        assert ddp.relative_error(found[:, 3], exact[:, 3]) < 0.3

    run_ranks(check, 2)


@pytest.mark.parametrize("kind", ["equal gradients", "zeros of their own"])
def test_the_noise_of_a_shared_rotation_is_measured(kind):
    def check(rank):
        job, own = Job(1), Job.gradients
        if kind == "equal gradients":
            job.gradients = lambda rank: own(job, 0)
        else:
            job.gradients = lambda rank: [own(job, rank)[0] * (torch.arange(64) % 2 == rank)]
        error = ddp.relative_error(*job.train(60)[0])
        assert job.stat("noise")[0] == pytest.approx(error**2, rel=0.25)

    run_ranks(check, 2)


def test_gradients_that_cancel_between_ranks_get_more_bits():
    def check(rank):
        job = Job(1)
        job.common = 10
        assert ddp.relative_error(*job.train(20)[0]) < 0.25

    run_ranks(check, 2)


def test_an_overflow_is_no_evidence():
    def check(rank):
        job = Job(math.inf if rank else 1, optimizer=optim.SGD)
        assert not job.train(12)[0][0].isfinite().any()
        assert (job.bits, job.stat("noise")) == ([16], [None])
        job.scales = [1]
        job.train(30)
        assert job.bits == [3]

    run_ranks(check, 2)


def test_optimizers_not_known_to_work_by_entry_get_three_more_bits():
    def check(rank):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        class Renamed(optim.AdamW):
            pass

        class OwnStep(optim.SGD):
            def step(self):
                super().step()

        class Several(list):
            def step(self):
                for each in self:
                    each.step()

            def zero_grad(self, set_to_none):
                for each in self:
                    each.zero_grad()

        for optimizer, bits in [
            (Renamed, [3, 3]),
            (OwnStep, [6, 6]),
            (lambda both: Several([optim.Muon(both[:1]), optim.Adagrad(both[1:])]), [6, 3]),
            (lambda both: ZeroRedundancyOptimizer(both, optim.RMSprop), [3, 3]),
            (lambda both: ZeroRedundancyOptimizer(both, optim.Muon), [6, 6]),
        ]:
            job = Job(1, 1, optimizer=optimizer)
            job.train(24)
            assert job.bits == bits, optimizer

    run_ranks(check, 2)


def test_accumulation_is_handled_whenever_it_begins_and_only_without_no_sync():
    def check(rank):
        job = Job(1)
        job.train(25, in_place=True)
        usual = ddp.relative_error(*job.train(3, micro_batches=4, context=job.model.no_sync)[0])
        assert job.bits == [3]
        job = job.resumed_as(Job(1))
        assert ddp.relative_error(*job.step(32)[0]) < 1.3 * usual
        assert ddp.relative_error(*job.step(32)[0]) < usual
        assert ddp.relative_error(*job.step(300)[0]) < usual
        job = Job(1)
        job.train(10, micro_batches=3)
        assert job.bits == [4]
        job.train(115)
        assert job.bits == [3]

    run_ranks(check, 2)


def test_ranks_decide_alike_when_only_one_accumulates_or_has_another_optimizer():
    def check(rank):
        job = Job(1, 1, optimizer=lambda both: (optim.SGD, optim.Muon)[rank](both[rank:]))
        job.train(14)  # rank 1 never clears its first gradient
        assert job.bits[1] > job.bits[0] > 3
        ddp.assert_same_on_all_ranks(ddp.gradients(job.model))

    run_ranks(check, 2)


def test_an_optimizer_that_is_sharded_by_hand_is_recognised():
    def check(rank):
        job = Job(1, 1, optimizer=lambda both: optim.Adam([both[rank]]))
        for _ in range(24):
            job.model.zero_grad()
            job.step()
        assert job.bits == [3, 3]

    run_ranks(check, 2)


@pytest.mark.parametrize(("ranks", "mesh"), [(3, None), (2, (2,))])
def test_a_run_that_resumes_at_every_step_repeats_its_bits(ranks, mesh):
    def check(rank):
        unbroken, broken = (Job(1, LARGE_COLUMN, mesh=mesh) for _ in range(2))
        for step in range(16):
            broken = broken.resumed_as(Job(1, LARGE_COLUMN, mesh=mesh))
            outcomes = [job.step(1 + 4 * (step in (10, 11))) for job in (unbroken, broken)]
            torch.testing.assert_close(*outcomes, rtol=0, atol=0)
        assert broken.hook.stats()["tensors"] == unbroken.hook.stats()["tensors"]
        assert broken.bits[0] < 8

    run_ranks(check, ranks)


def test_checkpoints_from_before_the_watch_open_and_malformed_ones_do_not(tmp_path):
    def check(rank):
        job, fresh = Job(1), Job(1)
        job.train(25)
        state = job.hook.state_dict()
        old = state | {"version": 1, "choices": [], "accumulates": False}
        for name, saved, bits in ("new", state, [3]), ("old", old, [16]):
            dcp.save(saved, checkpoint_id=tmp_path / name)
            dcp.load(loaded := Job(1).hook.state_dict(), checkpoint_id=tmp_path / name)
            for each in saved, loaded:
                fresh.hook.load_state_dict(each)
                assert (fresh.hook.stats()["steps"], fresh.bits) == (25, bits)
        state["choices"][0]["watch"]["choices"]["codes"] += 100
        with pytest.raises(ValueError, match="malformed 'codes'"):
            fresh.hook.load_state_dict(state)
        if rank:
            fresh.hook.load_state_dict(job.hook.state_dict())
        with pytest.raises(tw.PeerError, match="disagree on the codec"):
            fresh.step()

    run_ranks(check, 2)


@pytest.mark.parametrize("mesh", [None, (2,)], ids=str)
def test_a_named_codec_keeps_its_bits_and_warns_once_of_a_harmed_tensor(mesh):
    def check(rank):
        job = Job(1, LARGE_COLUMN, codec="rotated:bits=3", mesh=mesh)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            job.train(80)
        (message,) = [str(each.message) for each in caught if "noise" in str(each.message)]
        assert "weights.1" in message
        assert "weights.0" not in message
        assert job.stat("bits") == [3 + 1 / 16 + 1 / 64] * 2
        assert job.stat("noise") == pytest.approx([0.04, 0.98], rel=0.25)

    run_ranks(check, 2)
