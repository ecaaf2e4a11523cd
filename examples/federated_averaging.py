"""Federated averaging of a network with BatchNorm. Updates are bytes, for any channel."""

import copy

import torch
from torch import nn

import thinwire as tw

CLIENTS, CLASSES, ROUNDS = 4, 10, 8


def network():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()

    return nn.Sequential(*block(3, 48), *block(48, 96), nn.Flatten(), nn.Linear(96 * 4, CLASSES))


def client_update(shared, images, labels):
    """Train on private data, and return how the model has changed, at about 2 bits per value."""
    model = copy.deepcopy(shared).train()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for batch in torch.randperm(len(labels)).split(32):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    return bytes(tw.encode(model.state_dict(), tw.Rotated(2), base=shared.state_dict()))


def main():
    torch.manual_seed(0)
    shared, patterns = network().eval(), torch.randn(CLASSES, 3, 8, 8)

    def examples(count):
        labels = torch.randint(CLASSES, [count])
        return patterns[labels] + 1.5 * torch.randn(count, 3, 8, 8), labels

    datasets = [examples(96 + 32 * client) for client in range(CLIENTS)]
    for _ in range(ROUNDS):
        mean = tw.PacketMean(shared.state_dict())
        for client, (images, labels) in enumerate(datasets):
            upload = client_update(shared, images, labels)
            try:
                mean.add(upload, weight=len(labels), name=f"client {client}")
            except tw.DecodeError as error:
                print(f"left out {error}")
        shared.load_state_dict(mean.result())

    images, labels = examples(1000)
    nbytes = sum(each.nbytes for each in shared.state_dict().values())
    print(f"an update takes {len(upload)} bytes instead of {nbytes}")
    print(f"accuracy {(shared(images).argmax(1) == labels).float().mean():.3f}")


if __name__ == "__main__":
    main()
