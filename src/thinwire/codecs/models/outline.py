"""All of a model but its values: the nesting, the names, and each array's dtype and shape.

Working that out takes microseconds for each array, so it is done once and kept.
"""

import functools
import json
import math
import zlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from thinwire._kernels.cpu.scattered import BLOCK, Blocks
from thinwire._kernels.cpu.trace import CACHE_LINE
from thinwire._kernels.dtypes import COMPLEXES, FLOATS, REALS, Array, DType
from thinwire._kernels.layout import row_length, starts_of
from thinwire.codecs.base import Codec
from thinwire.codecs.wire import ADDRESSABLE_VALUES, MAX_AXES

MOST_ENTRIES, DEEPEST, LONGEST_NAME, LONGEST_OUTLINE = 250_000, 32, 4096, 1 << 24

LEAF = 0
# LEAF for an array or a number, None, a text, or (container, keys, children, PyTorch's metadata).
type Node = Any
type Path = tuple[str | int, ...]
KINDS = ARRAY, TENSOR, SCALAR, NUMBER = "array", "tensor", "scalar", "number"
_EIGHT_BITS = [f"float8_{each}" for each in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
DTYPES = {each.name: each for each in (*REALS, *COMPLEXES, *map(np.dtype, _EIGHT_BITS))}
_CONTAINERS = {"dict": dict, "ordered": OrderedDict, "list": list, "tuple": tuple}


class Form(NamedTuple):
    kind: str
    dtype: DType
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


def name_of(path: Path) -> str:
    return "/".join(map(str, path))


def shown(path: Path) -> str:
    """For messages. Others chose the name, so it is quoted and cut short."""
    return repr(name_of(path)[:200]) if path else "the array"


class Outline:
    """`leaves` has [kind, dtype, shape] for each, or the number of an earlier one with its memory.

    The model's *arrays* are its leaves without those repeats. What is malformed raises ValueError.
    """

    def __init__(self, tree: Node, leaves: Sequence[Any]) -> None:
        self._tree, self._leaves, self._entries, self._characters = tree, leaves, 0, 0
        self.texts: dict[Path, str | None] = {}
        self.paths = [*self._walk(tree, ())]
        if len(self.paths) != len(leaves):
            raise ValueError(f"it has {len(self.paths)} places for {len(leaves)} arrays")
        self.forms: list[Form] = []
        self.first_leaves: list[int] = []
        self.array_of: list[int] = []  # for each leaf
        for number, (path, leaf) in enumerate(zip(self.paths, leaves, strict=True)):
            if type(leaf) is int and 0 <= leaf < number:
                self.array_of.append(self.array_of[leaf])
            else:
                self.array_of.append(len(self.forms))
                self.forms.append(_checked_form(path, *leaf))
                self.first_leaves.append(number)
        counts = [math.prod(each.shape) for each in self.forms]
        self.total = sum(counts)
        if self.total > ADDRESSABLE_VALUES:
            raise ValueError(f"it has {self.total:,} values, past the limit of any array")
        self.counts = np.array(counts, np.int64)
        self.itemsizes = np.array([each.dtype.itemsize for each in self.forms], np.int64)
        self.nbytes = self.counts * self.itemsizes
        self.block_counts = -(-self.nbytes // BLOCK)
        self.misalignments = np.minimum(self.itemsizes, 8) - 1  # bits that no address should have

    def _walk(self, node: Node, path: Path) -> Iterator[Path]:
        self._entries += 1
        self._characters += sum(len(key) if type(key) is str else 1 for key in path)
        check_size(self._entries, len(path))
        if self._characters > 4 * LONGEST_OUTLINE:
            raise ValueError(f"its whole names have over {4 * LONGEST_OUTLINE:,} characters in all")
        if type(node) is int and node == LEAF:
            yield path
        elif node is None or type(node) is str:
            self.texts[path] = node
        else:
            container, keys, children, metadata = node
            is_dict = issubclass(_CONTAINERS[container], dict)
            if is_dict:
                _check_keys(keys, path)
            if metadata is not None and (container != "ordered" or json.loads(metadata) is None):
                raise ValueError(f"{shown(path)} has malformed metadata")
            for key, child in zip(keys if is_dict else range(len(children)), children, strict=True):
                yield from self._walk(child, (*path, key))

    def path_of(self, array: int) -> Path:
        return self.paths[self.first_leaves[array]]

    @functools.cached_property
    def stored(self) -> bytes:
        text = json.dumps([self._tree, self._leaves], separators=(",", ":")).encode()
        if len(text) > LONGEST_OUTLINE:
            raise ValueError(f"names, texts and shapes take over {LONGEST_OUTLINE:,} bytes in all")
        return zlib.compress(_with_few_brackets(text))

    @functools.cached_property
    def descriptions(self) -> list[str]:
        """Of each array. They are the same for a tensor and for its NumPy view."""
        return [
            json.dumps([self.path_of(i), dtype.name, shape], separators=(",", ":"))
            for i, (_, dtype, shape) in enumerate(self.forms)
        ]

    @functools.cached_property
    def keys(self) -> Any:
        """For each array's digest."""
        texts = map(str.encode, self.descriptions)
        return np.array([*map(xxhash.xxh3_64_intdigest, texts)], np.uint64)

    @functools.cached_property
    def floats(self) -> dict[DType, Any]:
        """The arrays of each float type that there is, and that hold any values."""
        arrays: dict[DType, list[int]] = {}
        for number in self.counts.nonzero()[0].tolist():
            arrays.setdefault(self.forms[number].dtype, []).append(number)
        return {dtype: np.array(arrays[dtype]) for dtype in FLOATS if dtype in arrays}

    @functools.cached_property
    def compressible(self) -> Any:
        """Vectors hold such things as variances, which noise could make invalid."""
        return np.array(
            [
                dtype in FLOATS and (not self.paths[0] or _is_large_matrix(shape))
                for _, dtype, shape in self.forms
            ],
            bool,
        ) & (self.counts > 0)

    @functools.cached_property
    def rows(self) -> Any:
        return np.array([row_length(each.shape) for each in self.forms], np.int64)

    @functools.cached_property
    def not_floats(self) -> list[int]:
        return sorted({*range(len(self.forms))}.difference(*self.floats.values()))

    def room(self, chosen: Array | None) -> tuple[Array, int]:
        """Where arrays lie in one buffer if each begins a cache line, and that buffer's length."""
        if chosen is None:
            return self._room_for_all
        sizes = -(-self.nbytes // CACHE_LINE) * CACHE_LINE * chosen
        return starts_of(sizes), int(sizes.sum())

    @functools.cached_property
    def _room_for_all(self) -> tuple[Array, int]:
        return self.room(np.ones(len(self.forms), bool))

    @functools.cached_property
    def partial_lines(self) -> Any:
        """The cache lines of the `room` for all that an array does not fill."""
        return (self._room_for_all[0] + self.nbytes)[self.nbytes % CACHE_LINE > 0] // CACHE_LINE

    @functools.cached_property
    def all_blocks(self) -> Blocks:
        return self.blocks(np.arange(len(self.forms)))

    def blocks(self, arrays: Array) -> Blocks:
        """Of the arrays with these numbers."""
        return Blocks.of(self.nbytes, arrays)

    def rebuild(self, arrays: Sequence[Any]) -> Any:
        """The model with these arrays."""
        return _built(("list", None, [self._tree], None), map(arrays.__getitem__, self.array_of))[0]


def _built(node: Node, leaves: Iterator[Any]) -> Any:
    """Not a closure: one that calls itself is a cycle, and would keep the model's memory."""
    if node is None or type(node) is str:
        return node
    container, keys, children, metadata = node
    items = [next(leaves) if each == LEAF else _built(each, leaves) for each in children]
    kind: Any = _CONTAINERS[container]
    result = kind(zip(keys, items, strict=True) if issubclass(kind, dict) else items)
    if metadata is not None:
        result._metadata = json.loads(metadata, object_pairs_hook=OrderedDict)
    return result


def _is_large_matrix(shape: tuple[int, ...]) -> bool:
    return max(shape, default=1) < math.prod(shape) >= Codec.plain_below


def check_size(entries: int, depth: int) -> None:
    if entries > MOST_ENTRIES:
        raise ValueError(f"a model may have at most {MOST_ENTRIES:,} entries")
    if depth > DEEPEST:
        raise ValueError(f"a model may be nested at most {DEEPEST} deep, and must not hold itself")


def _with_few_brackets(text: bytes) -> bytes:
    """Each becomes an object before any entry can be counted."""
    if text.count(b"[") + text.count(b"{") > 4 * MOST_ENTRIES:
        raise ValueError(f"its outline has over {4 * MOST_ENTRIES:,} brackets")
    return text


def _check_keys(keys: Any, path: Path) -> None:
    if type(keys) not in (list, tuple) or not {*map(type, keys)} <= {str, int}:
        raise ValueError(f"the keys of {shown(path)} must be texts or whole numbers")
    if len({*keys}) < len(keys):
        raise ValueError(f"{shown(path)} has a key twice")
    if any(len(str(key)) > LONGEST_NAME for key in keys):
        raise ValueError(f"a name may have at most {LONGEST_NAME:,} characters")


def _checked_form(path: Path, kind: Any, dtype: Any, shape: Any) -> Form:
    if dtype not in DTYPES:
        raise ValueError(f"{shown(path)} is of the type {str(dtype)[:40]!r}, which cannot be sent")
    if (
        kind not in KINDS
        or len(shape) > (MAX_AXES if kind in (ARRAY, TENSOR) else 0)
        or not all(type(each) is int and each >= 0 for each in shape)
        or math.prod(filter(None, shape)) > ADDRESSABLE_VALUES
    ):
        raise ValueError(f"{shown(path)} has a malformed kind or shape")
    return Form(kind, DTYPES[dtype], tuple(shape))


def unzipped(data: bytes, most: int) -> bytes:
    """Raises ValueError, without unpacking more than `most` bytes."""
    try:
        text = (stream := zlib.decompressobj()).decompress(data, most + 1)
    except zlib.error as error:
        raise ValueError(error) from None
    if len(text) > most or not stream.eof or stream.unused_data:
        raise ValueError(f"it is not one zlib stream of at most {most:,} bytes")
    return text


@functools.lru_cache(maxsize=4)
def read_outline(stored: bytes) -> Outline:
    """Undo `Outline.stored`."""
    text = _with_few_brackets(unzipped(stored, LONGEST_OUTLINE))
    try:
        outline = Outline(*json.loads(text))
    except (LookupError, RecursionError, TypeError) as error:
        raise ValueError(type(error).__name__) from None
    vars(outline)["stored"] = stored
    return outline


@functools.lru_cache(maxsize=8)
def matching_arrays(wanted: Outline, given: Outline, what: str) -> tuple[Array, Array]:
    """The arrays of `given` that have the names of `wanted`'s leaves, and of just its arrays.

    Misfits raise ValueError.
    """
    leaves = {path: number for number, path in enumerate(given.paths)}
    for path, array in zip(wanted.paths, wanted.array_of, strict=True):
        if path not in leaves:
            raise ValueError(f"{what} lacks {shown(path)}")
        form, other = wanted.forms[array], given.forms[given.array_of[leaves[path]]]
        if form[1:] != other[1:]:
            raise ValueError(f"{what} has {other} for {shown(path)}, not {form}")
    if len(given.paths) > len(wanted.paths):
        raise ValueError(f"{what} also has {shown(min({*given.paths} - {*wanted.paths}, key=str))}")
    arrays = np.array([given.array_of[leaves[path]] for path in wanted.paths], np.int64)
    return arrays, arrays[wanted.first_leaves]
