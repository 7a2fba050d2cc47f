"""GPT-1. gpt1_jax/model/gpt.py is the same network in JAX, name for name."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpt1_jax.config import ModelConfig, Task


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.out = nn.Linear(config.width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(x).unflatten(-1, (-1, self.config.head_size)).transpose(1, 2)
        q, k, v = heads.chunk(3, dim=1)
        rate = self.config.dropout_rate("attention") if self.training else 0.0
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.up = nn.Linear(config.width, config.hidden_width)
        self.gelu = nn.GELU("tanh" if config.gelu == "tanh" else "none")
        self.down = nn.Linear(config.hidden_width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.attention = Attention(config)
        self.attention_norm = nn.LayerNorm(config.width, config.norm_eps)
        self.mlp = MLP(config)
        self.mlp_norm = nn.LayerNorm(config.width, config.norm_eps)
        self.dropout = nn.Dropout(config.dropout_rate("residual"))

    def forward(self, x: Tensor) -> Tensor:
        if self.config.norm == "post":
            x = self.attention_norm(x + self.dropout(self.attention(x)))
            return self.mlp_norm(x + self.dropout(self.mlp(x)))
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class GPT(nn.Module):
    """Token ids to hidden states (`forward`), and hidden states to logits (`logits`).

    Pad rows on the right: no token sees a later one, so padding needs no mask.
    """

    def __init__(self, config: ModelConfig, task: Task | None = None) -> None:
        super().__init__()
        self.config, self.task = config, task
        self.lines = False  # trained on one example a line, which sampling has to know
        self.positions = config.context  # how many of them training reached
        self.token_embedding = nn.Embedding(config.vocab_size, config.width)
        self.position_embedding = nn.Embedding(config.context, config.width)
        self.dropout = nn.Dropout(config.dropout_rate("embedding"))
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        if config.norm == "pre":
            self.final_norm = nn.LayerNorm(config.width, config.norm_eps)
        if not config.tied_head:
            self.head = nn.Linear(config.width, config.vocab_size, bias=False)
        if task:
            self.task_head = nn.Linear(config.width, task.outputs)

    def forward(self, ids: Tensor) -> Tensor:
        positions = torch.arange(ids.shape[1], device=ids.device)
        x = self.dropout(self.token_embedding(ids) + self.position_embedding(positions))
        for block in self.blocks:
            x = block(x)
        return self.final_norm(x) if self.config.norm == "pre" else x

    def logits(self, hidden: Tensor) -> Tensor:
        head = self.token_embedding if self.config.tied_head else self.head
        return F.linear(hidden, head.weight)
