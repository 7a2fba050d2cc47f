"""The PyTorch twin of rotary.py, which gpt1 parity checks it against.

gpt1 parity --config demo --network examples/rotary.py:Rotary \
    --reference examples/rotary_torch.py:Rotary
"""

import torch
from torch import Tensor

import gpt1_torch
from gpt1_jax import ModelConfig, Task


class RotaryAttention(gpt1_torch.Attention):
    def queries_keys_values(self, x: Tensor) -> Tensor:
        qkv = super().queries_keys_values(x)  # (B, T, 3, H, K)
        half = self.config.head_size // 2
        angles = torch.outer(torch.arange(x.shape[1]), 10_000.0 ** (-torch.arange(half) / half))
        # Turning a pair of features is multiplying a complex number by one of size 1.
        turn = torch.exp(1j * angles)[:, None, None].to(x.device)
        turned = torch.complex(*qkv[:, :, :2].chunk(2, dim=-1)) * turn
        return torch.cat([torch.cat([turned.real, turned.imag], dim=-1), qkv[:, :, 2:]], dim=2)


class RotaryBlock(gpt1_torch.Block):
    def make_attention(self) -> gpt1_torch.Attention:
        return RotaryAttention(self.config)


class Rotary(gpt1_torch.GPT):
    def __init__(self, config: ModelConfig, task: Task | None = None) -> None:
        super().__init__(config, task)
        del self.position_embedding

    def make_block(self) -> gpt1_torch.Block:
        return RotaryBlock(self.config)

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        return self.token_embedding(ids)
