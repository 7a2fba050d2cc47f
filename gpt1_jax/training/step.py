"""One optimizer step, as a pure function. parallel.py wraps it in jit or pmap."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from gpt1_jax.batch import Batch
from gpt1_jax.model.dropout import derive_seed
from gpt1_jax.model.losses import Objective, total_weights


class TrainState(NamedTuple):
    step: Array  # steps taken so far
    seed: Array
    params: dict
    opt_state: optax.OptState


class StepMetrics(NamedTuple):
    loss: Array
    grad_norm: Array  # before clipping


def init_state(params: dict, optimizer: optax.GradientTransformation, seed: int = 0) -> TrainState:
    return TrainState(jnp.int32(0), jnp.uint32(seed), params, optimizer.init(params))


def train_step(
    state: TrainState,
    slices: Batch,
    *,
    objective: Objective,
    optimizer: optax.GradientTransformation,
    axis_name: str | None = None,
) -> tuple[TrainState, StepMetrics]:
    """`slices` is a batch with a leading accumulation axis. Under pmap, name the device axis."""
    chex.assert_rank(slices.ids, 3)
    seed = derive_seed(state.seed, state.step)
    # Every slice divides by the whole step's weights, so unequal slices add up exactly.
    totals = total_weights(slices)
    if axis_name:
        seed = derive_seed(seed, jax.lax.axis_index(axis_name))
        totals = jax.lax.psum(totals, axis_name)

    def slice_gradients(index: Array | int) -> tuple[Array, dict]:
        batch = jax.tree.map(lambda rows: rows[index], slices)
        return jax.value_and_grad(objective)(state.params, batch, derive_seed(seed, index), totals)

    if len(slices.ids) == 1:
        loss, grads = slice_gradients(0)
    else:
        loss, grads = jax.lax.fori_loop(
            0,
            len(slices.ids),
            lambda index, so_far: jax.tree.map(jnp.add, so_far, slice_gradients(index)),
            (jnp.zeros(()), optax.tree.zeros_like(state.params)),
        )
    if axis_name:
        loss, grads = jax.lax.psum((loss, grads), axis_name)

    updates, opt_state = optimizer.update(grads, state.opt_state, state.params)
    params: dict = optax.apply_updates(state.params, updates)  # type: ignore[assignment]
    metrics = StepMetrics(loss, optax.tree.norm(grads))
    return TrainState(state.step + 1, state.seed, params, opt_state), metrics
