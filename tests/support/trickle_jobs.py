"""A small DDP job under Trickle. It runs inside a rank."""

import torch
from support import ddp
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw

THIN = tw.Trickle(bits=0.15, every=2)


def start(codec=THIN, module=None, optimizer=torch.optim.Adam, **options):
    model = DistributedDataParallel(module or ddp.mlp(), **options)
    optimizer = optimizer(model.parameters(), 3e-3)
    return model, optimizer, tw.register(model, codec, optimizer=optimizer)
