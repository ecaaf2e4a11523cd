"""A small transformer that learns to continue the language reference that ships with Python."""

from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from thinwire.harness.training_loop import Job

_CHARACTERS = 128
_CONTEXT = 16


class Transformer(nn.Module):
    """Predicts each next character from those before it."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(_CHARACTERS, width)
        self.positions = nn.Parameter(torch.randn(_CONTEXT, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, 4, 4 * width, dropout=0, activation="gelu", batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, _CHARACTERS))
        self._mask = nn.Transformer.generate_square_subsequent_mask(_CONTEXT)

    def forward(self, text: Tensor) -> Tensor:
        hidden = self.characters(text) + self.positions
        for layer in self.layers:
            hidden = layer(hidden, self._mask, is_causal=True)
        return self.head(hidden)


def text_job(width: int, layers: int, batch: int, learning_rate: float = 1e-2) -> Job:
    """Train a `Transformer` with AdamW, holding out every twentieth paragraph."""
    # Topics repeat each other, which would leak held-out text into training.
    paragraphs = list(
        dict.fromkeys(
            " ".join(paragraph.split())
            for topic in topics.values()
            for paragraph in topic.split("\n\n")
        )
    )
    held_out = paragraphs[::20]
    del paragraphs[::20]
    return Job(
        model=lambda: Transformer(width, layers),
        optimizer=lambda parameters, momentum: torch.optim.AdamW(
            parameters, learning_rate, betas=(momentum, 0.99), fused=True
        ),
        loss=lambda scores, targets: F.cross_entropy(scores.flatten(0, 1), targets.flatten()),
        examples=_windows(paragraphs, stride=1),
        held_out=_windows(held_out, stride=_CONTEXT),
        batch=batch,
    )


def _windows(paragraphs: list[str], stride: int) -> TensorDataset:
    text = bytearray("\n".join(paragraphs), "ascii", "replace")
    windows = torch.frombuffer(text, dtype=torch.uint8).long().unfold(0, _CONTEXT + 1, stride)
    return TensorDataset(windows[:, :-1], windows[:, 1:])
