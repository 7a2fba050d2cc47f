"""One optimizer step, as a pure function. parallel.py wraps it in jit or pmap."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from gpt1_jax.config import dotted, nested
from gpt1_jax.config.parameters import is_frozen
from gpt1_jax.data.batch import Batch
from gpt1_jax.model.dropout import derive_seed
from gpt1_jax.model.losses import Objective, total_weights
from gpt1_jax.training.loss_scale import LossScale


class TrainState(NamedTuple):
    step: Array  # steps taken so far
    seed: Array
    params: dict
    opt_state: optax.OptState
    loss_scale: LossScale | None = None  # only for a network that computes in float16


class StepMetrics(NamedTuple):
    loss: Array
    grad_norm: Array  # before clipping; in float16, not finite if the step was skipped


def init_state(
    params: dict, optimizer: optax.GradientTransformation, seed: int = 0, freeze: Sequence[str] = ()
) -> TrainState:
    opt_state = optimizer.init(_trainable(params, freeze))
    return TrainState(jnp.int32(0), jnp.uint32(seed), params, opt_state)


def train_step(
    state: TrainState,
    slices: Batch,
    *,
    objective: Objective,
    optimizer: optax.GradientTransformation,
    freeze: Sequence[str] = (),
    axis_name: str | None = None,
) -> tuple[TrainState, StepMetrics]:
    """`slices` is a batch with a leading accumulation axis. Under pmap, name the device axis."""
    chex.assert_rank(slices.ids, 3)
    # Dropout follows from the seed and the step, so a resumed run draws the very same masks.
    seed = derive_seed(state.seed, state.step)
    # Every slice divides by the whole step's weights, so that unequal slices add up exactly.
    totals = total_weights(slices)
    if axis_name:
        seed = derive_seed(seed, jax.lax.axis_index(axis_name))
        totals = jax.lax.psum(totals, axis_name)
    if state.loss_scale:  # dividing by less makes the loss, and so its gradients, larger
        totals /= state.loss_scale.factor
    # Only these get gradients and an optimizer's state. The frozen rest are constants.
    trained = _trainable(state.params, freeze)

    def slice_loss(trained: dict, index: Array | int) -> Array:
        batch = jax.tree.map(lambda rows: rows[index], slices)
        return objective(_merged(state.params, trained), batch, derive_seed(seed, index), totals)

    # A batch that is too large for memory is taken in slices, and their gradients are added up.
    slice_gradients = partial(jax.value_and_grad(slice_loss), trained)
    if len(slices.ids) == 1:
        loss, grads = slice_gradients(0)
    else:
        loss, grads = jax.lax.fori_loop(
            0,
            len(slices.ids),
            lambda index, so_far: jax.tree.map(jnp.add, so_far, slice_gradients(index)),
            (jnp.zeros(()), optax.tree.zeros_like(trained)),
        )
    if axis_name:  # each device has seen only its own rows
        loss, grads = jax.lax.psum((loss, grads), axis_name)
    if state.loss_scale:
        loss, grads = optax.tree.scale(1 / state.loss_scale.factor, (loss, grads))

    updates, opt_state = optimizer.update(grads, state.opt_state, trained)
    updated, norm = optax.apply_updates(trained, updates), optax.tree.norm(grads)
    after = state._replace(step=state.step + 1)
    if state.loss_scale:
        is_finite, before = jnp.isfinite(norm), (trained, state.opt_state)
        updated, opt_state = optax.tree.where(is_finite, (updated, opt_state), before)
        after = after._replace(loss_scale=state.loss_scale.after_step(is_finite))
    params = _merged(state.params, updated)  # type: ignore[arg-type]
    return after._replace(params=params, opt_state=opt_state), StepMetrics(loss, norm)


def _trainable(params: dict, freeze: Sequence[str]) -> dict:
    return nested({name: x for name, x in dotted(params).items() if not is_frozen(name, freeze)})


def _merged(params: dict, trained: dict) -> dict:
    return nested(dotted(params) | dotted(trained))
