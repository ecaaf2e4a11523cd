"""Decoding into a model that exists."""

import functools
import sys

import numpy as np

from thinwire._kernels.dtypes import Array
from thinwire.arrays import interop
from thinwire.codecs.models.model import Blank, Model, as_tensor, view_of
from thinwire.codecs.models.outline import Outline, matching_arrays, shown


class Target:
    """The `addresses` to decode to, so that `finish` leaves the result in `out`.

    An array is decoded in place, unless that could spoil another, or the `base` of another.
    """

    def __init__(self, outline: Outline, out: Model, base: Array | None) -> None:
        self._outline, self._out = outline, out
        places = out.addresses[matching_arrays(outline, out.outline, "out")[1]]
        _check_writable(out)
        for path, _ in outline.texts.items() ^ out.outline.texts.items():
            raise ValueError(f"{shown(path)} differs, and is a text or None; decode without out")
        memory = places.tobytes(), (places if base is None else base).tobytes()
        is_apart, self._due = _detours(outline, out.outline, *memory, tuple(out.copies))
        self.addresses = places
        if is_apart is not None:
            self._apart = Blank(outline, is_apart)
            self.addresses = np.where(is_apart, self._apart.addresses, places)

    def finish(self) -> None:
        out = self._out
        for array, source in self._due.items():
            values = view_of(self._outline.forms[source], int(self.addresses[source]))
            leaf = out.leaves[out.outline.first_leaves[array]]
            if isinstance(leaf, np.ndarray):
                leaf[...] = values
            else:
                leaf.detach().copy_(as_tensor(values))
        if out.tensors:
            sys.modules["torch"].autograd.graph.increment_version(out.tensors)  # kernels do not


@functools.lru_cache(maxsize=8)
def _detours(
    outline: Outline, out: Outline, targets: bytes, bases: bytes, copies: tuple[int, ...]
) -> tuple[Array | None, dict[int, int]]:
    """Which arrays to decode apart, if any; and those of `out` to fill afterwards, from which."""
    arrays, own = matching_arrays(outline, out, "out")
    starts = np.frombuffer(targets, np.int64), np.frombuffer(bases, np.int64)
    is_apart = _overlapping(*starts, outline.nbytes)
    # An array that the packet has once may also have several places in `out`.
    sources = np.array(outline.array_of, np.int64)
    is_due = is_apart[sources] | (arrays != own[sources])
    if copies:
        is_due |= np.isin(arrays, copies)
    due = dict(zip(arrays[is_due].tolist(), sources[is_due].tolist(), strict=True))
    return is_apart if is_apart.any() else None, due


def _check_writable(out: Model) -> None:
    for path, leaf in zip(out.outline.paths, out.leaves, strict=True):
        if not (leaf.flags.writeable if isinstance(leaf, np.ndarray) else hasattr(leaf, "is_cpu")):
            raise ValueError(f"{shown(path)} of out is a number or read-only; decode without out")
    for array in out.copies:
        leaf = out.leaves[out.outline.first_leaves[array]]
        interop.refuse_broadcast(
            leaf.shape, leaf.stride() if interop.is_tensor(leaf) else leaf.strides
        )


def _overlapping(targets: Array, bases: Array, nbytes: Array) -> Array:
    """Which targets share memory with another target, or with a base that is not just their own."""
    is_other = bases != targets
    starts = np.concatenate([targets, bases[is_other]])
    ends = starts + np.concatenate([nbytes, nbytes[is_other]])
    # Of the spans that start before a target ends, all but itself should have ended by its start.
    begun = np.sort(starts).searchsorted(targets + nbytes)
    ended = np.sort(ends).searchsorted(targets, "right")
    return begun - ended > 1
