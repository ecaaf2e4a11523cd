import pytest
from support.gpu import gpu_path


@pytest.fixture(autouse=True)
def _gpu_path(monkeypatch):
    with gpu_path():
        yield
        monkeypatch.undo()  # any later, and it would put the patches of `gpu_path` back
