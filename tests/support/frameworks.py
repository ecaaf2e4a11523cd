"""What the tests of Accelerate, Trainer and Lightning share.

The frameworks take seconds to import, so tests import them inside their ranks, and do all their
checks in few launches.
"""

import contextlib
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.ddp import assert_same_on_all_ranks
from support.gpu import INTERPRETED
from support.ranks import run_ranks
from torch.distributed.tensor import DTensor

FEEDBACK = "rotated:bits=4,ef=vanilla"
TRICKLE = "trickle:bits=0.5,every=1"
STEPS, SAVED_AT = 6, 3
FIRST_GPU = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]


def launch(fn, size, folder):
    """Run `fn(folder)` as torchrun would; or for a size of 1, with no distributed set-up."""

    def serve(rank):
        if size == 1:
            dist.destroy_process_group()
        else:
            own = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
            os.environ.update({name: str(value) for name, value in own.items()})
            os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
        warnings.filterwarnings("error", "thinwire")
        return fn(folder)

    return run_ranks(serve, size)


def launch_on_gpus(fn, folder):
    """As `launch`, over NCCL on two machines that share the first GPU."""
    if INTERPRETED:
        pytest.skip("needs a GPU")

    def serve(rank):
        os.environ.update(RANK=str(rank), NODE_RANK=str(rank), WORLD_SIZE="2", LOCAL_RANK="0")
        os.environ.update(LOCAL_WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
        warnings.filterwarnings("error", "thinwire")
        return fn(folder)

    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=FIRST_GPU):
        return run_ranks(serve, 2, backend="nccl", timeout=150)


def weights(model):
    parameters = (each.detach() for each in model.parameters())
    whole = (each.full_tensor() if isinstance(each, DTensor) else each for each in parameters)
    return torch.cat([each.flatten() for each in whole])


def check_resuming(train, folder):
    """`train(codec, folder, resume_from)` saves in `folder`, and returns weights and the hook.

    The codec False stands for a run without thinwire.
    """
    plain, _ = train(False, folder / "plain", None)
    for codec in (None, FEEDBACK):
        unbroken, hook = train(codec, folder / str(codec), None)
        # In so few steps the default stays at 16 bits, and looks at its noise in some of them.
        exchanges = hook.stats()["traffic"]["exchanges"]
        assert exchanges["plain"] > (3 if codec else 1.2) * exchanges["sent"] > 0
        assert 0 < (unbroken - plain).norm() < 0.05 * plain.norm()
        dist.barrier()
        resumed, resumed_hook = train(codec, folder / "scratch", folder / str(codec))
        assert torch.equal(resumed, unbroken)
        assert resumed_hook.stats()["steps"] == hook.stats()["steps"]
        assert resumed_hook.stats()["traffic"] == hook.stats()["traffic"]

    _, fresh = train(FEEDBACK, folder / "scratch", folder / "plain")
    assert 2 * fresh.stats()["steps"] == hook.stats()["steps"]
    with pytest.warns(UserWarning, match="restart at zero"):
        train("rotated:bits=2,ef=vanilla", folder / "scratch", folder / FEEDBACK)
    back_to_plain, _ = train(False, folder / "scratch", folder / FEEDBACK)
    assert back_to_plain.isfinite().all()


def check_trickle(train, folder):
    """It ends with equal weights, and its checkpoint resumes."""
    for resume_from in (None, folder / "first"):
        trained, hook = train(
            TRICKLE, folder / ("scratch" if resume_from else "first"), resume_from
        )
        assert_same_on_all_ranks(trained.double())
        assert hook.stats()["steps"] == STEPS
        assert hook.stats()["bytes_plain"] > 5 * hook.stats()["bytes_sent"] > 0
        dist.barrier()


@contextlib.contextmanager
def far_apart(model):
    """Each rank is a machine, and rank 1's last parameter is off. DDP may send no whole tensors."""
    *_, last = model.parameters()
    last.data += dist.get_rank()
    broadcast = mock.Mock(side_effect=AssertionError("DDP sent the model"))
    with (
        mock.patch.dict(os.environ, THINWIRE_MACHINE=str(dist.get_rank())),
        mock.patch.object(dist, "_broadcast_coalesced", broadcast),
    ):
        yield last.nbytes * (dist.get_rank() == 0)
    assert_same_on_all_ranks(weights(model).double())


def check_start_and_metrics(hook, repaired, logged):
    assert hook.stats()["traffic"]["start-up"]["sent"] == repaired
    assert not any("init_sync" in each for each in hook.stats()["left_out"])
    assert logged["thinwire/bytes_sent"] == hook.stats()["bytes_sent"] > repaired
    assert logged["thinwire/waiting_seconds"] > 0
    assert 0 <= logged["thinwire/noise"] < 0.1


def check_alone(train, folder):
    """In a single process the line changes nothing."""
    plain, _ = train(False, folder / "plain", None)
    for resume_from in (None, folder / "ours", folder / "plain"):
        ours, hook = train(FEEDBACK, folder / ("scratch" if resume_from else "ours"), resume_from)
        assert torch.equal(ours, plain)
        assert hook.stats()["bytes_sent"] == 0


def residual_units(hook):
    """What a residual's value is worth: the last learning rate over the last loss scale."""
    return {entry["unit"] for entry in hook.state_dict()["carried"]["residual"]}
