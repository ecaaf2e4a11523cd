"""How ranks check that they are making the same call, and fail together if they are not.

Every call opens with one frame from each rank to each other: a digest of the call's settings, and
room for a little data. A group's frames have one size, so they are safe to swap whatever the peers
are doing. All ranks see all frames. If the digests differ they swap the settings themselves, as
JSON, and raise the same error; no message is left in flight, so the group stays usable.
"""

import contextlib
import functools
import itertools
import json
import struct
from collections.abc import Mapping
from types import TracebackType
from typing import Any

import numpy as np
import xxhash

from thinwire._kernels.dtypes import Array
from thinwire.collectives.transport import Transport
from thinwire.errors import PeerError

DIGEST_BYTES = 8

_LONGEST_VALUE_SHOWN = 80
_MOST_SHOWN = 8

_clock = itertools.count()


def frame_bytes(transport: Transport) -> int:
    """Frames go to every peer, so larger groups have less room in each: 24 bytes at least."""
    return DIGEST_BYTES + (256 if transport.size <= 8 else 24)


@functools.cache
def framed(data: struct.Struct, length: int) -> struct.Struct:
    """The format of a frame of `length` bytes that carries `data`."""
    return struct.Struct(f"<{DIGEST_BYTES}x{data.format[1:]}{length - DIGEST_BYTES - data.size}x")


class Terms:
    """The settings of a call, digested once for calls that repeat."""

    def __init__(self, settings: Mapping[str, object]) -> None:
        self._report = json.dumps({"settings": dict(settings)}, sort_keys=True, default=_plain)
        self._digest = xxhash.xxh3_64_digest(self._report.encode())

    def agree(self, transport: Transport, data: bytes = b"") -> bytearray:
        """Swap frames that carry `data` after the digest; return them all, in rank order."""
        length = frame_bytes(transport)
        frames = transport.gather((self._digest + data).ljust(length, b"\0"))
        digests = memoryview(frames).cast("Q")[:: length // DIGEST_BYTES].tobytes()
        if digests != self._digest * transport.size:
            raise _known_to_all(PeerError(_explain(swap_json(transport, self._report))), transport)
        return frames


def agree(transport: Transport, settings: Mapping[str, object]) -> None:
    """Raise `PeerError` on every rank unless all pass equal settings. Name the call in "call".

    Values are compared as JSON; what JSON cannot hold, such as a dtype, is compared as `str`.
    """
    Terms(settings).agree(transport)


def agree_and_share(transport: Transport, settings: Mapping[str, object], data: bytes) -> Array:
    """`agree`, and return each rank's `data` (24 bytes at most) as a zero-padded row."""
    frames = Terms(settings).agree(transport, data)
    return np.frombuffer(frames, np.uint8).reshape(transport.size, -1)[:, DIGEST_BYTES:]


class FailTogether:
    """Guards what a rank does alone just before `agree`, such as checking its arguments.

        with FailTogether(transport):
            x = checked(x)
        agree(transport, {"call": "mean", "shape": x.shape})

    If the block raises, the exception goes on as usual here, and `agree` raises `PeerError` on the
    other ranks. They learn its type, and its text only with `reveal`. Success costs no traffic.
    """

    def __init__(self, transport: Transport, *, reveal: bool = False) -> None:
        self._transport = transport
        self._reveal = reveal

    def __enter__(self) -> None:
        self._entered = next(_clock)

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            return
        # An exception can be raised again in a later call, as a future's is; it is news again then.
        where, when = vars(error).get("_known_on", (None, 0))
        if where == id(self._transport) and when > self._entered:
            return
        failure = type(error).__name__ + (f": {error}" if self._reveal else "")
        _known_to_all(error, self._transport)
        with contextlib.suppress(PeerError):  # this rank's own error says more
            self._transport.gather(bytes(frame_bytes(self._transport)))
            swap_json(self._transport, json.dumps({"failure": failure}))


def _known_to_all(error: BaseException, transport: Transport) -> BaseException:
    """Mark an error that the peers raise too, so that an enclosing guard does not resend it."""
    vars(error)["_known_on"] = id(transport), next(_clock)
    return error


def _plain(value: object) -> object:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)


def swap_json(transport: Transport, report: str) -> list[Any]:
    """Each rank's JSON text, of any length, parsed."""
    text = report.encode()
    longest = np.frombuffer(transport.gather(len(text).to_bytes(8, "little")), "<u8").max().item()
    texts = transport.gather(text.ljust(longest))
    return [json.loads(texts[start : start + longest]) for start in range(0, len(texts), longest)]


def _explain(reports: list[dict[str, Any]]) -> str:
    failures = [report.get("failure") for report in reports]
    if any(failures):
        return "; ".join(f"{ranks} raised {text}" for text, ranks in _who_has(failures) if text)
    settings = [report["settings"] for report in reports]
    differences = {}
    for key in sorted(set().union(*settings)):
        values = [each.get(key, "nothing") for each in settings]
        if _differ(values):
            differences[key] = _difference(key, values)
    # Different calls differ in everything else as well.
    return "ranks disagree on " + differences.get("call", "; and on ".join(differences.values()))


def _differ(values: list[Any]) -> bool:
    return len({json.dumps(value) for value in values}) > 1


def _difference(key: str, values: list[Any]) -> str:
    texts = [value if isinstance(value, str) else json.dumps(value) for value in values]
    if max(map(len, texts)) > _LONGEST_VALUE_SHOWN and all(type(v) is list for v in values):
        for index in range(max(map(len, values))):
            entries = [value[index] if index < len(value) else "nothing" for value in values]
            if _differ(entries):
                return _difference(f"{key}[{index}]", entries)
    return f"{key}: " + ", ".join(f"{text} on {ranks}" for text, ranks in _who_has(texts))


def _who_has(values: list[Any]) -> list[tuple[Any, str]]:
    """Each distinct value, with words for the ranks that hold it."""
    holders: dict[Any, list[int]] = {}
    for rank, value in enumerate(values):
        holders.setdefault(value, []).append(rank)
    return [(value, name_ranks(ranks)) for value, ranks in holders.items()]


def name_ranks(ranks: list[int]) -> str:
    """Words for some ranks, such as "ranks 0, 2 and 3"."""
    names = list(map(str, ranks[:_MOST_SHOWN]))
    if len(ranks) > _MOST_SHOWN:
        names.append(f"{len(ranks) - _MOST_SHOWN} more")
    return f"ranks {', '.join(names[:-1])} and {names[-1]}" if names[1:] else f"rank {names[0]}"
