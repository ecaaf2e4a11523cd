import re

import pytest
import torch

from thinwire.private_names import private, require_private


class Mine(torch.nn.Linear):
    _unset = None


@pytest.mark.parametrize(
    ("owner", "name"), [(Mine(1, 1), "Mine"), (Mine, "Mine"), (torch._C, "torch._C")]
)
def test_a_missing_name_is_reported_with_the_release(owner, name):
    expected = f"{name}._gone, which is missing in torch {torch.__version__};"
    with pytest.raises(RuntimeError, match=re.escape(expected)):
        require_private(owner, "__doc__", "_gone")


def test_one_spelling_must_exist():
    assert private(Mine, "_gone", "forward._gone", "_unset", "forward") is None
    assert private(torch, "nn.Linear") is torch.nn.Linear
    with pytest.raises(RuntimeError, match=r"Mine\._old or _new,"):
        private(Mine, "_old", "_new")
