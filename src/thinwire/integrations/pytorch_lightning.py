"""Lightning, for scripts that import `pytorch_lightning`."""

from thinwire import extras

extras.require("pytorch_lightning", __name__)

from pytorch_lightning import Callback

from thinwire.integrations.lightning_events import LightningEvents


class ThinwireCallback(LightningEvents, Callback):
    """Compress the gradients in `trainer.fit()`, and keep the hook in its checkpoints.

    `hook` is None until training begins.
    """
