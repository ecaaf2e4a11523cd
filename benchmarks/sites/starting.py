"""What it takes to start a LoRA fine-tune of DistilGPT2 through Trainer."""

import os
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.runs import launch
from thinwire.harness.network import link_bytes_sent

MODEL = "distilbert/distilgpt2"
HEADER = ["", "Seconds until the first step", "MB on the link by then", "MB in 4 steps", "Reported"]


def rows(results, mbit, round_trip):
    if (key := ("starting", mbit, round_trip)) not in results:
        _model()  # downloads it
        call = "benchmarks.sites.starting:measure"
        results[key] = [*launch(call, mbit=mbit, round_trip=round_trip)]
    return results[key]


class _Adapted(nn.Module):
    def __init__(self, layer, rank=8):
        super().__init__()
        inputs, outputs = layer.weight.shape
        self.layer, self.down = layer, nn.Linear(inputs, rank, bias=False)
        self.up = nn.Parameter(torch.zeros(rank, outputs))

    def forward(self, inputs):
        return self.layer(inputs) + self.down(inputs) @ self.up


def _model():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False)
    for block in model.transformer.h:
        block.attn.c_attn = _Adapted(block.attn.c_attn)
    return model


def measure():
    """On each rank. Their adapters start differently, so those have to be sent."""
    place = {"RANK": dist.get_rank(), "WORLD_SIZE": 2, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="192.0.2.1")
    yield "Trainer alone", *_train(None)  # first, as importing the integration changes Accelerate
    from thinwire.integrations.transformers import register

    _train(register)  # loads the kernels
    yield "with thinwire", *_train(register)


def _train(register):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    examples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1000, (8, 16))]
    torch.manual_seed(dist.get_rank())
    model, clock, marks = _model(), TrainerCallback(), []
    clock.on_step_begin = lambda *_, **__: marks.append((time.perf_counter(), link_bytes_sent()))
    with tempfile.TemporaryDirectory() as folder:
        options = {"max_steps": 4, "per_device_train_batch_size": 1, "save_strategy": "no"}
        arguments = TrainingArguments(folder, use_cpu=True, **options)
        trainer = Trainer(model, arguments, train_dataset=examples, callbacks=[clock])
        callback = register and register(trainer)
        dist.barrier()
        began, before = time.perf_counter(), link_bytes_sent()
        trainer.train()
        dist.barrier()
    (first, by_then), sent = marks[0], link_bytes_sent() - before
    reported = callback.hook.stats()["bytes_sent"] / 1e6 if callback else ""
    return first - began, (by_then - before) / 1e6, sent / 1e6, reported
