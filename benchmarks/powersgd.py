"""PyTorch's own PowerSGD hook (Vogels, Karimireddy and Jaggi), set up to run on gloo."""

from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

_NAME, _WARM_UP = "powersgd:rank=", ",warm-up"


def is_named_by(method):
    return method.startswith(_NAME)


def with_warm_up(method):
    """The method that begins with plain steps for a tenth of the run, as PyTorch recommends."""
    return method + _WARM_UP


def without_warm_up(method):
    return method.removesuffix(_WARM_UP)


def plain_steps(method, steps):
    """How many of a run's steps are uncompressed. PyTorch demands two."""
    return steps // 10 if method.endswith(_WARM_UP) else 2


def in_one_bucket(module, **options):
    """The hook starts collectives from callbacks, so on gloo two buckets' can be mismatched."""
    return DistributedDataParallel(module, bucket_cap_mb=1024, **options)


def register(model, method, steps):
    """Hook a model from `in_one_bucket`, and return the hook's state."""
    state = PowerSGDState(
        None,
        matrix_approximation_rank=int(without_warm_up(method).removeprefix(_NAME)),
        start_powerSGD_iter=plain_steps(method, steps),
        use_error_feedback=True,
        warm_start=True,
        orthogonalization_epsilon=1e-8,
        batch_tensors_with_same_shape=True,
    )
    model.register_comm_hook(state, powerSGD_hook)
    return state


def saving(state):
    """How many times fewer bytes than plain DDP's the run has sent."""
    rate, plain = state.compression_stats()[0], state.start_powerSGD_iter
    return state.iter / (plain + (state.iter - plain) / rate)
