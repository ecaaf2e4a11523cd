"""Keeping a hook in a framework's checkpoints."""

import io
import itertools
import uuid
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from thinwire.codecs.stateful import Stateful
from thinwire.errors import PeerError
from thinwire.pytorch.hook import Hook

_PIECE = 1 << 22  # bytes; a TCPStore refuses values past 8 MiB


def rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def _file(folder: str, name: str, rank: int) -> Path:
    return Path(folder, f"{name}_rank_{rank}.pt")


def save_to(hook: Hook, folder: str, name: str = "thinwire") -> None:
    """Write this rank's state to a file of its own, as frameworks do for random states."""
    file = _file(folder, name, rank_and_size()[0])
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save(hook.state_dict(), file)


def load_from(hook: Hook, folder: str, name: str = "thinwire") -> None:
    """Undo `save_to`, by the rules of `restore`."""

    def state_of(rank: int) -> Any:
        file = _file(folder, name, rank)
        return torch.load(file, "cpu", weights_only=True, mmap=True) if file.exists() else None

    restore(hook, state_of)


def collect(hook: Hook, state: dict[str, Any]) -> list[dict[str, Any]]:
    """On rank 0 every rank's state, and on the others just their own. All ranks must call this.

    The states go through the job's store. NCCL would take them through the GPUs' memory, and a
    gloo group may be unable to connect where only NCCL was set up.
    """
    rank, size = rank_and_size()
    if size == 1:
        return [state]
    # The store outlives a restart, and may hold the states of an attempt that died.
    prefix = f"thinwire/states/{hook.everyones(uuid.uuid4().hex)[0]}"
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


def restore(hook: Hook, state_of: Callable[[int], Mapping[str, Any] | None]) -> None:
    """Continue from what each rank saved, as far as this one finds it. All ranks must call this.

    A framework's checkpoint should stay usable after any change. So a state that does not fit is
    not an error here: residuals and momentum restart at zero, with a warning.
    """
    hook.check_all_resume(True)
    first, own = state_of(0), state_of(rank_and_size()[0])
    if first and (not own or own["steps"] != first["steps"]):  # left by an earlier, larger run
        own = first
    problem = _try_loading(hook, own)
    learned = None if problem else hook.learned()
    failures = hook.everyones(bool(problem))
    if any(failures) and len(failures) == rank_and_size()[1]:  # a subgroup's ranks name no files
        states = [*map(state_of, range(own["world size"]))] if own else [None]
        problem = _try_loading(hook, states) if all(states) else problem or _try_loading(hook, None)
        learned = learned if problem else hook.learned()
    outcomes = hook.everyones([own["steps"] if own else None, learned, bool(problem)])
    steps = next((each for each, *_ in outcomes if each is not None), None)
    for rank, (theirs, *_) in enumerate(outcomes):
        if theirs not in (steps, None):  # so their optimizers and schedules differ too
            raise PeerError(
                f"ranks resume from different checkpoints: of step {steps}, and on rank {rank} of "
                f"step {theirs}; name one that every machine has"
            )
    choices: Any = next((each for _, each, _ in outcomes if each is not None), {"auto": []})
    # If one rank restarts all do, as some state must be equal on all of them.
    if all(each == [steps, choices, False] for each in outcomes):
        return
    nothing: dict[str, Any] = {"has carried": False, "carried": {}}
    present = hook.state_dict()
    choices = choices | {"totals": present["choices"][0]["totals"]}
    hook.load_state_dict(present | nothing | {"steps": steps or 0, "choices": (choices,)})
    if steps is not None and (isinstance(hook.codec, Stateful) or (own and own["carried"])):
        warnings.warn(
            f"thinwire's residuals and momentum restart at zero, as the checkpoint does not fit: "
            f"{problem or 'the ranks have states of different runs'}",
            stacklevel=2,
        )


def _try_loading(hook: Hook, state: Any) -> str | None:
    """Return what went wrong, if anything."""
    if state is None:
        return "it has no state for some rank"
    try:
        hook.load_state_dict(state)
    except ValueError as error:
        return str(error).split(";")[0]  # without its advice
    return None
