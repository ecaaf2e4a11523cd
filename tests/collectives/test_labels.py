from concurrent.futures import Future

import ml_dtypes
import numpy as np
import pytest
import torch
from support.traffic import bytes_sent

import thinwire as tw
from thinwire.collectives import labels


def received(fn, **options):
    """What a rank without labels gets: a result or an exception."""

    def run(group):
        view = group.with_split("vertical", label_rank=1)
        try:
            outcome = view.apply_with_labels(lambda: fn(view), **options)
        except Exception as error:
            outcome = error
        assert group.sum(1) == 3
        return outcome

    return tw.run_local(run, 3)[0]


NESTED = np.dtype([("id", "u1"), ("box", [("xy", ">f4", (2,)), ("tag", "S3")])], align=True)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (5, 7), (9001,)])
@pytest.mark.parametrize(
    "dtype", ["?", "c16", "g", "M8[ms]", "m8[D]", "S3", "U4", ml_dtypes.float8_e4m3fn, NESTED]
)
def test_any_shape_and_dtype(shape, dtype):
    array = np.random.default_rng(0).integers(0, 9, shape).astype(dtype)
    result = received(lambda _: array)
    np.testing.assert_array_equal(result, array, strict=True)
    assert result.flags.writeable
    assert result.flags.aligned


def test_containers_and_plain_values():
    plain = {"auc": 0.1, 3: [None, True, 2**80, "é", b"\0x\0", b"", 1j], (1, 2): (np.inf,)}
    tensor = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T
    got_plain, got_tensor, scalar = received(lambda _: (plain, tensor, np.float32(2)))
    assert repr(got_plain) == repr(plain)
    torch.testing.assert_close(got_tensor, tensor)
    assert repr(scalar) == repr(np.float32(2))


@pytest.mark.parametrize("result", [np.array([{}]), {1}, [object()], np.zeros(1, "i4,O")])
def test_what_would_need_pickling_fails_on_all_ranks(result):
    assert repr(received(lambda _: result)) == "PeerError('rank 1 raised TypeError')"


def test_a_receiver_never_builds_pointers_from_a_peers_bytes(monkeypatch):
    monkeypatch.setattr(labels, "_describe", lambda dtype: "O")
    error = received(lambda _: np.zeros(1))
    assert isinstance(error, tw.PeerError)
    assert "rank 1 sent a result that cannot be read" in str(error)


def test_the_holder_can_reveal_its_error():
    error = received(lambda _: int("spam"), reveal_error=True)
    assert str(error).startswith("rank 1 raised ValueError: invalid literal")


def test_neither_error_text_nor_unselected_fields_are_sent():
    table = np.array([(0.5, b"secret")] * 99, [("score", "f4"), ("label", "S6")])

    def run(group):
        view = group.with_split("vertical")
        assert (view.apply_with_labels(lambda: table[["score"]])["score"] == 0.5).all()
        with pytest.raises((ValueError, tw.PeerError)):
            view.apply_with_labels(lambda: int("secret"))

    assert b"secret" not in b"".join(map(bytes, bytes_sent(run, 2).messages[0]))


def test_the_function_may_aggregate():
    assert received(lambda view: view.ratio(view.sum(1), 4)) == 0.25


def test_a_collective_inside_the_function_fails_all_ranks_once():
    error = received(lambda view: view.with_split("row"))
    assert "apply_with_labels on ranks 0 and 2, with_split on rank 1" in str(error)


@pytest.mark.parametrize("ranks", [2, 3, 16])
def test_no_rank_sends_much_more_than_one_copy(ranks):
    x = np.ones(1 << 16)
    traffic = bytes_sent(lambda g: g.with_split("vertical").apply_with_labels(lambda: x), ranks)
    assert max(traffic.totals) < 1.05 * x.nbytes


def test_the_same_exception_object_is_relayed_each_time():
    failed = Future()
    failed.set_exception(OSError("no labels"))

    def run(group):
        view = group.with_split("vertical")
        for _ in range(2):
            with pytest.raises((OSError, tw.PeerError), match=r"no labels|rank 0 raised OSError"):
                view.apply_with_labels(failed.result)
        return group.sum(1)

    assert tw.run_local(run, 2) == [2, 2]
