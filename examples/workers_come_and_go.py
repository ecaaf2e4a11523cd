"""Two workers train. One is killed, starts again with random weights, and catches up."""

import logging
import multiprocessing
import os
import sys
import time

os.environ.setdefault("RUST_LOG", "warn")  # or the Lighthouse logs every request

import torch
from torch import nn
from torchft.coordination import LighthouseServer

from thinwire.integrations.torchft import register


def loss_of(model, inputs):
    return nn.functional.mse_loss(model(inputs), inputs.roll(1, 1).tanh())


def work(name, lighthouse, progress, last_step):
    logging.basicConfig(format=f"{name:6} | %(message)s", stream=sys.stdout)
    logging.getLogger("thinwire").setLevel(logging.INFO)
    torch.set_num_threads(1)
    torch.manual_seed(os.getpid())  # each worker must draw other examples
    model = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 16))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.998)

    extras = {"scheduler": scheduler}
    hook = register(
        model, "trickle", optimizer=optimizer, lighthouse=lighthouse, extras=extras, name=name
    )
    hook.join()
    while hook.steps < last_step.value:
        optimizer.zero_grad()
        loss_of(model, torch.randn(32, 16)).backward()
        optimizer.step()
        scheduler.step()
        time.sleep(0.01)  # in place of a larger model
        progress.value = hook.steps
    hook.sync()

    torch.manual_seed(0)
    with torch.no_grad():
        logging.warning("ends with a loss of %.6f", loss_of(model, torch.randn(1000, 16)))
    hook.close()


def main():
    # On real machines: torchft_lighthouse --min_replicas 1 --bind ADDRESS:29510
    server = LighthouseServer("127.0.0.1:0", min_replicas=1)
    lighthouse = f"http://127.0.0.1:{server.address().rpartition(':')[2]}"
    context = multiprocessing.get_context("forkserver")  # so that a worker starts at once
    context.set_forkserver_preload(["torch._dynamo", "thinwire.integrations.torchft"])
    last_step = context.RawValue("i", 10**6)

    def start(name):
        progress = context.RawValue("i", 0)
        process = context.Process(target=work, args=(name, lighthouse, progress, last_step))
        process.daemon, process.progress = True, progress
        process.start()
        return process

    def wait_for(worker, step):
        while worker.progress.value < step:
            assert worker.is_alive()
            time.sleep(0.05)

    steady, spot = start("steady"), start("spot")
    wait_for(steady, 100)
    wait_for(spot, 100)
    print(f"killing spot at step {spot.progress.value}", flush=True)
    spot.kill()
    wait_for(steady, steady.progress.value + 200)
    wait_for(spot := start("spot"), 1)
    last_step.value = spot.progress.value + 200
    for worker in steady, spot:
        worker.join()
    sys.exit(steady.exitcode or spot.exitcode)


if __name__ == "__main__":
    main()
