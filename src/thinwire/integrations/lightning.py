"""Lightning, for scripts that import `lightning`."""

from thinwire import extras

extras.require("lightning", __name__)

from lightning.pytorch import Callback

from thinwire.integrations.lightning_events import LightningEvents


class ThinwireCallback(LightningEvents, Callback):
    """Compress the gradients in `trainer.fit()`, and keep the hook in its checkpoints.

    `hook` is None until training begins.
    """
