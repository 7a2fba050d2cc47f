"""Rotary positions (Su et al. 2021) in place of GPT-1's learned ones.

python examples/rotary.py novels/
gpt1 train --data.path novels/ --network examples/rotary.py:Rotary
"""

import sys
from typing import Any

import jax.numpy as jnp
from jax import Array

import gpt1_jax


def rotate(x: Array, positions: Array) -> Array:
    """Turns each pair of features by an angle that grows with the token's position.

    The product of a query and a key then depends on their distance, and not on where they stand.
    """
    half = x.shape[-1] // 2
    angles = positions[:, :, None, None, None] * 10_000.0 ** (-jnp.arange(half) / half)
    cos, sin, a, b = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)


class RotaryAttention(gpt1_jax.Attention):
    def queries_keys_values(self, x: Array, positions: Any) -> Array:
        qkv = super().queries_keys_values(x, positions)  # (B, T, 3, H, K)
        return jnp.concatenate([rotate(qkv[:, :, :2], positions), qkv[:, :, 2:]], axis=2)


class RotaryBlock(gpt1_jax.Block):
    def make_attention(self) -> gpt1_jax.Attention:
        return RotaryAttention(self.config, self.ops)


class Rotary(gpt1_jax.GPT):
    def make_block(self) -> gpt1_jax.Block:
        return RotaryBlock(self.config, self.ops)

    def embed(self, ids: Any, positions: Any) -> Array:
        return self.token_embedding(ids)  # the table of positions goes unused, and so is not made


if __name__ == "__main__":
    model = gpt1_jax.train({"data.path": sys.argv[1]}, network=Rotary)
    print(model.generate(seed=0)[0])
