"""Keep a second process's weights equal to a training one's, as for rollouts or inference."""

import multiprocessing

import torch
from torch import nn

import thinwire as tw

STEPS = 20


def network():
    return nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.Linear(512, 64))


def in_bfloat16(model):
    return {name: each.bfloat16() for name, each in model.state_dict().items()}


def follow(pipe):
    """Apply each update to the model's own memory. Report the weights at the end."""
    state, previous = network().bfloat16().state_dict(), None
    while update := pipe.recv_bytes():
        tw.decode(update, out=state, base=state, after=previous)
        previous = update
    pipe.send_bytes(bytes(tw.encode(state, "exact")))


def main():
    pipe, theirs = multiprocessing.Pipe()
    follower = multiprocessing.get_context("spawn").Process(target=follow, args=[theirs])
    follower.start()
    theirs.close()

    model = network()
    optimizer, sent = torch.optim.AdamW(model.parameters(), 1e-6), None
    for _ in range(STEPS):
        inputs = torch.randn(32, 64)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs).backward()
        optimizer.step()
        state = in_bfloat16(model)
        update = tw.encode(state, "exact", base=sent)  # the first time, the whole model
        pipe.send_bytes(bytes(update))
        sent = state

    pipe.send_bytes(b"")
    theirs = tw.decode(pipe.recv_bytes())
    follower.join()
    nbytes = sum(each.nbytes for each in state.values())
    print(f"an update takes {update.nbytes} bytes instead of {nbytes}")
    print("equal" if all(torch.equal(theirs[name], state[name]) for name in state) else "different")


if __name__ == "__main__":
    main()
