"""GPT-1, from token ids to logits. gpt1_torch/gpt.py is the same network, name for name.

The paper is "Improving Language Understanding by Generative Pre-Training" (Radford et al. 2018).
Its equation 2 is the whole model: embed the tokens and their positions, pass the result through a
stack of Transformer blocks, and score every token of the vocabulary as the next one. Its section
4.1 gives the sizes, the activation and the places of dropout.

Read `GPT` first, then `Block`, `Attention` and `MLP`. The plain arithmetic is at the end, in
`Operations`. docs/changing.md shows how to replace any of these with your own.

Shapes: B batch, T queries, S keys, D width, H heads, K head size, F MLP width, V vocabulary,
C choices, L layers, E examples in a row.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from gpt1_jax.config import ModelConfig
from gpt1_jax.model.dropout import Seed, dropout, split_seed

Hidden = Float[Array, "B T D"]  # one vector for each token
QKV = Float[Array, "B T 3 H K"]  # each token's query, key and value, for each head


class Layer(nn.Module):
    """Every part of the network knows the model's sizes, and how its arithmetic is to be done."""

    config: ModelConfig
    ops: Operations = field(default_factory=lambda: Operations())


class GPT(Layer):
    """Token ids to hidden states (`__call__`), and hidden states to logits (`logits`)."""

    def setup(self) -> None:
        config, ops = self.config, self.ops
        self.token_embedding = Embedding(config, ops, rows=config.vocab_size)
        self.position_embedding = Embedding(config, ops, rows=config.context)
        self.blocks = [self.make_block() for _ in range(config.layers)]
        # Flax makes a layer's parameters only if the layer is used. GPT-1 uses neither of these.
        self.final_norm = LayerNorm(config, ops)
        self.head = Embedding(config, ops, rows=config.vocab_size)

    def make_block(self) -> Block:
        return Block(self.config, self.ops)

    def __call__(
        self,
        ids: Int[ArrayLike, "B T"],
        visible: Visibility | None = None,
        cache: Cache | None = None,
        seed: Seed = None,
    ) -> tuple[Hidden, Cache | None]:
        """`visible` says where tokens stand, `cache` serves decoding, and `seed` is dropout's."""
        chex.assert_rank(ids, 2)
        config, visible = self.config, visible or Visibility()
        if visible.positions is None:
            chex.assert_axis_dimension_lteq(ids, 1, config.context)
            visible = visible._replace(positions=jnp.arange(jnp.shape(ids)[1])[None])
        embedding_seed, *block_seeds = split_seed(seed, 1 + config.layers)

        x = self.embed(ids, visible.positions)
        x = self.ops.dropout(x, config.dropout_rate("embedding"), embedding_seed)
        x = x.astype(self.ops.dtype)
        updated = []
        for i, block in enumerate(self.blocks):
            # This keeps a copy for `model.inspect`, and does nothing in any other call.
            self.sow("intermediates", "block_inputs", x)
            x, key_values = self.ops.run(block, x, visible, cache and cache[i], block_seeds[i])
            updated.append(key_values)
        return self.finish(x), cache and tuple(updated)

    def embed(self, ids: Int[ArrayLike, "B T"], positions: Int[ArrayLike, "#B T"]) -> Hidden:
        """Attention cannot tell the order of tokens, so each position adds a vector of its own.

        The paper learns these vectors, where the first Transformer used sines and cosines.
        """
        return self.token_embedding(ids) + self.position_embedding(positions)

    def finish(self, x: Hidden) -> Hidden:
        """GPT-1's last block has just normalised its output. GPT-2's has not, so it does here."""
        return self.final_norm(x) if self.config.norm == "pre" else x

    def logits(self, hidden: Float[Array, "... D"]) -> Float[Array, "... V"]:
        """Each token's score as the next one. Their softmax is the model's prediction."""
        return at_least_float32(self.ops.project(hidden, self.head_weight()))

    def head_weight(self) -> Float[Array, "V D"]:
        """The paper scores a token by how well the hidden state matches that token's embedding."""
        return (self.token_embedding if self.config.tied_head else self.head).weight

    @staticmethod
    def block_cache(empty: Float[Array, "B H S K"]) -> Any:
        """What decoding keeps for each block, before there is any text."""
        return KeyValues(empty, empty)


class Block(Layer):
    """Attention lets the tokens exchange information, and the MLP then works on each alone."""

    def setup(self) -> None:
        self.attention = self.make_attention()
        self.attention_norm = LayerNorm(self.config, self.ops)
        self.mlp = self.make_mlp()
        self.mlp_norm = LayerNorm(self.config, self.ops)

    def make_attention(self) -> Attention:
        return Attention(self.config, self.ops)

    def make_mlp(self) -> MLP:
        return MLP(self.config, self.ops)

    def __call__(
        self, x: Hidden, visible: Visibility, cache: KeyValues | None, seed: Seed
    ) -> tuple[Hidden, KeyValues | None]:
        drop, rate = self.ops.dropout, self.config.dropout_rate("residual")
        weights_seed, attention_seed, mlp_seed = split_seed(seed, 3)

        # Each sublayer's output is added to its input. A sublayer therefore has to learn only a
        # correction, and gradients have a short way back to the first layers.
        if self.config.norm == "post":
            # GPT-1 normalises after each sum, as the left side of its figure 1 shows.
            y, cache = self.attention(x, visible, cache, weights_seed)
            x = self.attention_norm(x + drop(y, rate, attention_seed))
            x = self.mlp_norm(x + drop(self.mlp(x), rate, mlp_seed))
        else:
            # GPT-2 normalises only what goes into a sublayer, which makes training steadier.
            y, cache = self.attention(self.attention_norm(x), visible, cache, weights_seed)
            x = x + drop(y, rate, attention_seed)
            x = x + drop(self.mlp(self.mlp_norm(x)), rate, mlp_seed)
        return x, cache


class Attention(Layer):
    """Masked multi-head self-attention (Vaswani et al. 2017, section 3.2).

    Each token makes a query (what it looks for), a key (what it offers) and a value (what it
    passes on). It then takes an average of the values of the tokens up to itself, weighted by how
    well their keys match its query. Several heads do this side by side, each in its own way.
    """

    def setup(self) -> None:
        self.qkv = Linear(self.config, self.ops, features=3 * self.config.width)
        self.out = Linear(self.config, self.ops, features=self.config.width)

    def __call__(
        self, x: Hidden, visible: Visibility, cache: KeyValues | None, seed: Seed
    ) -> tuple[Hidden, KeyValues | None]:
        return self.mix(self.queries_keys_values(x, visible.positions), visible, cache, seed)

    def queries_keys_values(self, x: Hidden, positions: Int[ArrayLike, "#B T"]) -> QKV:
        """One projection makes all three. GPT-1 needs no `positions` here; a subclass may."""
        return self.qkv(x).reshape(*x.shape[:2], 3, self.config.heads, self.config.head_size)

    def mix(
        self, qkv: QKV, visible: Visibility, cache: KeyValues | None, seed: Seed
    ) -> tuple[Hidden, KeyValues | None]:
        if cache is None:
            y = self.ops.attend(qkv, visible, self.config.dropout_rate("attention"), seed)
        else:
            y, cache = self.ops.attend_to_cache(qkv, jnp.asarray(visible.positions), cache)
        # The heads' results are laid side by side, and one more projection mixes them.
        return self.out(y.reshape(*y.shape[:2], -1)), cache


class MLP(Layer):
    """The paper's "position-wise feed-forward network", which is four times as wide inside."""

    def setup(self) -> None:
        self.up = Linear(self.config, self.ops, features=self.config.hidden_width)
        self.gelu = GELU(self.config, self.ops)
        self.down = Linear(self.config, self.ops, features=self.config.width)

    def __call__(self, x: Hidden) -> Hidden:
        return self.down(self.gelu(self.up(x)))


class GELU(Layer):
    """A smooth form of max(x, 0). Without it, the MLP's two projections would amount to one."""

    def __call__(self, x: Float[Array, "... F"]) -> Float[Array, "... F"]:
        return self.ops.gelu(x, self.config.gelu == "tanh")


class Linear(Layer):
    """A projection and a bias. The weight is laid out as PyTorch's is, with a row for each output.

    The paper finds N(0, 0.02) enough for every first weight, since LayerNorm is used throughout.
    """

    features: int = field(kw_only=True)

    @nn.compact
    def __call__(self, x: Float[Array, "... in"]) -> Float[Array, "... out"]:
        normal = nn.initializers.normal(self.config.init_std)
        weight = self.param("weight", normal, (self.features, x.shape[-1]))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        return self.ops.project(x, weight, bias)


class Embedding(Layer):
    """A table with one learned vector in each row."""

    rows: int = field(kw_only=True)

    def setup(self) -> None:
        normal = nn.initializers.normal(self.config.init_std)
        self.weight = self.param("weight", normal, (self.rows, self.config.width))

    def __call__(self, ids: Int[ArrayLike, "..."]) -> Float[Array, "... D"]:
        return jax.tree.map(jnp.asarray, self.weight)[ids]


class LayerNorm(Layer):
    """Keeps each token's vector at a steady size (Ba et al. 2016), with a learned gain and bias."""

    @nn.compact
    def __call__(self, x: Float[Array, "... D"]) -> Float[Array, "... D"]:
        gain = self.param("weight", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return self.ops.normalize(x, gain, bias, self.config.norm_eps)


class Visibility(NamedTuple):
    """Where each token stands. The default describes rows of running text.

    To waste no padding, a row may hold several examples, and an example may have several branches
    that continue one shared context, which is branch 0. A token sees the earlier tokens of its own
    example that are in its own branch or in the shared context.
    """

    positions: Any = None  # (B, T) whole numbers, as are the other two
    example: Any = None
    branch: Any = None

    def mask(self, start: int, stop: int) -> Bool[Array, "#B T S"]:
        """What the queries from `start` to `stop` see of the keys before `stop`."""
        mask = (jnp.arange(start, stop)[:, None] >= jnp.arange(stop))[None]
        if self.example is not None:
            mask &= self.example[:, start:stop, None] == self.example[:, None, :stop]
        if self.branch is not None:
            key_branch = self.branch[:, None, :stop]
            mask &= (key_branch == 0) | (key_branch == self.branch[:, start:stop, None])
        return mask


class KeyValues(NamedTuple):
    """One block's keys and values so far. Decoding keeps them, as later tokens never alter them."""

    keys: Float[Array, "B H S K"]
    values: Float[Array, "B H S K"]


Cache = tuple[KeyValues, ...]  # one for each block


@dataclass(frozen=True)
class Operations:
    """The arithmetic, in its plainest form. fast/backend.py has a subclass that does it faster."""

    dtype: str = "float32"  # of the activations; weights are stored in float32

    def project(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        y = x @ weight.T.astype(x.dtype)
        return y if bias is None else y + bias.astype(x.dtype)

    def normalize(self, x: Array, gain: Array, bias: Array, eps: float) -> Array:
        centred = x - x.mean(-1, keepdims=True)
        variance = jnp.square(centred).mean(-1, keepdims=True)
        return centred * jax.lax.rsqrt(variance + eps) * gain + bias

    def gelu(self, x: Array, is_tanh_form: bool) -> Array:
        return jax.nn.gelu(x, approximate=is_tanh_form)

    def dropout(self, x: Array, rate: float, seed: Seed) -> Array:
        """Zeroes a random share of x in training, so that no feature relies on any other one."""
        return dropout(x, rate, seed)

    def attention_weights(
        self, q: Float[Array, "B H T K"], k: Float[Array, "B H S K"], mask: Bool[Array, "#B T S"]
    ) -> Float[Array, "B H T S"]:
        # A sum of K products is about √K in size. Dividing by that keeps the softmax soft.
        scores = at_least_float32(jnp.einsum("BHTK,BHSK->BHTS", q * q.shape[-1] ** -0.5, k))
        # A score of -inf becomes a weight of 0, so a token cannot peek at what it must predict.
        return jax.nn.softmax(jnp.where(mask[:, None], scores, -jnp.inf))

    def attend(
        self, qkv: QKV, visible: Visibility, rate: float, seed: Seed
    ) -> Float[Array, "B T H K"]:
        q, k, v = (x.swapaxes(1, 2) for x in jnp.unstack(qkv, axis=2))
        weights = self.attention_weights(q, k, visible.mask(0, qkv.shape[1]))
        return jnp.einsum("BHTS,BHSK->BTHK", self.dropout(weights, rate, seed).astype(v.dtype), v)

    def attend_to_cache(
        self, qkv: QKV, positions: Int[Array, "B T"], cache: KeyValues
    ) -> tuple[Float[Array, "B T H K"], KeyValues]:
        """Stores the new keys and values at their positions, and attends to all up to there."""
        q, k, v = jnp.unstack(qkv, axis=2)
        keys, values = self.store(cache.keys, k, positions), self.store(cache.values, v, positions)
        mask = jnp.arange(keys.shape[2]) <= positions[:, :, None]
        weights = self.attention_weights(q.swapaxes(1, 2), keys, mask).astype(v.dtype)
        y = jnp.einsum("BHTS,BHSK->BHTK", weights, values)
        return y.swapaxes(1, 2), KeyValues(keys, values)

    def store(
        self, old: Float[Array, "B H S K"], new: Float[Array, "B T H K"], at: Int[Array, "B T"]
    ) -> Float[Array, "B H S K"]:
        return old.at[jnp.arange(len(old))[:, None], :, at].set(new)

    def run(self, block: Block, *arguments: Any) -> Any:
        """Calls a block. The fast form may recompute it in the backward pass, to save memory."""
        return block(*arguments)


def at_least_float32(x: Array) -> Array:
    """Softmax and sums need more digits than bfloat16 has."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
