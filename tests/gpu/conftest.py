import pytest
from support.gpu import gpu_path


@pytest.fixture(autouse=True)
def _gpu_path():
    with gpu_path():
        yield
