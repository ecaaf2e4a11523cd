"""Lightning Fabric, which needs no integration: `register` sees through its wrappers."""

import importlib
import itertools

import torch
from support import ddp
from support.frameworks import launch
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw

NESTEROV = "rotated:bits=4,momentum=nesterov"


def train(setup, codec, backward=torch.Tensor.backward):
    module = ddp.mlp(40, 64, 30)
    model, optimizer = setup(module, torch.optim.SGD(module.parameters(), 0.1, momentum=0.9))
    hook = tw.register(model, codec, optimizer=optimizer)
    for step in range(2 if codec else 12):  # by then the default has allowed for the optimizer
        optimizer.zero_grad()
        backward(ddp.loss_of(model(ddp.batch(step))))
        optimizer.step()
    return ddp.weights(module).tolist(), hook.stats()["tensors"]


def test_a_run_equals_one_on_bare_ddp(tmp_path):
    def check(folder):
        packages = [importlib.import_module(p) for p in ("lightning.fabric", "lightning_fabric")]
        for codec in None, NESTEROV:
            bare = train(lambda net, optimizer: (DistributedDataParallel(net), optimizer), codec)
            for package, compiles in itertools.product(packages, (False, True)):
                fabric = package.Fabric(accelerator="cpu", devices=2, strategy="ddp")
                fabric.launch()

                def setup(net, optimizer, fabric=fabric, compiles=compiles):
                    net = torch.compile(net, backend="eager") if compiles else net
                    return fabric.setup(net, optimizer)

                assert train(setup, codec, fabric.backward) == bare
            # In a single process parameters have the same names, so checkpoints go both ways.
            alone = packages[0].Fabric(accelerator="cpu").setup(ddp.mlp(40, 64, 30))
        torch.distributed.destroy_process_group()
        assert tw.register(alone).stats()["tensors"].keys() == bare[1].keys()

    launch(check, 2, tmp_path)
