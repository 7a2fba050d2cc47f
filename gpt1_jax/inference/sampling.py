"""From logits to the next token. Settings are traced values, so new ones compile nothing."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from gpt1_jax.config.inference import Sampling

Logits = Float[Array, "B V"]


class Sampler(NamedTuple):
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float

    @classmethod
    def of(cls, options: Sampling) -> "Sampler":
        kinds = cls.__annotations__  # 1 and 1.0 would compile apart
        return cls(**{name: kind(getattr(options, name)) for name, kind in kinds.items()})

    def penalize(self, logits: Logits, seen: Bool[Array, "B V"]) -> Logits:
        penalty = self.repetition_penalty
        return jnp.where(seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)

    def odds(self, logits: Logits) -> Float[Array, "B V"]:
        """Each token's probability relative to the likeliest's, or 0 if it is cut."""
        # Subtracting first keeps the tiniest temperature from overflowing.
        below_best = logits - logits.max(-1, keepdims=True)
        odds = jnp.exp(below_best / jnp.clip(self.temperature, 1e-30, 1e30))
        odds = jax.lax.cond(
            self.top_k > 0,
            lambda: _keep_likeliest(odds, jnp.ones_like(odds), self.top_k),
            lambda: odds,
        )
        mass = self.top_p * odds.sum(-1)
        odds = jax.lax.cond(self.top_p < 1, lambda: _keep_likeliest(odds, odds, mass), lambda: odds)
        return jnp.where(odds >= self.min_p, odds, 0)

    def choose(self, logits: Logits, uniform: Float[Array, " B"]) -> Int[Array, " B"]:
        def draw() -> Array:
            odds = self.odds(logits)
            running = jnp.cumsum(odds, axis=-1)
            # Rounding in the running sum must not let a cut token through.
            is_past = (running > uniform[:, None] * running[:, -1:]) & (odds > 0)
            return _first(is_past | (odds == 1) & ~is_past.any(-1, keepdims=True))

        return jax.lax.cond(
            self.temperature > 0, draw, lambda: _first(logits == logits.max(-1, keepdims=True))
        )


def _first(flags: Bool[Array, "B V"]) -> Int[Array, " B"]:
    """The index of each row's first true flag. argmax would give the same, but is slow on a CPU."""
    return jnp.where(flags, jnp.arange(flags.shape[-1]), flags.shape[-1] - 1).min(-1)


def _keep_likeliest(odds: Array, amounts: Array, needed: Array | int) -> Array:
    """Keep the fewest likeliest tokens whose `amounts` add up to `needed`.

    Sorting the vocabulary would take longer than the network. Floats in [0, 1] are ordered as
    their 30 bits are, so the threshold is found exactly, a digit at a time.
    """
    bits = jax.lax.bitcast_convert_type(odds.astype(jnp.float32), jnp.int32)

    def search(digit_bits: int) -> Array:
        def add_digit(index: Array, threshold: Array) -> Array:
            digits = jnp.arange(1, 2**digit_bits) << (30 - digit_bits * (index + 1))
            higher = threshold | digits.astype(jnp.int32)[:, None]
            enough = jnp.where(bits >= higher[..., None], amounts, 0).sum(-1) >= needed
            return jnp.where(enough, higher, threshold).max(0)

        return jax.lax.fori_loop(0, 30 // digit_bits, add_digit, jnp.zeros(len(odds), jnp.int32))

    # A CPU pays for every comparison, and a GPU for every round.
    threshold = jax.lax.platform_dependent(cpu=lambda: search(1), default=lambda: search(5))
    return jnp.where(bits >= threshold[:, None], odds, 0)
