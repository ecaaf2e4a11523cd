"""GPT-2's architecture, with random weights. The defaults give its 124M parameters."""

import torch
import torch.nn.functional as F
from torch import nn

CONTEXT = 1024
TOKENS = 50304  # padded to a multiple of 64, which makes the step faster


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.think = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = self.attend(x).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        seen = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.merge(seen.transpose(1, 2).flatten(2))
        return x + self.think(x)


class GPT2(nn.Module):
    """Returns its loss on the next token, computed under bfloat16 autocast."""

    def __init__(self, width=768, layers=12, tokens=TOKENS, context=CONTEXT):
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(tokens, width))
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)), nn.LayerNorm(width))

    def forward(self, text, following):
        with torch.autocast(text.device.type, torch.bfloat16):
            hidden = self.blocks(F.embedding(text, self.tokens) + self.positions)
            return F.cross_entropy(F.linear(hidden, self.tokens).flatten(0, 1), following.flatten())
