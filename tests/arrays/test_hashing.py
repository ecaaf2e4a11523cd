import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.threads import threads

import thinwire as tw

CAFFE2 = json.loads((Path(__file__).parents[1] / "vectors/index_hash.json").read_text())["cases"]
HASHES = [tw.index_hash, tw.mix_hash]


def plain_index_hash(id_, modulo, seed, width):
    h = seed * 0xDEADBEEF
    for byte in id_.to_bytes(width, "little", signed=True):
        h = 65537 * h + (byte - 256 if byte > 127 else byte)
    half = 1 << (8 * width - 1)
    return ((h + half) % (2 * half) - half) % modulo


def splitmix64(state, position):
    z = (state + position * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def plain_mix_hash(id_, modulo, seed):
    return splitmix64(splitmix64(seed, 1), id_) * modulo >> 64


def chi_squared_score(buckets, modulo):
    """How many standard deviations the unevenness lies above that of random buckets."""
    counts, expected = np.bincount(buckets, minlength=modulo), len(buckets) / modulo
    return (((counts - expected) ** 2).sum() / expected - (modulo - 1)) / np.sqrt(2 * (modulo - 1))


def test_index_hash_equals_caffe2():
    assert {case["dtype"] for case in CAFFE2} == {"int32", "int64"}
    for case in CAFFE2:
        buckets = tw.index_hash(np.array(case["ids"], case["dtype"]), case["modulo"], case["seed"])
        assert buckets.dtype == case["dtype"]
        assert buckets.tolist() == case["expected"]


@pytest.mark.parametrize("width", [4, 8])
@settings(max_examples=200)
@given(data=st.data(), seed=st.integers(-(2**63), 2**63 - 1))
def test_hashes_equal_their_definitions(width, data, seed):
    top = 2 ** (8 * width - 1) - 1
    ids = data.draw(st.lists(st.integers(-top - 1, top), max_size=40))
    near_power = st.builds(lambda k, d: 2**k + d, st.integers(1, 8 * width - 2), st.integers(-1, 1))
    modulo = data.draw(st.integers(1, top) | st.just(top) | near_power)
    array = np.array(ids, f"i{width}")
    expected = [plain_index_hash(each, modulo, seed, width) for each in ids]
    assert tw.index_hash(array, modulo, seed).tolist() == expected
    expected = [plain_mix_hash(each, modulo, seed) for each in ids]
    assert tw.mix_hash(array, modulo, seed).tolist() == expected


def test_mix_hash_values_are_pinned():
    """Trained tables depend on these. They must never change."""
    assert splitmix64(0, 1) == 0xE220A8397B1DCDAF  # the generator's well-known first output
    ids = [0, 1, 2, -1, 2**63 - 1, -(2**63)]
    assert tw.mix_hash(ids, 1000).tolist() == [281, 652, 701, 970, 640, 261]
    assert tw.mix_hash(ids[:2], 2**63 - 1, seed=-7).tolist() == [
        6167083144888879718,
        766986453117570576,
    ]


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "u1", "u2", "u4", "u8", ">i8"])
def test_mix_hash_ignores_the_dtype(dtype):
    ids = [np.iinfo(dtype).min, 0, 5, np.iinfo(dtype).max]
    buckets = tw.mix_hash(np.array(ids, dtype), 10**9, seed=2**64 - 1)
    assert buckets.dtype == (np.int32 if dtype == "i4" else np.int64)
    assert buckets.tolist() == [plain_mix_hash(each, 10**9, -1) for each in ids]


@pytest.mark.parametrize("modulo", [2**4, 2**10, 2**16, 1000])
def test_mix_hash_spreads_sequential_and_strided_ids(modulo):
    for stride in (1, -1, 3, 256, 1000, 65536, 65537, 2**32, 2**45):
        buckets = tw.mix_hash(np.arange(2**18) * stride, modulo)
        assert abs(chi_squared_score(buckets, modulo)) < 4.5, stride


def test_mix_hash_seeds_and_neighbours_are_unrelated():
    ids = np.arange(2**18)
    base = tw.mix_hash(ids, 64)
    for other in (tw.mix_hash(ids, 64, 1), tw.mix_hash(ids - 1, 64, 1), tw.mix_hash(ids + 1, 64)):
        assert abs(chi_squared_score(base * 64 + other, 64 * 64)) < 4.5


@pytest.mark.parametrize("hash_ids", HASHES)
def test_any_layout_is_hashed_in_place_of_each_id_and_left_alone(hash_ids):
    ids = np.arange(-60, 60).reshape(4, 5, 6)
    expected = hash_ids(ids.ravel(), 97).reshape(ids.shape)
    for view in (
        lambda x: x.T,
        lambda x: x.transpose(1, 0, 2)[::-1, :, ::2],
        lambda x: np.broadcast_to(x[0, 0], (3, 6)),
        lambda x: x[1, 2, 3, ...],
        lambda x: x[:0],
    ):
        np.testing.assert_array_equal(hash_ids(view(ids), 97), view(expected), strict=True)
    np.testing.assert_array_equal(ids.ravel(), np.arange(-60, 60))


@pytest.mark.parametrize("hash_ids", HASHES)
def test_tensors_give_tensors(hash_ids):
    ids = torch.arange(12, dtype=torch.int32).reshape(3, 4).T
    torch.testing.assert_close(hash_ids(ids, 7), torch.from_numpy(hash_ids(ids.numpy(), 7)))


@pytest.mark.parametrize("hash_ids", HASHES)
def test_threads_do_not_change_buckets(hash_ids):
    ids = np.arange(500_003)
    with threads(1):
        expected = hash_ids(ids, 1009)
    with threads(3):
        np.testing.assert_array_equal(hash_ids(ids, 1009), expected)


@pytest.mark.parametrize("hash_ids", HASHES)
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([1.5], 10), TypeError, "dtype of ids.*not float64"),
        (([True], 10), TypeError, "dtype of ids.*not bool"),
        (([1], 0), ValueError, "modulo must be from 1 .* not 0"),
        (([1], 2**63), ValueError, "modulo"),
        ((np.int32([1]), 2**31), ValueError, "modulo must be from 1 to 2147483647"),
        (([1], 10.0), TypeError, "modulo must be an integer, not 10.0"),
        (([1], 10, 2**64), ValueError, "seed"),
        (([1], 10, None), TypeError, "seed"),
    ],
)
def test_bad_arguments_are_named(hash_ids, arguments, error, message):
    with pytest.raises(error, match=message):
        hash_ids(*arguments)


def test_index_hash_takes_only_the_dtypes_that_caffe2_defines():
    with pytest.raises(TypeError, match="int64, int32, not int16"):
        tw.index_hash(np.int16([1]), 10)
