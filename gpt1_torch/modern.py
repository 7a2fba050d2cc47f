"""The twin of gpt1_jax/model/modern.py, which explains each change."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpt1_jax.config import ModelConfig, Task
from gpt1_torch.gpt import GPT, Attention, Block


class ModernAttention(Attention):
    def forward(self, x: Tensor, values: Tensor) -> Tensor:  # type: ignore[override]
        q, k, v = self.queries_keys_values(x).unbind(2)
        size, positions = self.config.head_size, torch.arange(x.shape[1], device=x.device)
        speeds = 10_000.0 ** -(torch.arange(0, size, 2, device=x.device) / size)
        angles = torch.outer(positions, speeds).repeat(1, 2)[:, None]

        def rotate(x: Tensor) -> Tensor:
            first, second = x.chunk(2, dim=-1)
            return x * angles.cos() + torch.cat([-second, first], dim=-1) * angles.sin()

        changed = rotate(q), rotate(k), v + values.view_as(v)
        return self.mix(torch.stack([each.to(v.dtype) for each in changed], dim=2))


class Shift(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.weight * F.pad(x, (0, 0, 1, -1))


class ModernBlock(Block):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.attention_shift, self.mlp_shift = Shift(config.width), Shift(config.width)

    def make_attention(self) -> Attention:
        return ModernAttention(self.config)

    def forward(self, x: Tensor, values: Tensor) -> Tensor:  # type: ignore[override]
        x = x + self.dropout(self.attention(self.attention_shift(self.attention_norm(x)), values))
        return x + self.dropout(self.mlp(self.mlp_shift(self.mlp_norm(x))))


class Modern(GPT):
    def __init__(self, config: ModelConfig, task: Task | None = None) -> None:
        super().__init__(config, task)
        del self.position_embedding
        self.value_embedding = nn.Embedding(config.vocab_size, config.width)

    def make_block(self) -> Block:
        return ModernBlock(self.config)

    def forward(self, ids: Tensor) -> Tensor:
        scale = 2 * self.config.width**0.5
        values = self.value_embedding(ids) * scale
        x = self.dropout(self.token_embedding(ids) * scale)
        for block in self.blocks:
            x = block(x, values)
        return self.finish(x)
