"""AdamW or Muon, behind clipping and a warm-up-then-decay schedule."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gpt1_jax.config import OptimConfig, dotted, nested
from gpt1_jax.config.parameters import is_block_matrix, is_decayed
from gpt1_jax.training.muon import scale_by_muon


class Length(NamedTuple):
    """A run's length in steps. Passed to a compiled step, it can change with no new compilation."""

    warmup: Any
    total: Any


def make_schedule(config: OptimConfig, steps: int | Length) -> optax.Schedule:
    """The rate at each step, as a share of the peak. No step has a rate of 0."""
    warmup, total = steps if isinstance(steps, Length) else (config.warmup_steps(steps), steps)
    if config.schedule == "cosine":
        decay = optax.cosine_decay_schedule(1.0, 1, config.final_lr_fraction)
    else:
        decay = optax.linear_schedule(1.0, config.final_lr_fraction, 1)

    def schedule(step: Any) -> jax.Array:
        step = jnp.asarray(step, float)
        done = (step - warmup) / (total - warmup)
        decayed = decay(jnp.maximum(done - config.hold, 0) / (1 - config.hold))
        return jnp.where(step < warmup, (step + 1) / (warmup + 1), decayed)

    return schedule


def make_optimizer(
    config: OptimConfig, steps: int | Length, dtype: str | None = None
) -> optax.GradientTransformation:
    """Muon's matmuls are done in `dtype`, if one is given."""
    schedule = make_schedule(config, steps)
    optimizer: optax.GradientTransformation = optax.adamw(
        lambda step: config.lr * schedule(step),
        config.beta1,
        config.beta2,
        config.eps,
        weight_decay=config.weight_decay,
        mask=lambda params: jax.tree.map(lambda leaf: is_decayed(leaf.shape), params),
    )
    if config.name == "muon":
        muon = optax.chain(
            scale_by_muon(config.muon_momentum, config.muon_steps, dtype),
            optax.add_decayed_weights(config.weight_decay),
            optax.scale_by_learning_rate(lambda step: config.muon_lr * schedule(step)),
        )
        optimizer = optax.partition({"muon": muon, "adamw": optimizer}, _optimizer_names)
    clip = optax.clip_by_global_norm(config.clip) if config.clip else optax.identity()
    return optax.chain(clip, optimizer)


def _optimizer_names(params: dict) -> dict:
    return nested(
        {
            name: "muon" if is_block_matrix(name, leaf.shape) else "adamw"
            for name, leaf in dotted(params).items()
        }
    )
