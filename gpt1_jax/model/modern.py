"""GPT with what has been learned since 2018. gpt1_torch/modern.py is its twin.

It is gpt.py's network with LayerNorm first, as in GPT-2, and two changes:

- Positions rotate the queries and keys, and are no longer a table that has to be learned.
- Each sublayer's input gets a learned share of the previous token's.

docs/modern.md shows what each is worth, and what else was tried. Shapes are as in gpt.py.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from gpt1_jax.config import ModelConfig
from gpt1_jax.model.dropout import Seed, split_seed
from gpt1_jax.model.gpt import GPT, QKV, Attention, Block, Hidden, KeyValues, Layer, Visibility

SLOWEST_TURN = 10_000  # tokens for each radian, roughly, of the last pair of features


class Modern(GPT):
    def make_block(self) -> Block:
        return ModernBlock(self.config, self.ops)

    def embed(self, ids: Int[ArrayLike, "B T"], positions: Int[ArrayLike, "#B T"]) -> Hidden:
        return self.token_embedding(ids)

    @staticmethod
    def block_cache(empty: Float[Array, "B H S K"]) -> Any:
        """Beside its keys and values, a block keeps the inputs of its two sublayers."""
        return KeyValues(empty, empty), empty, empty


class ModernBlock(Block):
    def setup(self) -> None:
        super().setup()
        self.attention_shift = Shift(self.config, self.ops)
        self.mlp_shift = Shift(self.config, self.ops)

    def make_attention(self) -> Attention:
        return ModernAttention(self.config, self.ops)

    def __call__(
        self, x: Hidden, visible: Visibility, cache: Any, seed: Seed
    ) -> tuple[Hidden, Any]:
        drop, rate = self.ops.dropout, self.config.dropout_rate("residual")
        weights_seed, attention_seed, mlp_seed = split_seed(seed, 3)
        key_values, attention_inputs, mlp_inputs = cache or (None, None, None)

        y, attention_inputs = self.attention_shift(
            self.attention_norm(x), visible, attention_inputs
        )
        y, key_values = self.attention(y, visible, key_values, weights_seed)
        x = x + drop(y, rate, attention_seed)
        y, mlp_inputs = self.mlp_shift(self.mlp_norm(x), visible, mlp_inputs)
        x = x + drop(self.mlp(y), rate, mlp_seed)
        return x, cache and (key_values, attention_inputs, mlp_inputs)


class ModernAttention(Attention):
    def queries_keys_values(self, x: Hidden, positions: Int[ArrayLike, "#B T"]) -> QKV:
        q, k, v = jnp.unstack(super().queries_keys_values(x, positions), axis=2)
        q, k = (rotate(each, jnp.asarray(positions)) for each in (q, k))
        return jnp.stack([q.astype(v.dtype), k.astype(v.dtype), v], axis=2)


class Shift(Layer):
    """Adds a learned share of the previous token's vector, feature by feature, as RWKV does.

    What came just before matters most, and a small model would else spend a head on fetching it.
    """

    @nn.compact
    def __call__(
        self, x: Hidden, visible: Visibility, cache: Float[Array, "B H S K"] | None
    ) -> tuple[Hidden, Array | None]:
        share = self.param("weight", nn.initializers.zeros, x.shape[-1:])
        positions = jnp.asarray(visible.positions)
        if cache is not None:
            cache = self.ops.store(cache, x.reshape(*x.shape[:2], cache.shape[1], -1), positions)
            before = cache[jnp.arange(len(x))[:, None], :, positions - 1].reshape(x.shape)
        elif visible.branch is None:
            before = jnp.roll(x, 1, axis=1)
        else:
            before = jnp.take_along_axis(x, previous_places(visible.branch)[..., None], axis=1)
        return x + jnp.where(positions[..., None] > 0, share * before, 0).astype(x.dtype), cache


def previous_places(branch: Int[Array, "B T"]) -> Int[Array, "B T"]:
    """In a packed row, a branch's first token follows the last one of the shared context."""
    places = jnp.arange(branch.shape[1])
    context_ends = jax.lax.cummax(jnp.where(branch == 0, places, 0), axis=1)
    starts_branch = (branch > 0) & (branch != jnp.roll(branch, 1, axis=1))
    return jnp.where(starts_branch, context_ends, jnp.maximum(places - 1, 0))


def rotate(x: Float[Array, "B T H K"], positions: Int[Array, "#B T"]) -> Float[Array, "B T H K"]:
    """Turns each pair of features by an angle that grows with the position (Su et al. 2021).

    The product of a query and a key then depends on their distance, and not on where they stand.
    """
    first, second = jnp.split(x, 2, axis=-1)
    speeds = SLOWEST_TURN ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False)
    angles = positions[:, :, None, None] * speeds
    # Without the barrier, the compiler would compute these anew for every row and head.
    cos, sin = jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)


def network_for(config: ModelConfig) -> type[GPT]:
    return Modern if config.arch == "modern" else GPT
