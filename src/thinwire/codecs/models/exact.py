"""The arrays of a model that travel bit for bit: whole, or as changes from a base."""

import numpy as np
import xxhash

from thinwire._kernels.cpu import changes
from thinwire._kernels.cpu.addresses import address_of
from thinwire._kernels.cpu.scattered import copy_arrays
from thinwire._kernels.dtypes import BYTE, Array
from thinwire._kernels.layout import starts_of
from thinwire.codecs.models.division import Division
from thinwire.codecs.models.packet import ModelPacket


def whole(division: Division, values: Array) -> Array:
    payload = np.empty(division.exact_bytes, BYTE)
    copy_arrays(division.exact_blocks, address_of(payload) + division.exact_offsets, values)
    return payload


def differences(division: Division, values: Array, base: Array) -> tuple[Array, Array, int, int]:
    """The payload, each block's length, and these arrays' digests in `base` and in `values`."""
    parts, lengths = [np.empty(0, BYTE)], np.empty(len(division.exact_blocks.table), np.int64)
    before = after = 0
    for width, blocks, own in division.exact_by_width:
        codes, old, new = changes.encode(
            blocks, width, base, values, division.outline.keys, lengths[own]
        )
        parts, before, after = parts + codes, before + old, after + new
    return np.concatenate(parts), lengths, before, after


def witness(division: Division, payload: Array, lengths: Array, base: Array) -> int:
    """A digest of the first value that changes in each block. It shows an update applied twice."""
    found = changes.witnesses(division.exact_blocks, division.widths, base, payload, lengths)
    return xxhash.xxh3_64_intdigest(found.data)


def decode(packet: ModelPacket, chosen: Array, targets: Array, base: Array | None) -> None:
    """Write those of the `chosen` arrays that are exact."""
    division, payload, lengths = packet.division, packet.exact, packet.lengths
    if base is None:
        blocks = division.outline.blocks((chosen & ~division.is_lossy).nonzero()[0])
        copy_arrays(blocks, targets, address_of(payload) + division.exact_offsets)
        return
    arrays, starts = division.exact_blocks.table["array"], starts_of(lengths)
    is_due = chosen[arrays] & ((lengths > 0) | (targets != base)[arrays])
    for width, blocks, own in division.exact_by_width:
        if len(due := is_due[own].nonzero()[0]):
            changes.patch(blocks, due, width, targets, base, payload, starts[own], lengths[own])
