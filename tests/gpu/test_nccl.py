"""Real NCCL, on as few as one GPU."""

import functools
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import ddp, nccl_jobs
from support.gpu import INTERPRETED, MARKS
from support.ranks import run_ranks
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw
from thinwire.integrations.checkpoints import collect, restore

pytestmark = [*MARKS, pytest.mark.skipif(INTERPRETED, reason="NCCL needs a GPU")]

BOTH = "cpu:gloo,cuda:nccl"
FEEDBACK = "rotated:bits=4,ef=vanilla"


def run_nccl(fn, size, backend="nccl", bound=False):
    return run_ranks(fn, size, backend=backend, bound=bound, timeout=90)


@functools.cache
def on_cpus(size):
    return run_ranks(nccl_jobs.run_all, size, "cpu", timeout=90)


@pytest.mark.parametrize(("size", "backend"), [(2, "nccl"), (2, BOTH), (4, "nccl")])
def test_jobs_give_the_same_bits_as_on_cpus_and_idle_rows_cost_little(size, backend):
    def run(rank):
        results = nccl_jobs.run_all(rank, "cuda")
        assert tw.register(DistributedDataParallel(ddp.mlp().cuda()))._transport.reaches_devices
        return results

    nccl_jobs.check(run_nccl(run, size, backend=backend), on_cpus(size))


def test_the_host_runs_ahead_of_dense_steps_and_memory_stays_flat():
    def run(rank):
        nccl_jobs.on_machines((0, 0, 1, 1))
        model = DistributedDataParallel(nccl_jobs.Given().cuda(), bucket_cap_mb=0.01)
        tw.register(model)
        gradients = nccl_jobs.gradients(0, "cuda")

        def train(steps):
            for _ in range(steps):
                model.zero_grad()
                model(gradients).backward()

        # DDP itself waits for the GPU in the first ten steps, to time them. The default has settled
        # after these, and reads no report in the next three.
        train(82)
        torch.cuda.synchronize()
        before = torch.cuda.memory_reserved()
        torch.cuda._sleep(2 * 10**9)
        slept = torch.cuda.current_stream().record_event()
        torch.cuda.set_sync_debug_mode("error")
        train(3)
        torch.cuda.set_sync_debug_mode("default")
        assert not slept.query()
        assert torch.cuda.memory_reserved() == before
        train(25)  # past a census of zeros
        return ddp.gradients(model).cpu().numpy()

    first, *others = run_nccl(run, 4, BOTH, bound=True)  # as Accelerate sets a job up
    for other in others:
        np.testing.assert_array_equal(other, first)


def test_a_side_stream_changes_nothing_and_checkpoints_stay_off_the_gpu():
    def train(stream):
        with torch.cuda.stream(stream):  # as Lightning does
            model = DistributedDataParallel(ddp.mlp().cuda())
        torch.cuda.synchronize()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        scaler = torch.amp.GradScaler(init_scale=4)
        hook = tw.register(model, FEEDBACK, scaler=scaler, optimizer=optimizer)
        for step in range(4):
            optimizer.zero_grad()
            loss = ddp.loss_of(model(ddp.batch(step).cuda()))
            scaler.scale(loss * (np.inf if step == 2 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        return hook, ddp.weights(model).cpu()

    def run(rank):
        hook, expected = train(torch.cuda.current_stream())
        aside, weights = train(torch.cuda.Stream())
        assert torch.equal(weights, expected)
        assert torch.equal(ddp.carried(aside), ddp.carried(hook))
        restore(aside, {dist.get_rank(): hook.state_dict()}.get)
        assert torch.equal(ddp.carried(aside), ddp.carried(hook))
        state = hook.state_dict() | {"large": torch.ones(1 << 20)}
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        assert [each["rank"] for each in collect(hook, state)] == ([1] if rank else [0, 1])
        assert torch.cuda.max_memory_allocated() - before <= 2048  # for the name of the keys

    run_nccl(run, 2)


@pytest.mark.parametrize("backend", ["nccl", BOTH])
def test_trickle_at_its_own_pace_beside_a_scaler_and_the_users_collectives(backend):
    def run(rank):
        with torch.cuda.stream(torch.cuda.Stream()):
            model = DistributedDataParallel(ddp.mlp().cuda())
        torch.cuda.synchronize()
        optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
        scaler, losses = torch.amp.GradScaler(), []
        hook = tw.register(model, "trickle", optimizer=optimizer)
        for step in range(150):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = ddp.loss_of(model(ddp.batch(step).cuda()))
            scaler.scale(loss * (np.inf if step == 20 + rank else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.detach())
            dist.all_reduce(losses[-1])
        hook.sync()
        ddp.assert_same_on_all_ranks(ddp.weights(model))
        assert losses[-1] < losses[0] / 20

    run_nccl(run, 2, backend)


def test_capture_is_refused_and_a_stalled_rank_times_out():
    def run(rank):
        group, x = tw.Group.torch(), torch.full((2048,), 2.0 * rank, device="cuda")
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            model = DistributedDataParallel(ddp.mlp().cuda())
            hook, inputs = tw.register(model), ddp.batch(0).cuda()
            for _ in range(12):  # as PyTorch asks before a capture
                ddp.loss_of(model(inputs)).backward()
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="relaxed"):
            with pytest.raises(RuntimeError, match=r"Group\.mean cannot be captured"):
                group.mean(x)
            with pytest.raises(RuntimeError, match="hook cannot be captured"):
                ddp.loss_of(model(inputs)).backward()
        assert hook.stats()["steps"] == 12
        assert group.mean(x).tolist() == [1] * len(x)

        dist.barrier()
        if rank == 0:
            began = time.monotonic()
            with pytest.raises(tw.PeerError, match="did not answer in time"):
                tw.Group.torch(timeout=1).sum(1)
            assert time.monotonic() - began < 20

    run_nccl(run, 2)
