"""An embedding table for ids that have no vocabulary."""

from typing import Any

import torch

from thinwire.arrays.hashing import checked_seed, index_hash, mix_hash
from thinwire.arrays.integers import INT64_MAX, whole_number

_HASHES = {"mix": mix_hash, "caffe2": index_hash}


def _hash_ids(ids: torch.Tensor, buckets: int, seed: int, hash: str) -> torch.Tensor:
    return _HASHES[hash](ids, buckets, seed).long().contiguous()


# As an operator, the hash is one opaque step to torch.compile and torch.export.
_OPERATOR = "thinwire::hash_ids"
torch.library.define(_OPERATOR, "(Tensor ids, int buckets, int seed, str hash) -> Tensor")
torch.library.impl(_OPERATOR, "default", _hash_ids)
torch.library.register_fake(_OPERATOR, lambda ids, *_: ids.new_empty(ids.shape, dtype=torch.int64))


def _hash_settings(table: "HashedEmbedding") -> str:
    return f"hash={table.hash!r}, seed={table.seed}"


def _note_hash(table: "HashedEmbedding", state: Any, prefix: str, metadata: Any) -> None:
    metadata["hashed by"] = _hash_settings(table)


def _check_hash(table: "HashedEmbedding", state: Any, prefix: str, metadata: Any, *_: Any) -> None:
    saved = metadata.get("hashed by")
    if saved and saved != _hash_settings(table) and f"{prefix}weight" in state:
        raise ValueError(
            f"{prefix}weight was saved with {saved}, but this table has {_hash_settings(table)}, "
            "so ids would get the wrong rows"
        )


class HashedEmbedding(torch.nn.Embedding):
    """`torch.nn.Embedding` for raw ids: any 64-bit integer is hashed to one of `buckets` rows.

    `hash` is "mix" for `mix_hash`, or "caffe2" for `index_hash`, which weights trained with
    Caffe2's IndexHash need. Other options, such as `sparse=True`, go to `torch.nn.Embedding`.
    The state is that of a plain embedding. Its metadata names `hash` and `seed`, and a table with
    others refuses it.
    """

    def __init__(
        self, buckets: int, dim: int, *, hash: str = "mix", seed: int = 0, **options: Any
    ) -> None:
        name = str(hash).strip().lower()
        if name not in _HASHES:
            raise ValueError(f"hash must be one of {', '.join(_HASHES)}, not {hash!r}")
        if options.get("padding_idx") is not None:
            raise ValueError("padding_idx would silence every id that shares its bucket")
        seed = checked_seed(seed)
        buckets = whole_number(buckets, "buckets", 1, INT64_MAX)
        super().__init__(buckets, whole_number(dim, "dim", 1, INT64_MAX), **options)
        self.hash, self.seed = name, seed
        self.register_state_dict_post_hook(_note_hash)
        self.register_load_state_dict_pre_hook(_check_hash)

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        """The row of `weight` that each id uses."""
        return torch.ops.thinwire.hash_ids.default(ids, self.num_embeddings, self.seed, self.hash)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """The vectors of `ids`, along a new last axis."""
        return super().forward(self.rows(ids))

    def extra_repr(self) -> str:
        """The settings that `repr` shows."""
        return f"{super().extra_repr()}, {_hash_settings(self)}"
