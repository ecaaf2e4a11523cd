import os
import shutil

import hypothesis
import pytest
from support.economy import economise
from support.seeding import seed_everything

economise()

# Workers take whole files in this order, and then the rest. Those are short, so both end together.
_LONGEST_FIRST = (
    "gpu/",
    "integrations/",
    "elastic/",
    "fuzz/",
    "cli/",
    "test_docs.py",
    "collectives/test_transports.py",
    "codecs/test_conformance.py",
    "arrays/test_reduce",
    "pytorch/",
    "trickle/",
    "models/",
    "collectives/",
    "arrays/",
)

# Nothing that passes on a fast machine may fail on a slow one, or on the next run.
hypothesis.settings.register_profile(
    "repeatable",
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("repeatable")


def pytest_collection_modifyitems(items):
    def turn(item):
        starts = (item.nodeid.startswith(f"tests/{each}") for each in _LONGEST_FIRST)
        return [*starts, True].index(True)

    items.sort(key=turn)


@pytest.fixture(autouse=True)
def _seeded(monkeypatch):
    seed_everything(monkeypatch.setattr)


def _has_gpu():
    if not shutil.which("nvidia-smi"):
        return False
    import torch

    return torch.cuda.is_available()


# Triton reads this when it is first imported, which torch may do in any test.
if not _has_gpu():
    os.environ["TRITON_INTERPRET"] = "1"
