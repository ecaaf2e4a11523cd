"""Noticing changes to a model that the other machines would never learn of."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn

from thinwire.collectives.digests import digests_of
from thinwire.pytorch.call import Call
from thinwire.pytorch.parameters import refuse_thawed
from thinwire.pytorch.trickle.flat_tensors import FlatTensors


class Guard:
    """Loaded weights would count as this machine's lead, and fade towards the old ones."""

    def __init__(
        self,
        model: nn.Module,
        weights: FlatTensors,
        frozen: Mapping[str, Tensor],
        has_begun: Callable[[], bool],
        remedy: str,
    ) -> None:
        self._weights, self._frozen = weights, frozen
        self._has_begun, self._remedy = has_begun, remedy
        self.before_loading: bytes | None = None  # the weights' digests
        for module in model.modules():
            if [*module.parameters(recurse=False)]:
                module.register_load_state_dict_pre_hook(Call(self._on_loading))

    def digests(self) -> bytes:
        with self._weights.opened() as weights:
            return digests_of(weights)

    def _on_loading(self) -> None:
        if self.before_loading is None and self._has_begun():
            self.before_loading = self.digests()

    def check(self) -> None:
        if self.before_loading is not None and self.before_loading != self.digests():
            raise RuntimeError(
                f"weights were loaded in the middle of Trickle's training; {self._remedy}"
            )
        self.before_loading = None
        refuse_thawed(self._frozen)
