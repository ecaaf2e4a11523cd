"""Two ranks train a small GPT over NCCL, with plain DDP and with the hooks.

It takes the launcher of the tests, which lets the ranks share a GPU if there is only one.
"""

from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from support.ranks import run_ranks
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw
from benchmarks.gpu.gpt2 import GPT2
from benchmarks.gpu.timing import setting
from benchmarks.timing import print_table

STEPS, BATCH, CONTEXT = 200, 32, 64


def train(rank, *codec):
    """The held-out loss, and how many times fewer bytes it took."""
    text = torch.tensor(list("".join(topics.values()).encode("ascii", "replace")), device="cuda")
    windows = text.unfold(0, CONTEXT + 1, CONTEXT)
    held_out, examples = windows[:256], windows[256:]
    torch.manual_seed(0)
    module = GPT2(width=128, layers=2, tokens=128, context=CONTEXT).cuda()
    model = DistributedDataParallel(module)
    hook = tw.register(model, *codec) if codec else None
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for chosen in torch.randint(len(examples), (STEPS, 2, BATCH))[:, rank].cuda():
        optimizer.zero_grad()
        model(examples[chosen, :-1], examples[chosen, 1:]).backward()
        optimizer.step()
        schedule.step()
    if hook:
        hook.sync()
    with torch.no_grad():
        loss = module(held_out[:, :-1], held_out[:, 1:]).item()
    dist.barrier()
    return loss, hook.stats()["bytes_plain"] / hook.stats()["bytes_sent"] if hook else 1.0


def each_way(rank):
    ways = {"plain DDP": (), "default": (None,), "Trickle(0.3, 1)": (tw.Trickle(0.3, 1),)}
    return {name: train(rank, *codec) for name, codec in ways.items()}


def main():
    print(setting())
    first, second = run_ranks(each_way, 2, backend="nccl", timeout=180)
    rows = ((name, f"{loss:.4f}", saving) for name, (loss, saving) in first.items())
    print_table(f"{STEPS} steps on two ranks", ("Hook", "Held-out loss", "Fewer bytes"), rows)
    if any(first[name][0] != second[name][0] for name in first):
        raise SystemExit(f"The ranks ended with different weights: {second} on the second.")


if __name__ == "__main__":
    main()
