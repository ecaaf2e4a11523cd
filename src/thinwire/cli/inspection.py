"""`thinwire inspect`: what a stored packet holds."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from thinwire.codecs import wire
from thinwire.codecs.models.outline import name_of
from thinwire.codecs.models.packet import ModelPacket, read_frame


def facts_of(file: Path) -> dict[str, Any]:
    """What the packet's frame says. Its checksum is checked, but nothing is decoded."""
    with file.open("rb") as stream:
        stored = wire.receive(stream)
    if wire.holds_model(stored):
        return _model_facts(read_frame(stored, math.inf), len(stored))
    packet = wire.read(stored, max_values=None, checks=False)
    sizes = _sizes(
        math.prod(packet.shape), packet.nbytes, packet.dtype.itemsize * math.prod(packet.shape)
    )
    return {
        "codec": str(packet.codec),
        "shape": [*packet.shape],
        "dtype": packet.dtype.name,
    } | sizes


def _sizes(values: int, nbytes: int, decoded: int) -> dict[str, Any]:
    bits = 8 * nbytes / values if values else None
    return {"values": values, "bytes": nbytes, "decoded_bytes": decoded, "bits_per_value": bits}


def _model_facts(packet: ModelPacket, nbytes: int) -> dict[str, Any]:
    division, outline, digests = packet.division, packet.division.outline, packet.digests
    sizes = np.where(
        division.is_lossy, division.segments["nbytes"], 0 if digests else outline.nbytes
    )
    if digests:
        np.add.at(sizes, division.exact_blocks.table["array"], packet.lengths)
    arrays = []
    for leaf, (path, array) in enumerate(zip(outline.paths, outline.array_of, strict=True)):
        (_, dtype, shape), is_first = outline.forms[array], outline.first_leaves[array] == leaf
        stored_as = "lossy" if division.is_lossy[array] else "exact"
        arrays.append(
            {"name": name_of(path), "dtype": dtype.name, "shape": [*shape]}
            | {"bytes": int(sizes[array]) * is_first, "stored": stored_as if is_first else "tied"}
        )
    return {
        "codec": str(packet.codec),
        "base": digests and f"{digests.base:016x}",
        **_sizes(int(outline.counts.sum()), nbytes, int(outline.nbytes.sum())),
        "arrays": arrays,
    }


def as_text(facts: dict[str, Any]) -> str:
    bits, rows = facts["bits_per_value"], {"Codec": facts["codec"]}
    if "arrays" in facts:
        rows |= {"Arrays": f"{len(facts['arrays']):,}", "Base": facts["base"] or "none"}
    else:
        rows |= {"Shape": tuple(facts["shape"]), "Dtype": facts["dtype"]}
    rows["Size"] = f"{facts['bytes']:,} bytes ({facts['decoded_bytes']:,} when decoded)"
    rows["Bits per value"] = "none: the array is empty" if bits is None else f"{bits:.4g}"
    lines = [f"{label:<16}{value}" for label, value in rows.items()]
    if facts.get("arrays"):
        lines += ["", f"{'Bytes':>13}  Stored  {'Dtype':<10}{'Shape':<20}Name"]
        lines += map(_line_of, facts["arrays"])
    return "\n".join(lines)


def _line_of(array: dict[str, Any]) -> str:
    """The name is quoted, so that it can hold no line break and no command for a terminal."""
    shape, size = " x ".join(map(str, array["shape"])), f"{array['bytes']:,}"
    return f"{size:>13}  {array['stored']:<8}{array['dtype']:<9} {shape:<19} {array['name']!r}"
