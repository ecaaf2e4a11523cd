import copy
import pickle

import pytest
import torch

import thinwire as tw

IDS = torch.tensor([[0, 1, -1], [2**63 - 1, -(2**63), 1]])


@pytest.mark.parametrize(
    ("options", "hash_ids"), [({}, tw.mix_hash), ({"hash": " Caffe2"}, tw.index_hash)]
)
@pytest.mark.parametrize("seed", [0, -5, 2**64 - 1])
def test_each_id_gets_the_row_that_it_hashes_to(options, hash_ids, seed):
    table = tw.HashedEmbedding(101, 4, seed=seed, **options)
    for ids in (IDS, IDS.T, IDS.int(), IDS[0, 0], IDS[:0]):
        torch.testing.assert_close(table(ids), table.weight[hash_ids(ids, 101, seed).long()])


def test_unsigned_ids_share_rows_with_the_signed_ids_of_the_same_bits():
    table = tw.HashedEmbedding(101, 4)
    torch.testing.assert_close(table(IDS.view(torch.uint64)), table(IDS))


@pytest.mark.parametrize("sparse", [False, True])
def test_gradients_reach_the_rows_that_were_used(sparse):
    table = tw.HashedEmbedding(101, 4, sparse=sparse)
    table(IDS).sum().backward()
    uses = torch.bincount(tw.mix_hash(IDS, 101).flatten(), minlength=101).float()
    assert table.weight.grad.is_sparse == sparse
    torch.testing.assert_close(table.weight.grad.to_dense(), uses[:, None].expand(101, 4))


def test_it_loads_a_plain_embedding_and_survives_copying():
    plain, table = torch.nn.Embedding(101, 4), tw.HashedEmbedding(101, 4, hash="caffe2", seed=3)
    table.load_state_dict(plain.state_dict())
    for twin in (copy.deepcopy(table), pickle.loads(pickle.dumps(table))):
        torch.testing.assert_close(twin(IDS), plain(tw.index_hash(IDS, 101, 3)))
        assert repr(twin) == "HashedEmbedding(101, 4, hash='caffe2', seed=3)"


def test_it_compiles_into_one_graph():
    table = tw.HashedEmbedding(101, 4)
    compiled = torch.compile(table, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(IDS.T), table(IDS.T))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"buckets": 0}, ValueError, "buckets"),
        ({"buckets": 1e6}, TypeError, "buckets"),
        ({"dim": -1}, ValueError, "dim"),
        ({"hash": "md5"}, ValueError, "mix, caffe2, not 'md5'"),
        ({"seed": 2**64}, ValueError, "seed"),
        ({"padding_idx": 0}, ValueError, "padding_idx"),
    ],
)
def test_bad_settings_are_named(options, error, message):
    with pytest.raises(error, match=message):
        tw.HashedEmbedding(**{"buckets": 10, "dim": 4, **options})


def test_float_ids_are_refused():
    with pytest.raises(TypeError, match=r"dtype of ids .* not float32"):
        tw.HashedEmbedding(10, 4)(torch.zeros(3))


@pytest.mark.parametrize("others", [{"seed": 3}, {"hash": "caffe2"}])
def test_a_state_loads_only_where_ids_get_the_same_rows(others, tmp_path):
    def model(**options):
        return torch.nn.Sequential(tw.HashedEmbedding(101, 4, **options))

    torch.save(model().state_dict(), tmp_path / "state")
    state = torch.load(tmp_path / "state")
    model().load_state_dict(state)
    with pytest.raises(ValueError, match=r"0\.weight was saved with hash='mix', seed=0"):
        model(**others).load_state_dict(state)
    del state["0.weight"]
    assert model(**others).load_state_dict(state, strict=False).missing_keys == ["0.weight"]
