"""Rows of growing token sequences over one KV cache: prefill, decode, and overflow."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import NDArray

from gpt1_jax.config import ModelConfig
from gpt1_jax.data.batching import round_up
from gpt1_jax.inference.prompts import Framing
from gpt1_jax.inference.sampling import Logits, Sampler
from gpt1_jax.model.fast.backend import LOOPS_IN_GRAPH, QUICK_COMPILATION
from gpt1_jax.model.functions import forward, to_logits
from gpt1_jax.model.gpt import GPT, Cache, Visibility
from gpt1_jax.runtime import host_memory

MOST_STEPS = 128  # in one call to the device
FEWEST_SLOTS, SHORTEST_PREFILL = 128, 16
MOST_CACHE_BYTES = 2_500_000_000


def cache_slots(config: ModelConfig, tokens: int) -> int:
    return min(config.context, round_up(max(FEWEST_SLOTS, tokens - 1), bits=2))


def rows_that_fit(network: GPT, config: ModelConfig, tokens: int) -> int:
    """How many texts of this length may be decoded together. A cache is at times held twice."""
    empty = np.zeros((1, config.heads, cache_slots(config, tokens), config.head_size), np.float32)
    row_bytes = config.layers * sum(x.nbytes for x in jax.tree.leaves(_block_cache(network, empty)))
    return max(1, min(MOST_CACHE_BYTES, host_memory() // 6) // row_bytes)


def _block_cache(network: GPT, empty: Any) -> Any:
    return getattr(network, "block_cache", GPT.block_cache)(empty)


class Cursor(NamedTuple):
    """Each row's newest token, which is not in the cache yet."""

    token: Int[Array, " B"]
    position: Int[Array, " B"]
    seen: Bool[Array, "B V"]


class Decoder:
    cache: Cache

    def __init__(
        self,
        network: GPT,
        params: dict,
        prompts: Sequence[Sequence[int]],
        new_tokens: int,
        framing: Framing,
    ) -> None:
        self.network, self.params = network, params
        self._banned = {x: jax.device_put(framing.banned(may_end=x)) for x in (True, False)}
        self.allow_end(True)
        self.context = framing.config.context
        self.slots = cache_slots(framing.config, max(map(len, prompts)) + new_tokens)
        self.windows = [list(prompt) for prompt in prompts]  # the tokens that each row sees
        self.seen = np.zeros((len(prompts), len(self.banned)), bool)
        for row, prompt in enumerate(prompts):
            self.seen[row, prompt] = True
        self._prefill()

    def allow_end(self, is_allowed: bool) -> None:
        self.banned = self._banned[is_allowed]

    def sample(self, sampler: Sampler, uniforms: Float[NDArray, "steps B"], end_id: int) -> NDArray:
        """Append a token for each uniform draw, or fewer if the cache fills or all rows end."""
        cursor = self._cursor()
        room = self.slots - max(map(len, self.windows)) + 1
        count = min(len(uniforms), room, MOST_STEPS)
        padded = np.pad(uniforms[:count], [(0, MOST_STEPS - count), (0, 0)])
        program = sampling_program(getattr(self.network.ops, "loops_in_graph", False))
        self.cache, tokens, done = program(
            self.network,
            self.params,
            self.cache,
            cursor,
            self.banned,
            sampler,
            padded,
            count,
            end_id,
        )
        tokens = np.asarray(tokens)[: int(done)].T
        self.append(tokens)
        return tokens

    def log_probs(self, sampler: Sampler) -> Float[NDArray, "B V"]:
        """The log-probabilities of each row's next token. The caller then appends its choice."""
        cursor = self._cursor()
        self.cache, log_probs = _log_probs(
            self.network, self.params, self.cache, cursor, self.banned, sampler
        )
        return np.asarray(log_probs)

    def append(self, tokens: Int[NDArray, "B steps"]) -> None:
        np.put_along_axis(self.seen, tokens, True, axis=1)
        for window, new in zip(self.windows, tokens.tolist()):
            window += new

    def reorder(self, parents: Int[NDArray, " B"]) -> None:
        self.windows = [self.windows[parent].copy() for parent in parents]
        self.seen = self.seen[parents]
        self.cache = _take_rows(self.cache, parents)

    def _cursor(self) -> Cursor:
        if max(map(len, self.windows)) > self.context:
            # Positions are learned, so the cache cannot slide. Start again from the last half.
            half = max(1, self.context // 2)
            self.windows = [w[-half:] if len(w) > self.context else w for w in self.windows]
            self._prefill()
        newest = np.array([(window[-1], len(window) - 1) for window in self.windows], np.int32)
        return Cursor(*newest.T, self.seen)  # type: ignore[arg-type, call-arg]

    def _prefill(self) -> None:
        """Fills the cache with the keys and values of each row's text so far, in one pass.

        Padding leaves wrong keys in the later slots. They do no harm, because each is overwritten
        before any query can see it.
        """
        longest = max(SHORTEST_PREFILL, max(map(len, self.windows)) - 1)
        length = min(self.slots, round_up(longest, bits=1 if longest <= 256 else 3))
        ids = np.zeros((len(self.windows), length), np.int32)
        for row, window in zip(ids, self.windows):
            row[: len(window) - 1] = window[:-1]
        self.cache = _prefill(self.network, self.params, ids, self.slots)


@partial(jax.jit, static_argnums=(0, 3), compiler_options=QUICK_COMPILATION)
def _prefill(network: GPT, params: dict, ids: Int[Array, "B T"], slots: int) -> Cache:
    config = network.config
    empty = jnp.zeros((len(ids), config.heads, ids.shape[1], config.head_size), network.ops.dtype)
    visible = Visibility(jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape))
    cache = (_block_cache(network, empty),) * config.layers
    _, cache = forward(network, params, ids, visible, cache)
    spare = [(0, 0), (0, 0), (0, slots - ids.shape[1]), (0, 0)]
    return jax.tree.map(lambda buffer: jnp.pad(buffer, spare), cache)


def _next_logits(network: GPT, params: dict, cache: Cache, cursor: Cursor) -> tuple[Cache, Logits]:
    visible = Visibility(cursor.position[:, None])
    hidden, cache = forward(network, params, cursor.token[:, None], visible, cache)
    return cache, to_logits(network, params, hidden[:, 0])


@lru_cache
def sampling_program(loops_in_graph: bool) -> Any:
    options = QUICK_COMPILATION | (LOOPS_IN_GRAPH if loops_in_graph else {})
    return jax.jit(_sample, static_argnums=0, donate_argnums=2, compiler_options=options)


def _sample(
    network: GPT,
    params: dict,
    cache: Cache,
    cursor: Cursor,
    banned: Bool[Array, " V"],
    sampler: Sampler,
    uniforms: Float[Array, "steps B"],
    count: int,
    end_id: int,
) -> tuple[Cache, Int[Array, "steps B"], int]:
    def unfinished(carry: tuple) -> Array:
        _, _, tokens, step = carry
        return (step < count) & ~(tokens == end_id).any(axis=0).all()

    def advance(carry: tuple) -> tuple:
        cache, cursor, tokens, step = carry
        cache, logits = _next_logits(network, params, cache, cursor)
        logits = jnp.where(banned, -jnp.inf, sampler.penalize(logits, cursor.seen))
        token = sampler.choose(logits, uniforms[step]).astype(jnp.int32)
        seen = cursor.seen.at[jnp.arange(len(token)), token].set(True)
        return cache, Cursor(token, cursor.position + 1, seen), tokens.at[step].set(token), step + 1

    unwritten = jnp.full(uniforms.shape, -2, jnp.int32)  # no id, nor the -1 of "no end token"
    cache, _, tokens, done = jax.lax.while_loop(unfinished, advance, (cache, cursor, unwritten, 0))
    return cache, tokens, done


@partial(jax.jit, static_argnums=0, donate_argnums=2, compiler_options=QUICK_COMPILATION)
def _log_probs(
    network: GPT, params: dict, cache: Cache, cursor: Cursor, banned: Array, sampler: Sampler
) -> tuple[Cache, Logits]:
    cache, logits = _next_logits(network, params, cache, cursor)
    log_probs = sampler.penalize(jax.nn.log_softmax(logits), cursor.seen)
    return cache, jnp.where(banned, -jnp.inf, log_probs)


@jax.jit
def _take_rows(cache: Cache, rows: Int[Array, " B"]) -> Cache:
    return jax.tree.map(lambda buffer: buffer[rows], cache)
