"""Checkpoints of dataclasses whose fields are counts, or arrays of fixed shapes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_LARGEST = 2**62


def saved(record: Any) -> dict[str, Any]:
    return {
        name: torch.tensor(value) if isinstance(value, np.ndarray) else value
        for name, value in vars(record).items()
    }


def restored[Record](like: Record, state: Any) -> Record:
    """Undo `saved`. A field's metadata may give the `"most"` that it can hold."""
    values = {}
    for field in dataclasses.fields(like):  # type: ignore[arg-type]
        ours = getattr(like, field.name)
        value = state.get(field.name) if isinstance(state, Mapping) else None
        if isinstance(ours, np.ndarray) and isinstance(value, torch.Tensor):
            same = (value.shape, value.dtype) == (ours.shape, torch.from_numpy(ours).dtype)
            value = value.numpy(force=True).copy() if same and not value.is_sparse else None
        elif type(value) is not int:
            value = None
        most = field.metadata.get("most", _LARGEST)
        if type(value) is not type(ours) or not np.all((value >= 0) & (value <= most)):  # type: ignore[operator]
            raise ValueError(f"the watch in the hook's state has a malformed {field.name!r}")
        values[field.name] = value
    return type(like)(**values)
