"""Running a group inside one process, with no set-up."""

import threading
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue

from thinwire.arrays.integers import INT64_MAX, whole_number
from thinwire.collectives.group import Group
from thinwire.collectives.thread_transport import Switchboard, ThreadTransport
from thinwire.collectives.transport import check_timeout
from thinwire.errors import PeerError


def run_local[Result](
    fn: Callable[[Group], Result],
    workers: int,
    *,
    machines: Sequence[int | str] | None = None,
    timeout: float | None = None,
) -> list[Result]:
    """Call `fn(group)` on `workers` threads, one per rank, and return the results by rank.

    `machines` names each rank's machine, as in `[0, 0, 1, 1]`; by default all share one. A rank
    waits up to `timeout` seconds for its peers. If ranks raise, so does this, choosing the cause
    over the `PeerError`s that follow from it.
    """
    workers = whole_number(workers, "workers", 1, INT64_MAX)
    if machines is not None and len(machines) != workers:
        raise ValueError(f"machines has {len(machines)} entries, but there are {workers} workers")
    switchboard = Switchboard(workers, check_timeout(timeout))
    results: dict[int, Result] = {}
    errors: dict[int, BaseException] = {}
    finished: SimpleQueue[int] = SimpleQueue()

    def work(rank: int) -> None:
        machine = None if machines is None else f"machine {machines[rank]}"
        try:
            results[rank] = fn(Group(ThreadTransport(switchboard, rank, machine)))
        except BaseException as error:
            errors[rank] = error
        ending = f"raised {type(errors[rank]).__name__}" if rank in errors else "has left"
        switchboard.leave(rank, f"rank {rank} {ending}")
        finished.put(rank)

    try:
        for rank in range(workers):
            threading.Thread(target=work, args=(rank,), name=f"rank {rank}", daemon=True).start()
        for _ in range(workers):
            finished.get(timeout=switchboard.timeout if errors else None)
    except Empty:
        pass  # a rank that is stuck for good must not hide the others' errors
    except BaseException:
        for rank in range(workers):
            switchboard.leave(rank, "run_local was interrupted")
        raise
    if errors:
        rank, error = min(list(errors.items()), key=lambda item: isinstance(item[1], PeerError))
        error.add_note(f"raised on rank {rank} of {workers}")
        raise error
    return [results[rank] for rank in range(workers)]
