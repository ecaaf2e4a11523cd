"""Optional packages, and the commands that install them."""

import shlex
from importlib.util import find_spec

_TORCH = "torch>=2.9,<2.17"

# By the name that is imported. A command never names thinwire itself: it is not on PyPI, where
# pip would look for it.
REQUIREMENTS = {
    "torch": [_TORCH],
    "triton": [_TORCH, "triton>=3.5"],  # each release of PyTorch pins one of Triton
    "mpi4py": ["mpi4py>=4.1"],
    "psutil": ["psutil>=5.9.4"],
    "matplotlib": ["matplotlib>=3.9.2"],
    "accelerate": [_TORCH, "accelerate>=1.16"],
    "transformers": [_TORCH, "transformers>=5.27", "accelerate>=1.16"],
    "lightning": [_TORCH, "lightning>=2.6"],
    "torchft": [_TORCH, "psutil>=5.9.4", "torchft==0.2.*", "opentelemetry-sdk==1.39.*"],
    "pytorch_lightning": [_TORCH, "pytorch-lightning>=2.6"],
}
_LIMITS = {"torchft": ", whose builds end at Python 3.13"}


def is_installed(package: str) -> bool:
    return find_spec(package) is not None


def advice(package: str, feature: str) -> str:
    """Say that `feature` needs `package`, and how to get it."""
    command = shlex.join(["pip", "install", *REQUIREMENTS[package]])
    return f"{feature} needs {package}{_LIMITS.get(package, '')}. Install it with: {command}"


def require(package: str, feature: str) -> None:
    """Raise an `ImportError` with that advice, unless `package` is installed."""
    if not is_installed(package):
        raise ModuleNotFoundError(advice(package, feature), name=package)
