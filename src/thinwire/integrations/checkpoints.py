"""Keeping a hook in a framework's checkpoints."""

import io
import itertools
import uuid
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from thinwire.codecs.stateful import Stateful
from thinwire.pytorch.hook import Hook

_PIECE = 1 << 22  # bytes; a TCPStore refuses values past 8 MiB


def rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def _own_file(folder: str, name: str) -> Path:
    return Path(folder, f"{name}_rank_{rank_and_size()[0]}.pt")


def save_to(hook: Hook, folder: str, name: str = "thinwire") -> None:
    """Write this rank's state to a file of its own, as frameworks do for random states."""
    file = _own_file(folder, name)
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save(hook.state_dict(), file)


def load_from(hook: Hook, folder: str, name: str = "thinwire") -> None:
    """Undo `save_to`, by the rules of `restore`."""
    file = _own_file(folder, name)
    restore(hook, torch.load(file, "cpu", weights_only=True) if file.exists() else None)


def collect(hook: Hook, state: dict[str, Any]) -> list[dict[str, Any]]:
    """On rank 0 every rank's state, and on the others just their own. All ranks must call this.

    The states go through the job's store. NCCL would take them through the GPUs' memory, and a
    gloo group may be unable to connect where only NCCL was set up.
    """
    rank, size = rank_and_size()
    if size == 1:
        return [state]
    # The store outlives a restart, and may hold the states of an attempt that died.
    prefix = f"thinwire/states/{hook._everyones(uuid.uuid4().hex)[0]}"
    store = PrefixStore(prefix, dist.distributed_c10d._get_default_store())
    if rank:
        _put(store, rank, state)
        return [state]
    return [state, *(_take(store, sender) for sender in range(1, size))]


def _put(store: Any, rank: int, state: dict[str, Any]) -> None:
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    for number in itertools.count():
        store.set(f"{rank}/{number}", piece := file.read(_PIECE))
        if len(piece) < _PIECE:
            return


def _take(store: Any, rank: int) -> dict[str, Any]:
    file = io.BytesIO()
    for number in itertools.count():
        length = file.write(store.get(f"{rank}/{number}"))
        store.delete_key(f"{rank}/{number}")
        if length < _PIECE:
            break
    file.seek(0)
    return torch.load(file, "cpu", weights_only=True)


def restore(hook: Hook, state: Mapping[str, Any] | None) -> None:
    """Continue from this rank's saved state, if it has one. All ranks must call this.

    A framework's checkpoint should stay usable after a change of codec or world size. So a state
    that does not fit is not an error here: residuals and momentum restart at zero, with a warning.
    """
    problem = "it has no state for some rank"
    learned = None
    if state is not None:
        try:
            hook.load_state_dict(state)
            learned = hook._learned()
        except ValueError as error:
            problem, *_advice = str(error).split(";")
    outcomes = hook._everyones([state["steps"] if state else None, learned])
    steps = next((each for each, _ in outcomes if each is not None), None)
    learned = next((each for _, each in outcomes if each is not None), {})
    # If one rank restarts all do, as some state must be equal on all of them.
    if all(each == [steps, learned] for each in outcomes):
        return
    fresh: dict[str, Any] = {
        "steps": steps or 0,
        "has carried": False,
        "carried": {},
        "watch": None,
    }
    hook.load_state_dict(hook.state_dict() | fresh | learned)
    if steps is not None and (isinstance(hook.codec, Stateful) or (state and state["carried"])):
        warnings.warn(
            f"thinwire's residuals and momentum restart at zero, as the checkpoint does not fit: "
            f"{problem}",
            stacklevel=2,
        )
