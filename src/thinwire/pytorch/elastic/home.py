"""The ranks of one worker. The first speaks for it, and tells the others what came of that."""

import json
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from thinwire._kernels.dtypes import BYTE
from thinwire.collectives import torch_transport
from thinwire.collectives.agreement import swap_json
from thinwire.collectives.transport import Alone, Transport
from thinwire.errors import PeerError
from thinwire.private_names import require_private
from thinwire.pytorch.equalise import has_own_bytes, spread

_PULSE = 5.0  # seconds; the others' process group limits how long they wait


class Home:
    def __init__(self, model: nn.Module) -> None:
        self._model: Any = model
        self._transport: Transport = Alone()
        if isinstance(model, DistributedDataParallel) and model.process_group.size() > 1:
            require_private(model, "_distributed_broadcast_coalesced")
            opened = torch_transport.open_transport(model.process_group, None, "register")
            self._transport = opened.for_place(model.device)
        self.is_first, self.size = self._transport.rank == 0, self._transport.size
        self._told = time.monotonic()

    def lead(self, action: Callable[[], Any]) -> Any:
        """All ranks get what `action` returns on the first, which must suit JSON."""
        if self.size == 1:
            return action()
        if self.is_first:
            try:
                result = action()
            except Exception as error:
                self._tell({"error": f"{type(error).__name__}: {error}"})
                raise
            return self._tell({"result": result})["result"]
        while not (news := self._tell({})):
            pass
        if "error" in news:
            raise PeerError(f"this worker's first rank raised {news['error']}")
        return news["result"]

    def pulse(self) -> None:
        """For an action that takes long."""
        if self.size > 1 and time.monotonic() - self._told > _PULSE:
            self._tell({})

    def _tell(self, news: dict[str, Any]) -> dict[str, Any]:
        self._told = time.monotonic()
        return swap_json(self._transport, json.dumps(news))[0]

    def share_tensors(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1 and (own := [each.data for each in tensors if has_own_bytes(each)]):
            self._model._distributed_broadcast_coalesced(own, self._model.broadcast_bucket_size, 0)

    def share_bytes(self, data: bytes) -> bytes:
        length = self.lead(lambda: len(data))
        message = np.frombuffer(data, BYTE) if self.is_first else np.empty(length, BYTE)
        spread(self._transport, [range(self.size)], message)
        return message.tobytes()
