"""Masks of zero rows, for segments that begin and end anywhere in a row."""

import numpy as np
import pytest
from support.codecs import normal

import thinwire as tw
from thinwire._kernels.layout import TASK, Layout, mask_sizes, one_source, segment_table

CODEC = tw.OneBit()  # never decodes a shown value to zero, and its scale counts the shown values


def check(row, position, count, zero_share, dtype):
    rng = np.random.default_rng([row, position, count])
    rows = (position + np.arange(count)) // row - position // row
    x = normal(count, dtype) * (rng.random(count) < max(0.5, 1 / row)).astype(dtype)
    x[(rng.random(rows[-1] + 1) < zero_share)[rows]] = -0.0
    is_zero = np.bincount(rows, x != 0) == 0
    segments = segment_table([(5, count, 0, position, position + count, row)])
    segments["nbytes"] = CODEC.sizes(segments, x.dtype)
    layout = Layout(segments, x.dtype, between_ranks=True)
    values, payload = np.pad(x, 5, constant_values=1), np.full(layout.nbytes, 0xAA, np.uint8)

    CODEC.encode(values, layout, payload, 0)
    mask = payload[-mask_sizes(segments)[0] :]
    np.testing.assert_array_equal(mask, np.packbits(is_zero, bitorder="little"))
    CODEC.decode(payload[None], one_source(0), layout, values)
    shown = ~is_zero[rows]
    scale = abs(x).sum(dtype=np.float64) / max(shown.sum(), 1)
    np.testing.assert_allclose(abs(values[5:-5]), shown * scale, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("row", [*range(1, 19), 31, 33, 100, 255, 256, 257, 1000, TASK + 1])
def test_masks_match_a_plain_count(row, dtype):
    for position in 0, 1, 7 * row - 1:
        for count in 1, 31, 8 * row, 700, TASK + 1, 2 * TASK + 300:
            for zero_share in 0.002, 0.6:
                check(row, position, count, zero_share, dtype)
