"""The manual's pages, and the training scripts into which its snippets are pasted."""

import ast
import contextlib
import re
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from support import ddp
from support.frameworks import weights
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import thinwire as tw
from thinwire import extras

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def blocks(page, language):
    return re.findall(rf"^ *```{language}\n(.*?)^ *```", page.read_text(), re.S | re.M)


def snippets(page):
    """The page's Python, with each diff applied."""
    diffs = (re.sub(r"(?m)^(-.*|[+ ] )", "", diff) for diff in blocks(page, "diff"))
    return [*diffs, *blocks(page, "python")]


def needs_a_script(code):
    return bool(re.search(r"\b(model|hook)\b", code))


def run(code, names):
    """Run `code`. A comment that gives an expression's value as a literal must be right."""
    if not torch.cuda.is_available():
        code = code.replace('"cuda"', '"cpu"')
    lines = code.splitlines()
    for statement in ast.parse(code).body:
        source, claimed = ast.unparse(statement), None
        with contextlib.suppress(SyntaxError, ValueError):
            claimed = ast.literal_eval(lines[statement.end_lineno - 1].partition("  # ")[2])
        if claimed is not None and isinstance(statement, ast.Expr):
            assert _plain(eval(source, names)) == claimed, source
        else:
            exec(source, names)


def _plain(value):
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = ddp.mlp()

    def forward(self, inputs, labels=None):
        return {"loss": ddp.loss_of(self.layers(inputs))}


def run_in_a_script(code, folder):
    """On each rank: supply what `code` takes for granted, run it, and train a step."""
    if "torchft" in code:
        return _run_with_a_lighthouse(code)
    with mock.patch.object(
        tw.Hook, "__init__", autospec=True, side_effect=tw.Hook.__init__
    ) as made:
        names = {"torch": torch, "tw": tw, "DistributedDataParallel": DistributedDataParallel}
        names |= _surroundings(code, Model(), folder)
        run(code, names)
    model, hook = names["model"], made.call_args.args[0]
    if "trainer" not in names:
        model(ddp.batch(0))["loss"].backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        hook.sync()
    assert hook.stats()["bytes_sent"] > 0
    ddp.assert_same_on_all_ranks(weights(model).double())


def _run_with_a_lighthouse(code):
    """Each rank is a job of its own, with a step in place of the dots."""
    if not extras.is_installed("torchft"):  # `make test-torchft` runs it
        return
    from torchft.coordination import LighthouseServer

    server, model = LighthouseServer("127.0.0.1:0", 1), Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    names = {"model": model, "optimizer": optimizer, "total_steps": 3, "inputs": ddp.batch(0)}
    names["scheduler"] = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    code = code.replace("first-host:29510", f"127.0.0.1:{server.address().rpartition(':')[2]}")
    run(code.replace("...", "model(inputs)['loss'].backward(); optimizer.step()"), names)
    names["hook"].close()
    assert names["hook"].steps == 3


def _surroundings(code, model, folder):
    loader, optimizer = DataLoader(ddp.batch(0), 8), torch.optim.SGD(model.parameters(), 0.1)
    if "fully_shard" in code:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        return {"model": model, "mesh": mesh, "fully_shard": fully_shard}
    if "accelerator" in code:
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True)
        return {
            "accelerator": accelerator,
            "model": model,
            "optimizer": optimizer,
            "loader": loader,
        }
    if "transformers" in code:
        from transformers import Trainer, TrainingArguments

        arguments = TrainingArguments(folder, use_cpu=True, max_steps=1, save_strategy="no")
        examples = [{"inputs": row} for row in ddp.batch(0)]
        return {"Trainer": Trainer, "model": model, "arguments": arguments, "examples": examples}
    if "lightning" in code:
        import lightning

        module = lightning.LightningModule()
        module.model, module.configure_optimizers = model, lambda: optimizer
        module.training_step = lambda inputs: model(inputs)["loss"]
        return {"lightning": lightning, "model": module, "loader": loader}
    names = {"model": model, "optimizer": optimizer, "scaler": torch.amp.GradScaler("cpu")}
    if "DistributedDataParallel(" not in code:
        names["model"] = DistributedDataParallel(model)
    if "register(" not in code:
        names["hook"] = tw.register(names["model"])
    paths = [folder / f"earlier{rank}.pt" for rank in range(dist.get_world_size())]
    if "paths" in code:
        torch.save(names["hook"].state_dict(), paths[dist.get_rank()])
        dist.barrier()
    return names | {"path": folder / f"rank{dist.get_rank()}.pt", "paths": paths}
