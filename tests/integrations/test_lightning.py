import copy
import functools
import importlib

import pytest
import torch
import torch.distributed as dist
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
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader


def make_module(pl):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(64, 96), nn.Tanh(), nn.Linear(96, 64))

        def configure_model(self):
            if self.device_mesh is not None:
                fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

        def training_step(self, inputs):
            return (self.layers(inputs) - inputs).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-3)

    torch.manual_seed(0)
    return Module()


def train(codec, folder, resume_from, package="lightning", sharded=False, **options):
    """An epoch is `SAVED_AT` steps, since Lightning resumes exactly only between epochs."""
    pl = importlib.import_module({"lightning": "lightning.pytorch"}.get(package, package))
    callback = importlib.import_module(f"thinwire.integrations.{package}").ThinwireCallback
    ours = [] if codec is False else [callback(codec)]
    size = dist.get_world_size() if dist.is_initialized() else 1
    if size > 1:
        options["strategy"] = pl.strategies.ModelParallelStrategy(size, 1) if sharded else "ddp"
    trainer = pl.Trainer(
        max_epochs=STEPS // SAVED_AT,
        accumulate_grad_batches=2,
        callbacks=[pl.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1), *ours],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"accelerator": "cpu", "devices": size} | options,
    )
    module = make_module(pl)
    examples = DataLoader(torch.randn(SAVED_AT * 2 * size * 4, 64), 4)
    trainer.fit(module, examples, ckpt_path=resume_from and resume_from / "epoch=0.ckpt")
    assert all(copy.copy(each).hook is None for each in ours)
    return weights(module), ours and ours[0].hook


def check_trickle_in_evaluation():
    import lightning.pytorch as pl

    from thinwire.integrations.lightning import ThinwireCallback

    module, evaluated = make_module(pl), []
    module.validation_step = lambda _: evaluated.append(weights(module).double())
    trainer = pl.Trainer(
        **{"accelerator": "cpu", "devices": 2, "strategy": "ddp", "max_steps": 4},
        **{"val_check_interval": 2, "logger": False, "enable_checkpointing": False},
        callbacks=[ThinwireCallback(TRICKLE)],
        enable_progress_bar=False,
    )
    trainer.fit(module, DataLoader(torch.randn(32, 64), 4), DataLoader(torch.randn(2, 64)))
    assert len(evaluated) == 3  # with the check before training
    assert_same_on_all_ranks(torch.cat(evaluated))


def check_across_sites(folder):
    import lightning.pytorch as pl

    from thinwire.integrations.lightning import ThinwireCallback

    module, callback, logger = make_module(pl), ThinwireCallback(), pl.loggers.CSVLogger(folder)
    module.test_step, logged = lambda _: None, []
    logger.log_metrics = lambda metrics, step: logged.append((step, metrics))
    trainer = pl.Trainer(
        **{"accelerator": "cpu", "devices": 2, "strategy": "ddp", "max_steps": 4},
        **{"logger": logger, "log_every_n_steps": 2, "accumulate_grad_batches": 2},
        **{"callbacks": [callback], "enable_checkpointing": False, "enable_progress_bar": False},
    )
    with far_apart(module) as repaired:
        trainer.fit(module, examples := DataLoader(torch.randn(64, 64), 4))
        trainer.test(module, examples, verbose=False)
    assert "setup" not in vars(trainer.strategy)
    assert [step for step, _ in logged] == [1, 3]
    check_start_and_metrics(callback.hook, repaired, logged[-1][1])


def test_two_processes(tmp_path):
    def check(folder):
        from lightning.pytorch.plugins import MixedPrecision

        check_resuming(train, folder)
        check_across_sites(folder / "sites")
        check_trickle(train, folder / "trickle")
        check_trickle_in_evaluation()
        check_resuming(functools.partial(train, sharded=True), folder / "sharded")
        precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 128))
        _, hook = train(FEEDBACK, folder / "scaled", None, plugins=precision)
        assert residual_units(hook) == {1e-3 / 128}
        _, hook = train(None, folder / "other package", None, "pytorch_lightning")
        assert hook.stats()["steps"] == STEPS

    launch(check, 2, tmp_path)
    for codec, ranks in ((None, [0]), (FEEDBACK, [0, 1])):
        saved = torch.load(tmp_path / str(codec) / "epoch=0.ckpt", weights_only=True)
        assert [state["rank"] for state in saved["thinwire"]] == ranks


def test_one_process(tmp_path):
    def check(folder):
        import lightning.pytorch as pl

        from thinwire.integrations.lightning import ThinwireCallback

        check_alone(train, folder)
        module, callback = make_module(pl), ThinwireCallback("onebit:momentum=0.5")
        module.configure_optimizers = lambda: torch.optim.SGD(module.parameters())
        for _ in range(2):  # each fit makes a new optimizer, which must take over the momentum
            trainer = pl.Trainer(
                accelerator="cpu", max_steps=1, callbacks=[callback], default_root_dir=folder
            )
            trainer.fit(module, DataLoader(torch.ones(1, 64)))
            assert trainer.optimizers[0].param_groups[0]["momentum"] == 0.5

    launch(check, 1, tmp_path)


@pytest.mark.triton
def test_float16_on_gpus(tmp_path):
    def check(folder):
        on_gpus = functools.partial(train, accelerator="gpu", devices=1, num_nodes=2)
        check_resuming(functools.partial(on_gpus, precision="16-mixed"), folder)
        check_resuming(functools.partial(on_gpus, sharded=True), folder / "sharded")

    launch_on_gpus(check, tmp_path)
