"""Finding a model's arrays in memory, and making new ones. Those on a GPU go through the host."""

import functools
import itertools
import json
import math
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from thinwire._kernels.cpu.addresses import address_of
from thinwire._kernels.cpu.scattered import span
from thinwire._kernels.cpu.trace import CACHE_LINE
from thinwire._kernels.dtypes import BYTE, Array, DType, unsigned
from thinwire.arrays import interop
from thinwire.codecs.models import outline as outlines
from thinwire.codecs.models.outline import LEAF, Form, Node, Outline

_NUMBERS = bool, int, float, complex
_IN_AN_ARRAY = *_NUMBERS, np.generic, list, tuple
_dtype_and_shape: Callable[[Any], Any] = operator.attrgetter("dtype", "shape")
_kind_of_memory = operator.attrgetter("is_cpu", "layout")


def is_model(x: Any) -> bool:
    """Lists and tuples of nothing but numbers stand for one array, as they do in NumPy."""
    if type(x) is np.ndarray or interop.is_tensor(x):
        return False
    level = [x]
    for depth in range(outlines.DEEPEST):
        kinds = {*map(type, level)}
        if any(issubclass(kind, Mapping) for kind in kinds):
            return True
        if depth and not all(issubclass(kind, _IN_AN_ARRAY) for kind in kinds):
            return True
        nested = {id(each): each for each in level if isinstance(each, list | tuple)}
        if not (level := [item for each in nested.values() for item in each]):
            return False
    return True


def places_in(x: Any, depth: int = 0) -> Iterator[Any]:
    """The devices of a model's tensors."""
    if interop.is_tensor(x):
        yield x.device
    elif isinstance(x, Mapping | list | tuple) and depth < outlines.DEEPEST:
        for each in x.values() if isinstance(x, Mapping) else x:
            yield from places_in(each, depth + 1)


class Model:
    """Holds on to the arrays of `tree`, so that their `addresses` stay good."""

    def __init__(self, tree: Any) -> None:
        self._entries = 0
        self.leaves: list[Any] = []
        torch: Any = sys.modules.get("torch")
        self._torch = torch
        self._tensor_types = (torch.Tensor, torch.nn.Parameter) if torch else ()
        skeleton = self._node(tree, 0)
        # Equal forms share a tuple. Thousands of new ones would set off a full garbage collection.
        forms: list[Any] = []
        places, distinct = list[object](), dict[object, object]()
        self.tensors: list[Any] = []
        for kind, run in itertools.groupby(self.leaves, type):
            alike = [*run]
            if issubclass(kind, self._tensor_types):
                self.tensors += alike
                places += _places_of_tensors(alike)
                form_of = _dtype_and_shape
            else:
                places += map(_place_of, alike)
                form_of = _form_of
            forms += map(distinct.setdefault, *itertools.tee(map(form_of, alike)))
        if len({*places}) < len(places):
            firsts: dict[object, int] = {}
            for leaf, place in enumerate(places):
                if place and (first := firsts.setdefault((forms[leaf], place), leaf)) != leaf:
                    forms[leaf] = first
        self.outline = outline = _outline_of(skeleton, tuple(forms))
        addresses, apart = _addresses_of(outline, tuple(places))
        self.addresses = addresses.copy()
        self.copies: dict[int, Any] = {}
        self.devices: dict[int, Any] = {}
        for array in apart:
            self._copy(array, self.leaves[outline.first_leaves[array]])

    def _node(self, x: Any, depth: int) -> Node:
        if x is None or isinstance(x, str):
            return x if x is None else str.__str__(x)
        keys = metadata = None
        items: Iterable[Any]
        if isinstance(x, Mapping):
            container = "ordered" if isinstance(x, OrderedDict) else "dict"
            if container == "ordered" and hasattr(x, "_metadata"):  # its modules' versions
                metadata = json.dumps(x._metadata, default=str)
            keys, items = tuple(x), x.values()
            if not {*map(type, keys)} <= {str, int}:
                keys = tuple(map(_plain_key, keys))
        elif isinstance(x, list | tuple):
            container, items = "list" if isinstance(x, list) else "tuple", x
        else:
            self.leaves.append(x)
            return LEAF
        self._entries += len(x)
        outlines.check_size(self._entries, depth)
        if {*map(type, items)} <= {np.ndarray, *self._tensor_types}:
            self.leaves += items
            return container, keys, (LEAF,) * len(x), metadata
        return container, keys, tuple(self._node(each, depth + 1) for each in items), metadata

    def _copy(self, array: int, leaf: Any) -> None:
        form = self.outline.forms[array]
        if form.kind == outlines.TENSOR:
            self.copies[array] = copy = self._torch.empty(
                form.shape, dtype=leaf.dtype, device="cpu"
            )
            self.addresses[array] = copy.copy_(leaf.detach()).data_ptr()
            if not leaf.is_cpu:
                self.devices[array] = leaf.device
        else:
            self.copies[array] = copy = np.array(leaf, form.dtype, order="C")
            self.addresses[array] = address_of(copy)


@functools.lru_cache(maxsize=8)
def _addresses_of(outline: Outline, places: tuple[object, ...]) -> tuple[Array, list[int]]:
    """Each array's, and the arrays that kernels cannot read where they lie."""
    own = map(places.__getitem__, outline.first_leaves)
    addresses = np.array([each if type(each) is int else 0 for each in own], np.int64)
    return addresses, ((addresses == 0) | addresses & outline.misalignments).nonzero()[0].tolist()


def _places_of_tensors(tensors: list[Any]) -> list[Any]:
    """Of one type. It is quicker to ask all of them each question, with no Python between."""
    torch = sys.modules["torch"]
    tensor = torch.Tensor
    if (
        type(tensors[0]) in (tensor, torch.nn.Parameter)
        and {*map(_kind_of_memory, tensors)} == {(True, torch.strided)}
        and all(map(tensor.is_contiguous, tensors))
        and not (any(map(tensor.is_neg, tensors)) or any(map(tensor.is_conj, tensors)))
    ):
        addresses = [*map(tensor.data_ptr, tensors)]
        if interop.is_surely_held(min(addresses), max(map(tensor.storage_offset, tensors))):
            return addresses
    return [*map(_place_of_tensor, tensors)]


def _place_of_tensor(x: Any) -> object:
    """Its address, or else what tells whether another has the same memory."""
    is_lazy = interop.held(x).is_neg() or x.is_conj()
    if x.is_cpu and x.is_contiguous() and not is_lazy:
        return x.data_ptr()
    return x.data_ptr(), x.stride(), x.device, x.is_neg(), x.is_conj()


def _form_of(x: Any) -> tuple[Any, Any, str]:
    if isinstance(x, np.ndarray):
        return (x if type(x) is np.ndarray else interop.as_numpy(x)).dtype, x.shape, outlines.ARRAY
    if isinstance(x, np.generic):
        return x.dtype, (), outlines.SCALAR
    if isinstance(x, _NUMBERS):
        return np.asarray(x).dtype, (), outlines.NUMBER
    return type(x).__name__, (), ""


def _place_of(x: Any) -> object:
    if type(x) is not np.ndarray:
        return (_place_of(np.asarray(x)),) if isinstance(x, np.ndarray) else 0
    address = x.size and address_of(x)
    return address if x.flags.c_contiguous and x.dtype.isnative else (address, x.strides)


def _plain_key(key: object) -> str | int:
    """1.0 and True equal 1, so they must be refused before any cache is asked."""
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        return int(key)
    raise TypeError(f"a model's keys must be texts or whole numbers, not {key!r}")


@functools.lru_cache(maxsize=8)
def _outline_of(skeleton: Node, forms: tuple[Any, ...]) -> Outline:
    def described(dtype: Any, shape: Any, kind: str = outlines.TENSOR) -> list[Any]:
        return [kind, getattr(dtype, "name", str(dtype).removeprefix("torch.")), [*shape]]

    return Outline(skeleton, [each if type(each) is int else described(*each) for each in forms])


class Blank:
    """Memory for a new model: one buffer, in which each array begins a cache line."""

    def __init__(self, outline: Outline, chosen: Array | None = None) -> None:
        """Only the `chosen` arrays get room."""
        self._outline, (self.offsets, nbytes) = outline, outline.room(chosen)
        spare = np.empty(nbytes + CACHE_LINE, BYTE)
        start = -(address := address_of(spare)) % CACHE_LINE
        self.buffer = spare[start : start + nbytes]
        self.addresses = self.offsets + (address + start)

    def clear_gaps(self) -> None:
        """Before all arrays are filled, if the whole buffer may be sent."""
        self.buffer.reshape(-1, CACHE_LINE)[self._outline.partial_lines] = 0

    def array(self, number: int) -> Array:
        _, dtype, shape = self._outline.forms[number]
        return np.ndarray(shape, dtype, self.buffer, self.offsets[number])

    def model(self, devices: Mapping[int, Any]) -> Any:
        """Tensors stay NumPy arrays in a process that has not imported PyTorch."""
        torch, buffer = sys.modules.get("torch"), self.buffer
        arrays: list[Any] = []
        for (kind, dtype, shape), at in zip(
            self._outline.forms, self.offsets.tolist(), strict=True
        ):
            array = np.ndarray(shape, dtype, buffer, at)
            if kind == outlines.TENSOR and torch:
                arrays.append(as_tensor(array))
            elif kind == outlines.NUMBER:
                arrays.append(array.item())
            else:
                arrays.append(array[()] if kind == outlines.SCALAR else array)
        for number, device in devices.items():
            if interop.is_tensor(arrays[number]):
                arrays[number] = arrays[number].to(device)
        return self._outline.rebuild(arrays)


def as_tensor(array: Array) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.isbuiltin != 2:  # 2: bfloat16 and its kin
        return torch.from_numpy(array)
    bits, dtype = _bits_and_torch_type(array.dtype)
    return torch.from_numpy(array.view(bits)).view(dtype)


@functools.cache
def _bits_and_torch_type(dtype: DType) -> tuple[DType, Any]:
    return unsigned(dtype), getattr(sys.modules["torch"], dtype.name)


def view_of(form: Form, address: int) -> Array:
    """Whatever holds that memory must outlive the view."""
    nbytes = math.prod(form.shape) * form.dtype.itemsize
    memory, [start] = span(np.array([address]), np.array([nbytes]))
    return (
        np.ndarray(form.shape, form.dtype, memory, start)
        if nbytes
        else np.empty(form.shape, form.dtype)
    )
