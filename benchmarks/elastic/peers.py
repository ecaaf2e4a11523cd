"""The small job under torchft's own DiLoCo, and under torchrun's restarts."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from benchmarks.elastic.small_job import SmallJob

_CHECKPOINT_EVERY = 10


def _own_address():
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    return psutil.net_if_addrs()["eth0"][0].address


def diloco(job, url, period=40):
    """With an outer Nesterov step, half a period of delay, and the state sent by its group."""
    from torchft import Manager, ProcessGroupGloo, local_sgd
    from torchft.checkpointing.pg_transport import PGTransport

    address, model, timeout = _own_address(), job.model(), timedelta(seconds=20)
    inner = torch.optim.AdamW(model.parameters(), 3e-3)
    outer = torch.optim.SGD(model.parameters(), 0.7, 0.9, nesterov=True)
    store = dist.TCPStore(address, 0, is_master=True, wait_for_workers=False)

    def load(state):
        model.load_state_dict(state["model"])
        inner.load_state_dict(state["inner"])

    manager = Manager(
        group := ProcessGroupGloo(timeout),
        load,
        lambda: {"model": model.state_dict(), "inner": inner.state_dict()},
        **{"min_replica_size": 1, "use_async_quorum": False, "rank": 0, "world_size": 1},
        **{"store_addr": address, "store_port": store.port, "hostname": address},
        lighthouse_addr=url,
        checkpoint_transport=PGTransport(group, timeout, torch.device("cpu")),
    )
    options = {"pin_memory": False, "fragment_sync_delay": period // 2}
    with local_sgd.DiLoCo(manager, [model], inner, outer, period, **options):
        while True:
            inner.zero_grad()
            job.loss(model).backward()
            inner.step()
            time.sleep(job.sleep)
            yield {"count": manager._participating_replica_world_size, "step": manager._step}


def torchrun(job, host, is_host, folder):
    """An agent with its quickest settings. All save and load on one disk, which costs no link."""
    address = _own_address()
    settings = f"is_host={is_host},last_call_timeout=1,keep_alive_interval=1"
    command = [
        *("setpriv", "--pdeathsig=KILL", sys.executable, "-m", "torch.distributed.run"),
        *("--nnodes=3:4", "--max-restarts=9", "--monitor-interval=0.1", f"--local-addr={address}"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint={host}:29400", f"--rdzv-conf={settings}"),
        *("--no-python", "setpriv", "--pdeathsig=KILL", sys.executable, "-m", __name__),
        *(json.dumps(asdict(job)), folder),
    ]
    # Otherwise restarted ranks meet in the store of the run before.
    environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryFile() as log:
        agent = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=environment)
        yield from (json.loads(line) for line in agent.stdout if line.startswith(b"{"))
        log.seek(0)
        raise RuntimeError(log.read().decode())


def _restartable(job, saved):
    import thinwire as tw

    dist.init_process_group("gloo")
    module = job.model()
    optimizer, first = torch.optim.AdamW(module.parameters(), 3e-3), 0
    if saved.exists():
        weights, memory, first = torch.load(saved)
        module.load_state_dict(weights)
        optimizer.load_state_dict(memory)
    model = torch.nn.parallel.DistributedDataParallel(module, init_sync=False)
    tw.register(model)  # so that steps take as long as those that it is compared with
    for step in range(first + 1, job.steps):
        optimizer.zero_grad()
        job.loss(model).backward()
        optimizer.step()
        time.sleep(job.sleep)
        if step % _CHECKPOINT_EVERY == 0 and dist.get_rank() == 0:
            torch.save((module.state_dict(), optimizer.state_dict(), step), f"{saved}.new")
            Path(f"{saved}.new").replace(saved)
        print(json.dumps({"steps": step, "count": dist.get_world_size()}), flush=True)


if __name__ == "__main__":
    _restartable(SmallJob(**json.loads(sys.argv[1])), Path(sys.argv[2], "run.pt"))
