"""Plain references for Trickle's kernels, and inputs for them."""

import numpy as np

from thinwire._kernels.dtypes import BFLOAT16, FLOAT32, working
from thinwire._kernels.layout import Layout, segment_table, starts_of


def landed(weights, shared, mean, own, rule):
    """The weights, the shared point and the lead after `Device.land`, one value at a time."""
    gain, absorbed, kept, limit = rule
    dtype, work = weights.dtype, working(weights.dtype).type
    weights, shared, own = weights.copy(), shared.copy(), own.copy()
    for i in range(len(weights)):
        lead = work(weights[i]) - work(shared[i : i + 1].astype(dtype)[0]) - work(own[i])
        step = work(mean[i] * gain)
        step = np.clip(step, -limit, limit) if np.isfinite(step) else work(0)
        if np.isfinite(shared[i] + step):
            shared[i] += step
        if np.sign(lead) * np.sign(step) > 0:
            lead -= np.sign(lead) * min(abs(lead), abs(step * absorbed))
        lead = lead * kept if np.isfinite(np.float32(lead)) else work(0)
        weights[i], own[i] = work(shared[i : i + 1].astype(dtype)[0]) + lead, lead
    return weights, shared, own


def landing_case(dtype, count, spoilt):
    random = np.random.default_rng(count)
    shared = random.normal(size=count).astype(working(dtype))
    weights = (shared + 0.1 * random.normal(size=count)).astype(dtype)
    mean, own = (0.1 * random.normal(size=(2, count)) * (random.random((2, count)) < 0.5)).astype(
        "f"
    )
    if spoilt:
        weights[[0, -1]], mean[[1, 2]], own[3] = (np.nan, np.inf), (np.nan, -np.inf), np.nan
    return weights, shared, mean, own, np.array([[0, 0, 0, 0], [2.5, 0.7, 0.9, 0.2]], FLOAT32)


def layout_for(codec, counts):
    rows = zip(starts_of(np.array(counts)), counts, strict=True)
    segments = segment_table((at, count, i, 0, count, 0) for i, (at, count) in enumerate(rows))
    segments["nbytes"] = codec.sizes(segments, FLOAT32)
    segments["offset"] = 3 + starts_of(segments["nbytes"])
    return Layout(segments, FLOAT32)


def ternary_of(values, kept):
    """What one segment decodes to."""
    chosen = np.argsort(-abs(values), kind="stable")[:kept]
    narrow = values[chosen].astype(BFLOAT16).astype(float)
    sizes, result = abs(narrow), np.zeros_like(values)
    if sizes.any():
        matters = sizes > np.float32((sizes**2).sum() / sizes.sum() / 2)
        magnitude = float(np.float32(sizes[matters].mean()).astype(BFLOAT16))
        result[chosen] = np.sign(narrow) * matters * magnitude
    return result


COUNTS = [1, 7, 300, 20_000, 900, 64]


def leads(seed):
    """The last tensor is untouched, and the one before has fewer large values than it may send."""
    random = np.random.default_rng(seed)
    parts = [random.standard_t(5, count) * 10.0 ** random.integers(-6, 3) for count in COUNTS]
    parts[-2] = np.where(np.arange(COUNTS[-2]) % 450 == 7, 1.0, 1e-5 * random.normal(size=900))
    parts[-1][:] = 0
    return np.concatenate(parts).astype(FLOAT32)
