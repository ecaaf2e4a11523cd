"""Noticing that workers which share each step's gradients no longer take the same steps."""

from collections.abc import Mapping

import numpy as np
import torch

from thinwire._kernels.dtypes import Array
from thinwire.errors import PeerError
from thinwire.pytorch.optimizers import Optimizers
from thinwire.pytorch.parameters import in_memory_order

_TENSORS, _VALUES = 8, 8  # in the sample, and of each


class Likeness:
    """Rounding may differ between processors, so the comparison is rough."""

    def __init__(self, optimizers: Optimizers) -> None:
        self._optimizers = optimizers
        tensors = [each for each in optimizers.parameters if each.numel()]
        self._sampled = tensors[:: -(-len(tensors) // _TENSORS)]
        self._tolerance = max(1e-3, *(torch.finfo(each.dtype).eps for each in self._sampled))

    def own(self, experience: int) -> bytes:
        """The worker that has taken the most steps itself sets the standard."""
        rates = [float(group.get("lr") or 0) for group in self._optimizers.groups]
        rows = (in_memory_order(each).reshape(-1) for each in self._sampled)
        values = [x for row in rows for x in row[:: -(-len(row) // _VALUES)].tolist()]
        return np.array([experience, *rates, *values], np.float32).tobytes()

    def check(self, everyones: Mapping[str, Array], name: str) -> None:
        if name not in everyones:
            return
        rows = {each: np.frombuffer(row.tobytes(), np.float32) for each, row in everyones.items()}
        senior, split = max(rows, key=lambda each: rows[each][0]), len(self._optimizers.groups)
        (rates, values), (their_rates, their_values) = (
            np.split(rows[each][1:].astype(np.float64), [split]) for each in (name, senior)
        )
        distance, size = np.linalg.norm(values - their_values), np.linalg.norm(their_values)
        if not np.allclose(rates, their_rates, rtol=1e-5, atol=0):
            what = "learning rate"
        elif distance > self._tolerance * size:
            what = "weights"
        else:
            return
        raise PeerError(
            f"this worker has come to differ from {senior} in its {what}. Pass the scheduler, any "
            "GradScaler, and whatever else decides a step, in extras; with optimizers that take "
            'turns, use "trickle"'
        )
