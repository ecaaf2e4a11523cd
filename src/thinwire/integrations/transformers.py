"""The `Trainer` of Hugging Face's Transformers."""

from typing import Any

from thinwire import extras

extras.require("transformers", __name__)

from torch import nn
from transformers import Trainer, TrainerCallback

import thinwire.integrations.accelerate  # noqa: F401  # which spares DDP its first broadcast
from thinwire.codecs.wrappers import CodecLike
from thinwire.integrations.checkpoints import load_from, save_to
from thinwire.integrations.common import LateHook
from thinwire.private_names import private
from thinwire.pytorch.trickle.hook import TrickleHook

_COUNTING_TOKENS = (
    "Trainer's average_tokens_across_devices costs one in each step for every other rank; "
    "if the ranks' batches have about equally many tokens, turn it off"
)


class ThinwireCallback(LateHook, TrainerCallback):
    """What `register` adds to a trainer. `hook` is None until training begins."""

    def __init__(
        self, trainer: Trainer, codec: CodecLike | None, sparse_codec: CodecLike | None
    ) -> None:
        super().__init__(codec, sparse_codec=sparse_codec)
        self._trainer: Any = trainer
        self._resumed_from: str | None = None
        # Callbacks are not told which folder is written or read, so go with the optimizer.
        self._save_optimizer = private(trainer, "_save_optimizer_and_scheduler")
        self._load_optimizer = private(trainer, "_load_optimizer_and_scheduler")
        self._trainer._save_optimizer_and_scheduler = self._save
        self._trainer._load_optimizer_and_scheduler = self._load
        # The trainer's loggers come before this callback, and so would miss what it added.
        self._log_as_usual, self._trainer.log = trainer.log, self._log

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        """Register the model, which the trainer has wrapped by now."""
        trainer = self._trainer
        scaler = trainer.accelerator.scaler
        model = trainer.model_wrapped
        if isinstance(model, nn.DataParallel):  # Trainer's choice for one process with several GPUs
            model = model.module
        try:
            hook = self._register(model, scaler, [trainer.optimizer])
        except TypeError as error:
            error.add_note(
                "Trainer leaves the model unwrapped if evaluate() or predict() comes before the "
                "first train(); use eval_on_start=True instead."
            )
            raise
        if isinstance(hook, TrickleHook):
            # That is a round trip in each step, for a mean of gradients that is not taken.
            trainer.args.average_tokens_across_devices = False
        elif trainer.args.average_tokens_across_devices and trainer.model_accepts_loss_kwargs:
            hook.ledger.mention(_COUNTING_TOKENS, trainer.args.process_index)
        if self._resumed_from is None:
            hook.check_all_resume(False)
        else:
            load_from(hook, self._resumed_from)
            self._resumed_from = None

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Give all ranks the same weights before they are evaluated or saved."""
        if control.should_evaluate or control.should_save or control.should_training_stop:
            self._sync()

    on_epoch_end = on_step_end

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        """And at the end, if a later callback has stopped the training."""
        self._sync()

    def _log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        if self.hook is not None and "loss" in logs:
            logs.update(self.hook.metrics())
        self._log_as_usual(logs, *arguments, **options)

    def _save(self, output_dir: str) -> None:
        self._save_optimizer(output_dir)
        if self.hook is not None:
            save_to(self.hook, output_dir)

    def _load(self, checkpoint: str | None) -> None:
        self._load_optimizer(checkpoint)
        self._resumed_from = checkpoint


def register(
    trainer: Trainer, codec: CodecLike | None = None, *, sparse_codec: CodecLike | None = None
) -> ThinwireCallback:
    """Compress the gradients in `trainer.train()`, and keep the hook in its checkpoints."""
    if not isinstance(trainer, Trainer):
        raise TypeError(f"expected a transformers.Trainer, not {type(trainer).__name__}")
    if any(isinstance(each, ThinwireCallback) for each in trainer.callback_handler.callbacks):
        raise ValueError("this trainer is registered already; register it once")
    callback = ThinwireCallback(trainer, codec, sparse_codec)
    trainer.add_callback(callback)
    return callback
