"""Means and real DDP with some ranks on the GPU path."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import ddp
from support.codecs import normal
from support.gpu import INTERPRETED, MARKS, PLACE, assert_same_values, gpu_path, on_gpu
from support.ranks import as_nccl, run_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import thinwire as tw

pytestmark = MARKS

WITH_ALL_STATE = "onebit:ef=vanilla,momentum=nesterov"
LOW_RANK = "lowrank:rank=2"


@pytest.mark.parametrize("spec", ["rotated", "topk:k=0.1,ef=vanilla"])
@pytest.mark.parametrize("size", [2, 3])
def test_ranks_on_different_paths_get_the_same_mean(spec, size):
    def means(group, first_place):
        codec, place = tw.codec(spec), first_place if group.rank == 0 else np.array
        inputs = [place(normal((40, 33), seed=10 * step + group.rank)) for step in range(2)]
        return [group.mean(x, codec, seed=1, key="x") for x in inputs][-1]

    expected = tw.run_local(lambda group: means(group, np.array), size)[0]
    mixed = tw.run_local(lambda group: means(group, on_gpu), size)
    assert mixed[0].device.type == PLACE
    for mean in mixed:
        assert_same_values(mean, expected)


class Given(torch.nn.Module):
    """Its input is its gradient, which so has the same bits on every device."""

    def __init__(self):
        super().__init__()
        shapes = [(33, 40), (7,), (32, 32)]
        self.weights = torch.nn.ParameterList(torch.from_numpy(normal(shape)) for shape in shapes)

    def forward(self, gradient):
        parts = gradient.split([each.numel() for each in self.weights])
        return sum((w.view(-1) * part).sum() for w, part in zip(self.weights, parts, strict=True))


class Job:
    """Steps with a changing loss scale and learning rate. The weights stay as they are."""

    def __init__(self, codec, place):
        self.place, self.module = place, Given().to(place)
        self.model = DistributedDataParallel(self.module)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, 0.9, weight_decay=0.01)
        self.scaler = torch.amp.GradScaler(torch.device(place).type, init_scale=4)
        self.hook = tw.register(self.model, codec, scaler=self.scaler, optimizer=self.optimizer)

    def step(self, number, during_backward=contextlib.nullcontext):
        gradient = normal(2351, seed=10 * number + dist.get_rank())
        gradient[1327:] *= number != 2  # an idle parameter
        gradient[9] = np.inf if (number, dist.get_rank()) == (1, 1) else gradient[9]
        self.optimizer.zero_grad()
        self.optimizer.step()  # moves nothing, but tells the hook that this is no accumulation
        self.optimizer.param_groups[0]["lr"] = 0.1 / (number + 1)
        loss = self.scaler.scale(self.model(torch.from_numpy(gradient).to(self.place)))
        with during_backward():
            loss.backward()
        self.scaler.update(3.0 + number)
        return ddp.gradients(self.model).cpu().numpy()


@pytest.mark.parametrize("codec", [None, WITH_ALL_STATE])
def test_ddp_on_mixed_hardware_equals_ddp_on_cpus(codec):
    def train(place):
        job = Job(codec, place)
        return np.stack([job.step(number) for number in range(4)]), ddp.carried(job.hook).numpy()

    def run(rank):
        expected = train("cpu")
        with gpu_path() if rank == 0 else contextlib.nullcontext(), np.errstate(all="ignore"):
            return expected, train(PLACE if rank == 0 else "cpu")

    results = run_ranks(run, 2)
    for (gradients, state), (mixed_gradients, mixed_state) in results:
        assert np.isfinite(gradients).all(axis=1).tolist() == [True, False, True, True]
        assert_same_values(mixed_gradients, gradients)
        assert_same_values(mixed_gradients, results[0][1][0])
        assert_same_values(mixed_state, state)


def test_the_default_chooses_alike_on_mixed_hardware():
    def train(place):
        job = Job(None, place)
        job.module.weights[0].register_hook(lambda gradient: gradient * (gradient > -2))
        gradients = np.stack([job.step(3 + number) for number in range(10)])
        return gradients, job.hook.stats()["tensors"]

    def run(rank):
        expected = train("cpu")
        with gpu_path() if rank == 0 else contextlib.nullcontext(), np.errstate(all="ignore"):
            return expected, train(PLACE if rank == 0 else "cpu")

    for (gradients, tensors), (mixed_gradients, mixed_tensors) in run_ranks(run, 2):
        assert_same_values(mixed_gradients, gradients)
        assert mixed_tensors == tensors
        assert tensors["weights.0"]["codec"].startswith("masked")


def test_low_rank_ddp_on_mixed_hardware_stays_identical_and_forgets_a_bad_step():
    def run(rank):
        with gpu_path() if rank == 0 else contextlib.nullcontext(), np.errstate(all="ignore"):
            job = Job(LOW_RANK, PLACE if rank == 0 else "cpu")
            return np.stack([job.step(number) for number in range(3)])

    first, second = run_ranks(run, 2)
    assert np.isfinite(first).all(axis=1).tolist() == [True, False, True]
    assert first[2, :1327].all()
    assert not first[2, 1327:].any()
    assert_same_values(first, second)


class NoReading(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        assert function.overloadpacket.__name__ not in ("_local_scalar_dense", "nonzero", "equal")
        return function(*arguments, **options or {})


@contextlib.contextmanager
def no_waiting():
    """Fail if the host waits for the GPU; under the interpreter, if it does what would wait."""
    with contextlib.ExitStack() as stack:
        if INTERPRETED:
            from thinwire._kernels.gpu import cuda, tables

            stack.enter_context(NoReading())
            for owner, name in (
                (cuda.Cuda, "download"),
                (tables, "to_tensor"),
                (torch.Tensor, "tolist"),
            ):
                stack.enter_context(
                    mock.patch.object(owner, name, side_effect=AssertionError(name))
                )
        else:
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield


def run_over_nccl(fn):
    return run_ranks(fn, 2) if INTERPRETED else run_ranks(fn, 2, backend="nccl", timeout=90)


def job_over_nccl(codec):
    """Under the interpreter, gloo carries what the NCCL transport sends."""
    if not INTERPRETED:
        return Job(codec, "cuda")
    with as_nccl():
        return Job(codec, "cpu")


@pytest.mark.parametrize("codec", [None, WITH_ALL_STATE, LOW_RANK])
def test_a_step_over_nccl_never_waits_for_the_gpu(codec):
    def run(rank):
        with gpu_path(), np.errstate(all="ignore"):
            job = job_over_nccl(codec)
            # The first steps upload tables. The watch looks at every other step here.
            job.step(0), job.step(2), job.step(4)
            job.step(5, no_waiting)
            return job.step(3, no_waiting)

    first, second = run_over_nccl(run)
    assert np.isfinite(first).all()
    assert_same_values(first, second)


def test_a_rank_that_loads_another_step_notices():
    def run(rank):
        with gpu_path(), np.errstate(all="ignore"):
            job = job_over_nccl(None)
            job.step(0), job.step(2)
            if rank == 0:
                job.hook.load_state_dict(job.hook.state_dict() | {"steps": 50})
            job.step(3)

    with pytest.raises(Exception, match="ranks disagree on the step: 2 on rank 1, 50 on rank 0"):
        run_over_nccl(run)


@pytest.mark.skipif(not INTERPRETED, reason="a device mesh has one kind of device")
def test_fsdp_on_mixed_hardware_equals_fsdp_on_cpus():
    def train(rank):
        model = fully_shard(Given(), mesh=init_device_mesh("cpu", (2,)))
        tw.register(model, "rotated:ef=vanilla", scaler=False)
        for step in range(2):
            model(torch.from_numpy(normal(2351, seed=10 * step + rank))).backward()
        return ddp.flat(each.grad.to_local() for each in model.parameters()).numpy()

    def run(rank):
        expected = train(rank)
        with gpu_path() if rank == 0 else contextlib.nullcontext(), np.errstate(all="ignore"):
            return expected, train(rank)

    for expected, mixed in run_ranks(run, 2):
        assert expected.all()
        assert_same_values(mixed, expected)
