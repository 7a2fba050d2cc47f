"""LoRA (Hu et al. 2021): freeze the released weights, and train a low-rank change to attention.

python examples/lora.py emma.txt emma-hf
"""

import sys
from dataclasses import replace
from typing import Any

import flax.linen as nn
from jax import Array

import gpt1_jax

RANK = 8


class LoRAAttention(gpt1_jax.Attention):
    def setup(self) -> None:
        super().setup()
        width = self.config.width
        self.down = self.param("lora_down", nn.initializers.normal(width**-0.5), (RANK, width))
        # This one starts at zero, so that the model starts as the released one.
        self.up = self.param("lora_up", nn.initializers.zeros, (3 * width, RANK))

    def queries_keys_values(self, x: Array, positions: Any) -> Array:
        qkv = super().queries_keys_values(x, positions)
        return qkv + self.ops.project(self.ops.project(x, self.down), self.up).reshape(qkv.shape)


class LoRABlock(gpt1_jax.Block):
    def make_attention(self) -> gpt1_jax.Attention:
        return LoRAAttention(self.config, self.ops)


class LoRA(gpt1_jax.GPT):
    def make_block(self) -> gpt1_jax.Block:
        return LoRABlock(self.config, self.ops)


def merged(model: gpt1_jax.Model) -> gpt1_jax.Model:
    """The change added into the frozen matrices, which leaves a plain GPT."""
    params = dict(model.params)
    for name in (f"blocks_{index}" for index in range(model.config.layers)):
        attention = dict(params[name]["attention"])
        change = attention.pop("lora_up") @ attention.pop("lora_down")
        attention["qkv"] = attention["qkv"] | {"weight": attention["qkv"]["weight"] + change}
        params[name] = params[name] | {"attention": attention}
    return replace(model, network=gpt1_jax.GPT(model.config), params=params)


if __name__ == "__main__":
    settings = {"init": "openai-community/openai-gpt", "data.path": sys.argv[1], "data.window": 128}
    recipe = {"train.freeze": ["*.weight", "*.bias"], "optim.lr": 1e-3}
    model = gpt1_jax.train(settings | recipe, network=LoRA)
    merged(model).export(sys.argv[2])
