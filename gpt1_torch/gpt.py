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
        return self.mix(self.queries_keys_values(x))

    def queries_keys_values(self, x: Tensor) -> Tensor:
        return self.qkv(x).unflatten(-1, (3, self.config.heads, self.config.head_size))

    def mix(self, qkv: Tensor) -> Tensor:
        q, k, v = qkv.transpose(1, 3).unbind(2)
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
        self.attention = self.make_attention()
        self.attention_norm = nn.LayerNorm(config.width, config.norm_eps)
        self.mlp = self.make_mlp()
        self.mlp_norm = nn.LayerNorm(config.width, config.norm_eps)
        self.dropout = nn.Dropout(config.dropout_rate("residual"))

    def make_attention(self) -> Attention:
        return Attention(self.config)

    def make_mlp(self) -> MLP:
        return MLP(self.config)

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
        self.blocks = nn.ModuleList(self.make_block() for _ in range(config.layers))
        if config.norm == "pre":
            self.final_norm = nn.LayerNorm(config.width, config.norm_eps)
        if not config.tied_head:
            self.head = nn.Linear(config.width, config.vocab_size, bias=False)
        if task and task.has_head:
            self.task_head = nn.Linear(config.width, task.outputs)

    def make_block(self) -> Block:
        return Block(self.config)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.dropout(self.embed(ids, torch.arange(ids.shape[1], device=ids.device)))
        for block in self.blocks:
            x = block(x)
        return self.finish(x)

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        return self.token_embedding(ids) + self.position_embedding(positions)

    def finish(self, x: Tensor) -> Tensor:
        return self.final_norm(x) if self.config.norm == "pre" else x

    def logits(self, hidden: Tensor) -> Tensor:
        head = self.token_embedding if self.config.tied_head else self.head
        return F.linear(hidden, head.weight)
