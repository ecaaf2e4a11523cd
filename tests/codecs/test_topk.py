import json
from contextlib import suppress
from itertools import combinations
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.sparse_codecs import (
    UNTOUCHED,
    decoded,
    encoded,
    layout_of,
    length,
    random_values,
    spans,
    three_eager_threads,  # noqa: F401 - an autouse fixture
)

import thinwire as tw
from thinwire._kernels.cpu.sparse import topk_cut
from thinwire._kernels.layout import TASK, one_source, segment_table

CASES = json.loads((Path(__file__).parents[1] / "vectors/topk.json").read_text())["cases"]
LONG = 5 * TASK + 77


def top_positions(x, kept):
    if x.dtype.kind in "iu":
        magnitudes = np.array([abs(value) for value in x.tolist()], np.uint64)
    else:
        magnitudes = x.view(f"u{x.itemsize}") << 1
    return np.sort(np.argsort(~magnitudes, kind="stable")[:kept])


def position_bytes(positions, count):
    """The code that docs/wire-format.md describes."""
    kept, skipped = len(positions), np.asarray(positions) - np.arange(len(positions))

    def unary_length(width):
        highest = (count - kept) >> width
        return kept + highest if highest else 0

    width = min(range(49), key=lambda width: kept * width + unary_length(width))
    lows = (skipped[:, None] >> np.arange(width)) & 1
    unary = np.isin(np.arange(unary_length(width)), (skipped >> width) + np.arange(kept))
    return np.packbits(np.concatenate([lows.ravel(), unary]), bitorder="little").tobytes()


def reference_payload(x, kept):
    positions = top_positions(x, kept)
    return position_bytes(positions, x.size) + x[positions].tobytes()


def reference_decoded(x, kept):
    result, positions = np.zeros_like(x), top_positions(x, kept)
    result[positions] = x[positions]
    return result


def assert_exact(x, k):
    packet, kept = tw.encode(x, tw.TopK(k)), min(k, x.size)
    assert packet.payload.tobytes() == reference_payload(x, kept)
    assert tw.decode(bytes(packet)).tobytes() == reference_decoded(x, kept).tobytes()


def test_byteps_vectors():
    assert CASES
    for case in CASES:
        x, expected = (np.array(case[name], case["dtype"]) for name in ("x", "decoded"))
        assert tw.decode(tw.encode(x, tw.TopK(case["k"]))).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    "dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.int8, np.int64, np.uint64]
)
def test_payloads_equal_the_reference(dtype):
    rng = np.random.default_rng(0)
    for size in (1, 2, 63, 64, 65, 1000, 4095, 4096, TASK, TASK + 1, LONG):
        x = random_values(rng, size, dtype)
        for k in {1, 2, size // 100 + 1, size // 3 + 1, max(size - 1, 1), size, size + 1}:
            assert_exact(x, k)


SHAPES_OF_DATA = {
    "ascending": np.sort,
    "descending": lambda x: -np.sort(-abs(x)),
    "constant": np.ones_like,
    "zero": np.zeros_like,
    "signed zeros": lambda x: x * 0,
    "heavy-tailed": lambda x: x / x[::-1],
    "mostly zero": lambda x: x * (abs(x) > 2.6),
    "few levels": np.rint,
    "periodic": lambda x: x * np.resize(np.float32([1] * 255 + [1e6]), x.size),
    "one cluster": lambda x: x * (abs(np.arange(x.size) - 2 * TASK) < 500),
    "subnormal": lambda x: x * np.float32(1e-43),
    "not finite": lambda x: np.select([x > 3, x < -2.5], [np.float32("nan"), -np.inf], x),
}


@pytest.mark.parametrize("shape", SHAPES_OF_DATA)
@pytest.mark.parametrize(
    "margin", [topk_cut.MARGIN, 0.0, 1e6], ids=["usual", "sample misleads", "band overflows"]
)
def test_exact_on_any_data(shape, margin, monkeypatch):
    monkeypatch.setattr(topk_cut, "MARGIN", margin)
    x = SHAPES_OF_DATA[shape](np.random.default_rng(1).standard_normal(LONG, np.float32))
    for k in (1, 50, 800, LONG // 2, LONG - 3):
        assert_exact(x, k)
        assert_exact(x[::40].copy(), k // 40 + 1)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_ties_go_to_the_lowest_positions_at_any_thread_count(threads):
    tw.set_threads(threads)
    x = np.resize(np.float32([1, -1]), LONG)
    x[-1] = 2
    kept = np.flatnonzero(tw.decode(tw.encode(x, tw.TopK(2 * TASK + 5))))
    assert kept.tolist() == [*range(2 * TASK + 4), LONG - 1]


def test_the_largest_magnitudes_of_each_kind():
    def top(values, dtype):
        return tw.decode(tw.encode(np.array(values, dtype), tw.TopK(1)))

    np.testing.assert_equal(top([np.inf, np.nan, -np.inf], np.float32), [0, np.nan, 0])
    assert top([127, -128, -127], np.int8).tolist() == [0, -128, 0]
    assert top([2**63 - 1, -(2**63)], np.int64).tolist() == [0, -(2**63)]
    assert top([2**64 - 2, 2**64 - 1], np.uint64).tolist() == [0, 2**64 - 1]


def test_positions_never_cost_more_than_plain_indices_or_a_bitmap():
    counts = [*range(1, 300), 2**16, 2**16 + 1, 2**32, 2**40]
    segments = segment_table((0, n, 0, 0, n, 0) for n in counts)
    for k in (*range(1, 300), 2**15, 2**31):
        sizes = tw.TopK(k).sizes(segments, np.dtype(np.uint8))
        for n, size in zip(counts, sizes.tolist(), strict=True):
            kept = min(k, n)
            assert size - kept <= -(-min(kept * (n - 1).bit_length(), n) // 8)


def kept_count(k, count, position=0, total=None):
    segments = segment_table([(0, count, 0, position, total or count, 0)])
    return int(tw.TopK(k).shares(segments)["kept"][0])


@pytest.mark.parametrize(
    ("k", "count", "expected"),
    [
        (0.29, 100, 29),
        (np.float32(0.29), 100, 29),
        (1 / 3, 300, 100),
        (0.1, 49, 4),
        (0.001, 10, 1),
        (0.999, 10, 9),
        (1, 10, 1),
        (3.0, 10, 3),
        (10**12, 10, 10),
    ],
)
def test_the_meaning_of_k(k, count, expected):
    assert kept_count(k, count) == expected


def test_shards_share_out_k():
    for k, total, expected in ((0.01, 5 * 2**40, 5 * 2**40 // 100), (13, 1280, 13), (2, 1280, 5)):
        shares = [kept_count(k, total // 5, i * total // 5, total) for i in range(5)]
        assert sum(shares) == expected
        assert max(shares) - min(shares) <= 1


@pytest.mark.parametrize("k", [0, -1, 2.5, np.nan, np.inf, 2**63, True, "many", None])
def test_bad_k(k):
    with pytest.raises(ValueError, match="k must be"):
        tw.TopK(k)


def test_one_point_zero_is_refused_except_in_byteps_settings():
    for build in (lambda: tw.TopK(1.0), lambda: tw.codec("topk:k=1.0")):
        with pytest.raises(ValueError, match="one value or all"):
            build()
    assert tw.codec({"compressor": "topk", "k": 1.0}) == tw.TopK(1)
    assert tw.codec({"compressor": "randomk", "k": "2.7"}) == tw.RandomK(2)


@pytest.mark.parametrize("k", [1, 2**60 + 1, 1e3, 0.01, 1 / 3, 1e-9])
def test_the_name_round_trips(k):
    for codec in (tw.TopK(k), tw.TopK(k, dtype="bf16"), tw.RandomK(k, unbiased=False)):
        assert repr(tw.codec(str(codec))) == repr(codec)


def test_a_narrower_dtype_carries_only_wider_floats():
    codec = tw.codec({"compressor": "topk", "k": 2, "fp16": True})
    x = np.float32([1.0001, 0.1, -3.3, 1.0002])
    packet = tw.encode(x, codec)
    assert packet.payload[-4:].tobytes() == x[2:].astype(np.float16).tobytes()
    assert tw.decode(packet).tolist() == [0, 0, np.float16(-3.3), 1]
    assert tw.decode(tw.encode(np.int64([2**60 + 1]), codec)).tolist() == [2**60 + 1]


COUNTS = [256, 1, LONG, 4096, 300, TASK + 1]


def test_segments_are_encoded_and_decoded_on_their_own():
    codec = tw.TopK(40)
    layout = layout_of(codec, COUNTS, np.float32)
    x = random_values(np.random.default_rng(2), length(layout), np.float32)
    expected_payload, expected = np.full(layout.nbytes, UNTOUCHED, np.uint8), np.full_like(x, 7)
    for values, own in spans(layout):
        expected_payload[own] = list(reference_payload(x[values], 40))
        expected[values] = reference_decoded(x[values], 40)
    payload = encoded(codec, x, layout)
    np.testing.assert_array_equal(payload, expected_payload)
    np.testing.assert_array_equal(decoded(codec, payload, layout)[0], expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_mean_is_summed_in_source_order(dtype):
    codec, weights, rng = tw.TopK(0.3), (2, 1, 3), np.random.default_rng(3)
    layout = layout_of(codec, COUNTS, dtype)
    inputs = [random_values(rng, length(layout), dtype) for _ in weights]
    payloads = [encoded(codec, x, layout) for x in inputs]
    singles = [decoded(codec, payload, layout)[0].astype(np.float32) for payload in payloads]
    expected = sum(weight * single for weight, single in zip(weights, singles, strict=True)) / 6
    mean, finite = decoded(codec, payloads, layout, (0, 0, 0), weights)
    assert finite
    np.testing.assert_array_equal(mean, expected.astype(dtype))


@pytest.mark.parametrize(("value", "finite"), [(3e38, True), (np.inf, False)])
def test_a_mean_overflows_only_if_it_must(value, finite):
    codec, x = tw.TopK(2), np.float32([0, value, 1])
    layout = layout_of(codec, [3], np.float32)
    mean, said_finite = decoded(codec, [encoded(codec, x, layout)] * 4, layout, [0] * 4, [1] * 4)
    assert said_finite == finite
    np.testing.assert_array_equal(mean, x)


def test_subtraction_touches_only_the_sent_positions():
    codec = tw.TopK(1)
    layout = layout_of(codec, [3], np.float16)
    payloads = encoded(codec, np.float16([1, 5, 2]), layout)[None]
    residual = np.float32([np.nan, 5.25, -0.0])
    assert codec.decode(payloads, one_source(0), layout, residual, subtract=True)
    assert residual.tobytes() == np.float32([np.nan, 0.25, -0.0]).tobytes()


def test_feedback_conserves_the_input():
    codec, rng = tw.ErrorFeedback(tw.TopK(0.05)), np.random.default_rng(4)
    residual = np.zeros(LONG, np.float32)
    for _ in range(3):
        x = random_values(rng, LONG, np.float32)
        sent = tw.decode(tw.encode(x, codec, key="x"))
        np.testing.assert_array_equal(sent, reference_decoded(x + residual, LONG // 20))
        np.testing.assert_array_equal(sent + codec.residual("x"), x + residual)
        residual = codec.residual("x")


@pytest.mark.parametrize(("count", "kept"), [(11, 1), (11, 2), (12, 5), (21, 3), (9, 8)])
def test_check_accepts_just_the_codes_of_ascending_positions(count, kept):
    codec = tw.TopK(kept)
    layout = layout_of(codec, [count], np.float32)
    nbytes = layout.nbytes - 4 * kept
    valid = {position_bytes(chosen, count) for chosen in combinations(range(count), kept)}
    accepted = set()
    for number in range(256**nbytes):
        code = number.to_bytes(nbytes)
        with suppress(tw.DecodeError):
            codec.check(np.frombuffer(code + b"\xff" * 4 * kept, np.uint8), layout)
            accepted.add(code)
    assert accepted == valid


@pytest.mark.parametrize("k", [1, 7, 0.01, 0.4, 0.99])
def test_any_bytes_decode_within_bounds(k):
    codec, rng = tw.TopK(k), np.random.default_rng(5)
    layout = layout_of(codec, COUNTS, np.float32)
    inside = np.zeros(length(layout), bool)
    for values, _ in spans(layout):
        inside[values] = True
    for ones in (0, 0.02, 0.3, 0.5, 0.9, 1):
        payload = np.packbits(rng.random(8 * layout.nbytes) < ones)
        single, mean = (
            decoded(codec, payload, layout),
            decoded(codec, [payload] * 2, layout, (0, 0), (1, 1)),
        )
        assert (single[0][~inside] == 7).all()
        assert (mean[0][~inside] == 7).all()
    with pytest.raises(tw.DecodeError, match="positions are malformed"):
        codec.check(payload, layout)


@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize("count", [3, 300, 17_000])
def test_decoding_writes_just_its_output_wherever_that_begins(dtype, count):
    x = np.zeros(count, dtype)
    x[[0, -1]] = 5
    packet = tw.encode(x, tw.TopK(2))
    for start in range(65):
        memory = np.ones(count + 130, dtype)
        tw.decode(packet, memory[start : start + count])
        np.testing.assert_array_equal(memory, np.pad(x, (start, 130 - start), constant_values=1))
