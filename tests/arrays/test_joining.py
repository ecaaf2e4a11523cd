import tracemalloc

import numpy as np
import pytest

from thinwire.arrays.joining import joined


@pytest.mark.parametrize("length", [0, 5, 2**25 + 3])
def test_parts_are_joined_in_one_copy(length):
    large = np.random.default_rng(0).integers(0, 256, length, np.uint8)
    parts = b"head", b"", large, large[:70_001].data, b"tail"
    expected = b"".join(parts)
    assert joined(parts) == expected  # which compiles
    tracemalloc.start()
    try:
        assert type(joined(parts)) is bytes
        assert tracemalloc.get_traced_memory()[1] < len(expected) + 10_000
    finally:
        tracemalloc.stop()
