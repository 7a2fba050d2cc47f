"""GPT with what has been learned since 2018. gpt1_torch/modern.py is its twin.

It is gpt.py's network with LayerNorm first, as in GPT-2, and four changes:

- Positions rotate the queries and keys, and are no longer a table that has to be learned.
- Each sublayer's input gets a learned share of the previous token's.
- A second table gives each token a vector that is added to its value in every attention.
- Both tables are multiplied by 2√D, so that they learn that much faster.

docs/modern.md shows what each is worth, and what else was tried. Shapes are as in gpt.py.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from gpt1_jax.config import ModelConfig
from gpt1_jax.model.dropout import Seed, split_seed
from gpt1_jax.model.gpt import (
    GPT,
    Attention,
    Block,
    Cache,
    Embedding,
    Hidden,
    KeyValues,
    Layer,
    Visibility,
)

SLOWEST_TURN = 10_000  # tokens for each radian, roughly, of the last pair of features


class Tokens(NamedTuple):
    """`Visibility`, and one more thing that every block is told about each token."""

    positions: Any
    example: Any
    branch: Any
    values: Hidden

    def mask(self, start: int, stop: int) -> Array:
        return Visibility(self.positions, self.example, self.branch).mask(start, stop)


class Modern(GPT):
    def setup(self) -> None:
        super().setup()
        self.value_embedding = Embedding(self.config, self.ops, rows=self.config.vocab_size)

    def make_block(self) -> Block:
        return ModernBlock(self.config, self.ops)

    def __call__(
        self,
        ids: Int[ArrayLike, "B T"],
        visible: Visibility | None = None,
        cache: Cache | None = None,
        seed: Seed = None,
    ) -> tuple[Hidden, Cache | None]:
        values = self.value_embedding(ids) * table_scale(self.config)
        positions, example, branch = visible or Visibility()
        tokens: Any = Tokens(positions, example, branch, values)
        return super().__call__(ids, tokens, cache, seed)

    def embed(self, ids: Int[ArrayLike, "B T"], positions: Int[ArrayLike, "#B T"]) -> Hidden:
        return self.token_embedding(ids) * table_scale(self.config)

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
    def __call__(
        self, x: Hidden, visible: Any, cache: KeyValues | None, seed: Seed
    ) -> tuple[Hidden, KeyValues | None]:
        positions = jnp.asarray(visible.positions)
        q, k, v = jnp.unstack(self.queries_keys_values(x, positions), axis=2)
        # With a value that says plainly which token this is, a head can soon learn to copy.
        changed = rotate(q, positions), rotate(k, positions), v + visible.values.reshape(v.shape)
        qkv = jnp.stack([each.astype(v.dtype) for each in changed], axis=2)
        return self.mix(qkv, visible, cache, seed)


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


def table_scale(config: ModelConfig) -> float:
    """A row of a table learns only when its token comes up, and so needs larger steps."""
    return 2 * config.width**0.5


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
