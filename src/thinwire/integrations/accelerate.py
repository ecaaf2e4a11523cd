"""Hugging Face's Accelerate."""

import itertools
import weakref
from collections.abc import Iterator

from thinwire import extras

extras.require("accelerate", __name__)

from accelerate import Accelerator
from torch import nn

from thinwire.codecs.parse import CodecLike
from thinwire.integrations.checkpoints import load_from, save_to
from thinwire.integrations.common import optimizers_of
from thinwire.pytorch.hook import Hook
from thinwire.pytorch.register import register as register_model

_registered: weakref.WeakKeyDictionary[Accelerator, Iterator[int]] = weakref.WeakKeyDictionary()


def register(
    accelerator: Accelerator,
    model: nn.Module,
    codec: CodecLike | None = None,
    *,
    sparse_codec: CodecLike | None = None,
) -> Hook:
    """Compress the gradients of `model`, as `accelerator.prepare` returned it.

    Call it once the optimizer is prepared too, and before `load_state`. From then on `save_state`
    and `load_state` include the hook.
    """
    if not isinstance(accelerator, Accelerator):
        raise TypeError(f"expected an Accelerator first, not {type(accelerator).__name__}")
    if not getattr(model, "_is_accelerate_prepared", False):
        raise ValueError("pass the model that accelerator.prepare() returned")
    scaler, optimizer = accelerator.scaler or False, optimizers_of(model, accelerator._optimizers)
    hook = register_model(
        model, codec, scaler=scaler, optimizer=optimizer, sparse_codec=sparse_codec
    )
    name = f"thinwire_{next(_registered.setdefault(accelerator, itertools.count()))}"
    accelerator.register_save_state_pre_hook(lambda _, __, folder: save_to(hook, folder, name))
    accelerator.register_load_state_pre_hook(lambda _, folder: load_from(hook, folder, name))
    return hook
