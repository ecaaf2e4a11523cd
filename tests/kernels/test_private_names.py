import numba
import pytest

from thinwire._kernels import private_names


def test_a_missing_name_is_reported_with_the_release():
    with pytest.raises(ImportError, match=rf"core\._gone, which numba {numba.__version__} lacks"):
        private_names.require(numba, numba, "core.caching", "core._gone")
