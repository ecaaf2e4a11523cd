import copy
import functools
import itertools
from unittest import mock

import pytest
import torch
from support.ddp import assert_same_on_all_ranks
from support.frameworks import (
    FEEDBACK,
    SAVED_AT,
    STEPS,
    TRICKLE,
    check_alone,
    check_resuming,
    check_start_and_metrics,
    check_trickle,
    far_apart,
    launch,
    launch_on_gpus,
    residual_units,
    weights,
)
from torch import nn

import thinwire as tw


def network():
    return nn.Sequential(nn.Linear(64, 96), nn.Tanh(), nn.Linear(96, 64))


def train(codec, folder, resume_from, scaler=None, optimizer_class=torch.optim.AdamW, cpu=True):
    from accelerate import Accelerator

    from thinwire.integrations.accelerate import register

    torch.manual_seed(0)
    precision = "no" if cpu else "fp16"
    accelerator = Accelerator(cpu=cpu, mixed_precision=precision, gradient_accumulation_steps=2)
    accelerator.scaler = accelerator.scaler or scaler  # Accelerate makes one only on a GPU
    model = network()
    model, optimizer = accelerator.prepare(model, optimizer_class(model.parameters(), 1e-3))
    hook = codec is not False and register(accelerator, model, codec)
    if resume_from:
        accelerator.load_state(resume_from)
    for step in range(SAVED_AT if resume_from else 0, STEPS):
        if step == SAVED_AT and not resume_from:
            accelerator.save_state(folder)
        generator = torch.Generator().manual_seed(10 * step + accelerator.process_index)
        for inputs in torch.randn(2, 8, 64, generator=generator).to(accelerator.device):
            with accelerator.accumulate(model):
                accelerator.backward((model(inputs) - inputs).square().mean())
                optimizer.step()
                optimizer.zero_grad()
    accelerator.wait_for_everyone()
    return weights(model), hook


def check_trickle_in_evaluation(folder):
    from accelerate import Accelerator
    from safetensors.torch import load_file

    from thinwire.integrations.accelerate import register

    accelerator, model = Accelerator(cpu=True), network()
    loader = torch.utils.data.DataLoader(torch.randn(32, 64), 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    hook = register(accelerator, model, TRICKLE)
    for inputs in itertools.chain(loader, loader):
        accelerator.backward(model(inputs).square().mean())
        optimizer.step()
    assert len({*hook.everyones(weights(model).sum().item())}) == 2
    own, stored = weights(model), [each.detach().clone() for each in model.parameters()]
    model.eval()
    for each in model.parameters():
        each.data.mul_(0.5)  # as for a moving average
    for _ in loader:
        assert torch.equal(weights(model), own / 2)
    for each, trained in zip(model.parameters(), stored, strict=True):
        each.data.copy_(trained)
    if accelerator.is_main_process:
        accelerator.save_state(folder)
    for _ in copy.deepcopy(loader), *loader:
        assert_same_on_all_ranks(weights(model).double())
    shown = weights(model)
    saved = load_file(folder / "model.safetensors")
    assert torch.equal(saved["0.weight"], model.module[0].weight)
    hook.sync()
    assert (weights(model) - own).norm() < (shown - own).norm()
    accelerator.load_state(folder)
    accelerator.backward(model(inputs).square().mean())
    accelerator.wait_for_everyone()
    assert_same_on_all_ranks(weights(model).double())


def check_across_sites(folder):
    from accelerate import Accelerator

    from thinwire.integrations.accelerate import register

    torch.manual_seed(0)
    accelerator, module = Accelerator(cpu=True), network()
    accelerator.trackers = [tracker := mock.Mock()]
    with far_apart(module) as repaired:
        hook = register(accelerator, model := accelerator.prepare(module))
    for inputs in torch.randn(3, 8, 64):
        accelerator.backward(model(inputs).square().mean())
    accelerator.log({"loss": 1.0}, step=3)
    if accelerator.is_main_process:
        [logged] = tracker.log.call_args.args
        assert (logged["loss"], tracker.log.call_args.kwargs) == (1.0, {"step": 3})
        check_start_and_metrics(hook, repaired, logged)


def check_two_models(folder):
    from accelerate import Accelerator

    from thinwire.integrations.accelerate import register

    accelerator = Accelerator(cpu=True)
    with pytest.raises(ValueError, match=r"that accelerator\.prepare\(\) returned"):
        register(accelerator, network())
    first, second = accelerator.prepare(network(), network())
    parts = [(first, 0.5), (second.module[0], 0.25), (second.module[2], 0.125)]
    accelerator.prepare(*(torch.optim.SGD(part.parameters(), rate) for part, rate in parts))
    hooks = [register(accelerator, model, FEEDBACK) for model in (first, second)]
    for model in (first, second, second):
        accelerator.backward(model(torch.ones(64)).sum())
    accelerator.save_state(folder)
    accelerator.backward(first(torch.ones(64)).sum())
    accelerator.wait_for_everyone()
    accelerator.load_state(folder)
    assert [hook.stats()["steps"] for hook in hooks] == [1, 2]
    assert list(map(residual_units, hooks)) == [{0.5}, {0.25, 0.125}]


def check_starting_over(folder):
    from accelerate import Accelerator, find_executable_batch_size

    from thinwire.integrations.accelerate import register

    def attempt(accelerator, steps):
        accelerator.free_memory()
        hook = register(accelerator, model := accelerator.prepare(network()), FEEDBACK)
        for _ in range(steps):
            accelerator.backward(model(torch.ones(64)).sum())
        return hook

    @find_executable_batch_size(starting_batch_size=3)
    def retried(size, accelerator, kept):
        kept.append(attempt(accelerator, size))
        if size == 3:
            raise RuntimeError("CUDA out of memory.")
        accelerator.save_state(folder)
        accelerator.wait_for_everyone()
        return size

    size = retried(Accelerator(cpu=True), [])
    hook = attempt(restarted := Accelerator(cpu=True), 0)
    restarted.load_state(folder)
    assert hook.stats()["steps"] == size < 3
    assert not list(folder.glob("thinwire_1*"))


def check_sparse_codec():
    from accelerate import Accelerator

    from thinwire.integrations.accelerate import register

    accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(network())
    assert register(accelerator, model, sparse_codec="onebit")._sparse_codec == tw.OneBit()


def test_two_processes_then_one(tmp_path):
    def on_two(folder):
        check_resuming(train, folder)
        check_across_sites(folder / "sites")
        check_trickle(train, folder / "trickle")
        check_trickle_in_evaluation(folder / "evaluated")
        check_two_models(folder / "two models")
        check_starting_over(folder / "retried")
        check_sparse_codec()
        _, hook = train(FEEDBACK, folder / "scaled", None, torch.amp.GradScaler("cpu", 128))
        assert hook.stats()["steps"] == STEPS
        assert residual_units(hook) == {1e-3 / 128}

    def on_one(folder):
        check_alone(train, folder / "alone")
        train(None, folder / "scratch", folder / "None")
        with pytest.warns(UserWarning, match="saved with world size 2"):
            train(FEEDBACK, folder / "scratch", folder / FEEDBACK)
        # With no hook to apply the momentum, it reaches the optimizer inside Accelerate's wrapper.
        train("onebit:momentum=0.9", folder / "scratch", None, None, torch.optim.SGD)

    launch(on_two, 2, tmp_path)
    launch(on_one, 1, tmp_path)


@pytest.mark.triton
def test_float16_on_gpus(tmp_path):
    launch_on_gpus(functools.partial(check_resuming, functools.partial(train, cpu=False)), tmp_path)
