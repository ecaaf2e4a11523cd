"""`thinwire inspect`: what a stored packet holds."""

import math
from pathlib import Path
from typing import Any

from thinwire.codecs import wire


def facts_of(file: Path) -> dict[str, Any]:
    """What the packet's frame says. Its checksum is checked, but nothing is decoded."""
    with file.open("rb") as stream:
        packet = wire.read_frame(wire.receive(stream), max_values=None)
    values = math.prod(packet.shape)
    return {
        "codec": str(packet.codec),
        "shape": list(packet.shape),
        "dtype": packet.dtype.name,
        "values": values,
        "bytes": packet.nbytes,
        "decoded_bytes": values * packet.dtype.itemsize,
        "bits_per_value": 8 * packet.nbytes / values if values else None,
    }


def as_text(facts: dict[str, Any]) -> str:
    bits = facts["bits_per_value"]
    rows = {
        "Codec": facts["codec"],
        "Shape": tuple(facts["shape"]),
        "Dtype": facts["dtype"],
        "Size": f"{facts['bytes']:,} bytes ({facts['decoded_bytes']:,} when decoded)",
        "Bits per value": "none: the array is empty" if bits is None else f"{bits:.4g}",
    }
    return "\n".join(f"{label:<16}{value}" for label, value in rows.items())
