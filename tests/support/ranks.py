"""Running a test function on real processes joined by gloo or NCCL."""

import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import signal
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from unittest import mock

import cloudpickle
from support.seeding import seed_everything

# Seconds. Only a hang may take this long: a loaded machine compiling every kernel must not.
PATIENCE = 240

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["support.rank_server"])


class RankDied(Exception):
    """A rank's process ended without a result."""


def run_ranks(fn, size, *args, backend="gloo", bound=False, timeout=PATIENCE, raising=True):
    """Call `fn(rank, *args)` in `size` processes of one group; return the results by rank.

    The first exception is raised here, with the rank and its traceback. With `raising=False`
    exceptions take the place of results. With NCCL in `backend`, a rank's GPU is the current one,
    and with `bound` the group's `device_id` too.
    """
    call = pickled_by_value(fn, args)
    # Not every Python passes `sys.path` on to the server before it imports what it preloads.
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        multiprocessing.forkserver.ensure_running()
    processes, pipes, results = [], {}, {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(size):
                ours, theirs = _context.Pipe()
                setup = (rank, size, backend, bound, folder, timeout, dict(os.environ))
                process = _context.Process(target=_serve, args=(theirs, call, *setup))
                process.start()
                processes.append(process)
                theirs.close()
                pipes[ours] = rank
            deadline = time.monotonic() + timeout
            while waiting := {pipe: rank for pipe, rank in pipes.items() if rank not in results}:
                ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
                if not ready:
                    raise TimeoutError(f"ranks {list(waiting.values())} ran past {timeout} s")
                for pipe in ready:
                    rank = pipes[pipe]
                    failed, results[rank] = _receive(pipe, rank, processes[rank])
                    if failed and raising:
                        raise results[rank]
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()
    return [results[rank] for rank in range(size)]


def as_nccl():
    """Groups and hooks made in here run the code for NCCL, with the CPU as its device."""
    import torch
    import torch.distributed as dist

    from thinwire.collectives import torch_transport

    def staged(process_group, timeout, opener="Group.torch"):
        transport = torch_transport.StagedTransport(
            process_group or dist.group.WORLD, timeout, "cpu", opener=opener
        )
        return transport.for_place(torch.device("cpu"))

    return mock.patch.object(torch_transport, "open_transport", staged)


def pickled_by_value(fn, args=()):
    """Pickle a call with the code that it needs from test modules, which cannot be imported."""
    for name, module in list(sys.modules.items()):
        if name.rpartition(".")[2].startswith(("test_", "conftest")):
            cloudpickle.register_pickle_by_value(module)
    return cloudpickle.dumps((fn, args))


def _receive(pipe, rank, process):
    try:
        return cloudpickle.loads(pipe.recv_bytes())
    except (EOFError, ConnectionResetError):
        process.join()
        return True, RankDied(f"rank {rank} ended with exit code {process.exitcode}")


def _serve(pipe, call, rank, size, backend, bound, folder, timeout, environment):
    import torch
    import torch.distributed as dist

    signal.alarm(int(timeout) + 10)  # ends this process even if the test's own was killed
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    seed_everything()
    try:
        if "nccl" in backend:
            _take_gpu(rank, size)
        store = dist.FileStore(f"{folder}/store", size)
        limit = timedelta(seconds=timeout)
        device = torch.device("cuda", torch.cuda.current_device()) if bound else None
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=limit, device_id=device
        )
        dist.barrier()  # a rank that ends at once must not upset those still connecting
        fn, args = cloudpickle.loads(call)
        outcome = cloudpickle.dumps((False, fn(rank, *args)))
    except BaseException as error:
        outcome = _pickled_failure(error, f"on rank {rank} of {size}:\n{traceback.format_exc()}")
    sys.stdout.flush()
    pipe.send_bytes(outcome)
    pipe.poll(None)  # stay connected, so that the first failure to arrive is the cause


def _take_gpu(rank, size):
    import torch

    gpus = torch.cuda.device_count()
    torch.cuda.set_device(rank % gpus)
    if size > gpus:  # NCCL lets ranks share a GPU only if they seem to be on different hosts
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def _pickled_failure(error, note):
    try:
        error = cloudpickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = AssertionError(repr(error))
    error.add_note(note)
    return cloudpickle.dumps((True, error))
