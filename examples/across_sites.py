"""Train on machines that share no disk. docs/sites.md has the commands that start it."""

import argparse
import os
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--checkpoint", type=Path, default=Path("run.pt"))
    options = parser.parse_args()
    dist.init_process_group("gloo", timeout=timedelta(minutes=5))

    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 64))
    optimizer = torch.optim.AdamW(module.parameters(), 1e-2)
    saved = torch.load(options.checkpoint) if options.checkpoint.exists() else None
    if saved:
        module.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    model = DistributedDataParallel(module, init_sync=False)
    hook = tw.register(model)
    if saved:
        hook.load_state_dict(saved["hook"])

    first = hook.stats()["steps"]
    for step in range(first, options.steps):
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        inputs = torch.randn(64, 64)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs.abs()).backward()
        optimizer.step()

    if os.environ["LOCAL_RANK"] == "0":
        parts = {"model": module, "optimizer": optimizer, "hook": hook}
        unfinished = options.checkpoint.with_suffix(".partial")
        torch.save({name: each.state_dict() for name, each in parts.items()}, unfinished)
        unfinished.replace(options.checkpoint)
        print(f"Steps {first} to {options.steps} done; {hook.stats()['bytes_sent']:,} bytes sent")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
