"""The Lightning callback, less its base class, which each of Lightning's two packages defines."""

from typing import Any

from torch import nn

from thinwire.codecs.stateful import Stateful
from thinwire.integrations.checkpoints import collect, restore
from thinwire.integrations.common import LateHook
from thinwire.pytorch.equalise import sending_only_differences

_KEY = "thinwire"


class LightningEvents(LateHook):
    """What the callback does at each of Lightning's events."""

    _loaded: list[Any] | None = None  # the states in a checkpoint that is being resumed
    _logged = 0  # the step up to which the metrics have been logged

    def setup(self, trainer: Any, module: nn.Module, stage: str) -> None:
        """The strategy is set up next, and would send the whole model, even for a test."""
        strategy = trainer.strategy

        def set_up_once(trainer: Any) -> None:
            """Leave the strategy as it was, since it may be pickled later."""
            del strategy.setup
            with sending_only_differences():
                strategy.setup(trainer)

        strategy.setup = set_up_once

    def on_train_start(self, trainer: Any, module: nn.Module) -> None:
        """By now every strategy has wrapped the model, and has read any checkpoint."""
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        hook = self._register(trainer.strategy.model, scaler, trainer.optimizers)
        self._logged = trainer.global_step
        if self._loaded is None:
            hook.check_all_resume(False)
        else:
            restore(hook, dict(enumerate(self._loaded)).get)
            self._loaded = None

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        """Send the hook's metrics to the trainer's loggers, as often as it logs."""
        step, interval = trainer.global_step, trainer.log_every_n_steps
        if self.hook is not None and interval and step // interval > self._logged // interval:
            for logger in trainer.loggers:
                logger.log_metrics(self.hook.metrics(), step - 1)
        self._logged = step

    def on_validation_start(self, trainer: Any, module: nn.Module) -> None:
        """Give all ranks the same weights before they are evaluated."""
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._sync()

    def on_train_epoch_end(self, trainer: Any, module: nn.Module) -> None:
        """And before other callbacks end the training, as they may replace the weights."""
        self._sync()

    on_train_end = on_train_epoch_end

    def on_save_checkpoint(
        self, trainer: Any, module: nn.Module, checkpoint: dict[str, Any]
    ) -> None:
        """Only rank 0 writes, so it collects the states."""
        if self.hook is None:
            return
        self._sync()  # the checkpoint's weights are views of the module's
        state, is_own = self.hook.state_dict(), isinstance(self.hook.codec, Stateful)
        checkpoint[_KEY] = collect(self.hook, state) if is_own else [state]

    def on_load_checkpoint(
        self, trainer: Any, module: nn.Module, checkpoint: dict[str, Any]
    ) -> None:
        """Hold the states until there is a hook to take them."""
        if trainer.state.fn == "fit":
            self._loaded = checkpoint.get(_KEY, [])
