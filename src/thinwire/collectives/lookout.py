"""Saying which ranks a long wait is for. The wait goes on, as a slow peer is not a dead one."""

import functools
import itertools
import logging
import os
import sys
import threading
import time
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist

from thinwire.collectives.agreement import name_ranks

PATIENCE = 20.0  # seconds
_LOOKS = 10  # in that time
_log = logging.getLogger("thinwire")
_marks = itertools.count()


class Awaited(NamedTuple):
    peers: list[int]  # in the process group
    queued: Any = None  # a work that only a GPU waits for, and so may be over


class Watched(Protocol):
    group: Any
    awaited: Awaited | None
    waits: int  # that have begun


@dataclass
class _ScriptsCall:
    """A collective of the script's own, or of its trainer."""

    group: Any
    awaited: Awaited | None
    waits: int


@dataclass
class _Wait:
    began: float
    patience: float
    whom: str = ""  # once it has been reported


class Lookout:
    def __init__(self) -> None:
        self.transports: weakref.WeakValueDictionary[int, Watched] = weakref.WeakValueDictionary()
        self._waits: dict[tuple[int, int], _Wait] = {}
        self._longest_answer = 0.0

    def run(self) -> None:
        while True:
            time.sleep(PATIENCE / _LOOKS)
            self._look()

    def _look(self) -> None:
        now, present = time.monotonic(), self._present_waits()
        for key in self._waits.keys() - present.keys():
            if (wait := self._waits.pop(key)).whom:
                self._longest_answer = max(self._longest_answer, seconds := now - wait.began)
                _log.warning("thinwire: the wait for %s ended after %.0f s", wait.whom, seconds)
        for key, transport in present.items():
            # Where every step takes this long, once is enough to say so.
            patience = max(PATIENCE, 1.25 * self._longest_answer)
            wait = self._waits.setdefault(key, _Wait(now, patience))
            if now - wait.began >= wait.patience and (ranks := _rank_and_peers(transport))[1:]:
                wait.whom, wait.patience = name_ranks(ranks[1:]), 3 * wait.patience
                _log.warning(
                    "thinwire: rank %d has waited %.0f s for %s, which may be slow, stuck or out "
                    "of reach; it goes on waiting until the process group's timeout",
                    *(ranks[0], now - wait.began, wait.whom),
                )

    def _present_waits(self) -> dict[tuple[int, int], Watched]:
        """Under keys that last as long as the wait."""
        transports = [each for ref in self.transports.valuerefs() if (each := ref())]
        present = {(id(each), each.waits): each for each in transports if each.awaited}
        if transports and (call := _scripts_call()):
            present[0, call.waits] = call
        return present


def _scripts_call() -> _ScriptsCall | None:
    """The function of torch.distributed in which the main thread is, if any."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if not frame or frame.f_globals is not vars(dist.distributed_c10d):
        return None
    names = frame.f_locals
    group = names.get("group", False)
    if not isinstance(group := dist.group.WORLD if group is None else group, dist.ProcessGroup):
        return None
    # The next call's frame may have the same address, and holding this one would hold its tensors.
    mark = names.setdefault("thinwire's mark", next(_marks))
    peers = [each for each in range(group.size()) if each != group.rank()]
    return _ScriptsCall(group, Awaited(peers), mark)


def _rank_and_peers(transport: Watched) -> list[int]:
    """This rank and those that it waits for, as the whole job numbers them; or none."""
    try:
        awaited = transport.awaited
        if awaited is None or (awaited.queued and awaited.queued.is_completed()):
            transport.awaited = None
            return []
        ranks = dist.get_process_group_ranks(transport.group)
        return [dist.get_rank(), *sorted(ranks[each] for each in awaited.peers)]
    except (KeyError, RuntimeError, ValueError):  # the group has been destroyed meanwhile
        return []


@functools.cache
def _lookout() -> Lookout:
    lookout = Lookout()
    threading.Thread(target=lookout.run, name="thinwire lookout", daemon=True).start()
    os.register_at_fork(after_in_child=_lookout.cache_clear)
    return lookout


def watch(transport: Watched) -> None:
    """For as long as it lives."""
    _lookout().transports[id(transport)] = transport
