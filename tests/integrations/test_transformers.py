import functools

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

import thinwire as tw


def make_trainer(folder, cpu=True):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=128, n_positions=8, n_embd=48, n_layer=1, n_head=2)
    arguments = TrainingArguments(
        folder,
        use_cpu=cpu,
        fp16=not cpu,
        max_steps=STEPS,
        save_steps=SAVED_AT,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        disable_tqdm=True,
    )
    examples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(100, [64, 8])]
    return Trainer(GPT2LMHeadModel(config), arguments, train_dataset=examples)


def train(codec, folder, resume_from, cpu=True):
    from thinwire.integrations.transformers import register

    trainer = make_trainer(folder, cpu)
    callback = codec is not False and register(trainer, codec)
    trainer.train(resume_from and str(resume_from / f"checkpoint-{SAVED_AT}"))
    return weights(trainer.model), callback and callback.hook


def check_trickle_in_evaluation(folder):
    from thinwire.integrations.transformers import register

    trainer, evaluated = make_trainer(folder), []
    trainer.args.eval_strategy, trainer.args.eval_steps = "steps", 2

    def evaluate(**_):
        evaluated.append(weights(trainer.model).double())
        trainer.control.should_evaluate = False
        return {}

    trainer.evaluate = evaluate
    register(trainer, TRICKLE)
    trainer.train()
    assert len(evaluated) == STEPS // 2
    assert_same_on_all_ranks(torch.cat(evaluated))


def check_across_sites(folder):
    from transformers import TrainerCallback

    from thinwire.integrations.transformers import register

    trainer, logger, logged = make_trainer(folder), TrainerCallback(), {}
    logger.on_log = lambda *_, logs, **__: logged.update(logs)
    trainer.add_callback(logger)
    trainer.args.logging_steps = 2
    with far_apart(trainer.model) as repaired:
        callback = register(trainer)
        trainer.train()
    check_start_and_metrics(callback.hook, repaired, logged)


def test_two_processes(tmp_path):
    def check(folder):
        from thinwire.integrations.transformers import register

        check_resuming(train, folder)
        check_across_sites(folder / "sites")
        check_trickle(train, folder / "trickle")
        check_trickle_in_evaluation(folder / "evaluated")
        trainer = make_trainer(folder / "scaled")
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 128)  # as on a GPU with fp16
        callback = register(trainer, FEEDBACK, sparse_codec="onebit")
        with pytest.raises(ValueError, match="register it once"):
            register(trainer)
        trainer.train()
        trainer.train()
        assert callback.hook.stats()["steps"] == 2 * STEPS
        assert residual_units(callback.hook) == {1e-3 / 128}
        assert callback.hook._sparse_codec == tw.OneBit()

        trainer = make_trainer(folder / "evaluated")
        register(trainer)
        trainer.evaluate(trainer.train_dataset[:4])
        with pytest.raises(TypeError, match="eval_on_start"):
            trainer.train()

    launch(check, 2, tmp_path)
    saved = {file.name for file in (tmp_path / FEEDBACK / f"checkpoint-{SAVED_AT}").iterdir()}
    assert {"thinwire_rank_0.pt", "thinwire_rank_1.pt"} < saved


def test_one_process(tmp_path):
    def check(folder):
        from thinwire.integrations.transformers import register

        check_alone(train, folder)
        trainer = make_trainer(folder / "several GPUs")
        trainer.args._n_gpu = 2
        callback = register(trainer, FEEDBACK)
        trainer.train()
        assert isinstance(trainer.model_wrapped, torch.nn.DataParallel)
        assert (trainer.state.global_step, callback.hook.stats()["bytes_sent"]) == (STEPS, 0)

    launch(check, 1, tmp_path)


@pytest.mark.triton
def test_float16_on_gpus(tmp_path):
    launch_on_gpus(functools.partial(check_resuming, functools.partial(train, cpu=False)), tmp_path)
