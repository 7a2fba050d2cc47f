"""The head that fine-tuning adds to the network (the paper's equation 3 and figure 1)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gpt1_jax.config import ModelConfig, Task
from gpt1_jax.model.dropout import Seed, dropout
from gpt1_jax.model.gpt import Hidden, Linear, at_least_float32


def task_head(config: ModelConfig, task: Task) -> Linear:
    """One linear layer, with an output for each class, or one output for a score."""
    return Linear(config, features=task.outputs)


def task_logits(
    config: ModelConfig,
    task: Task,
    params: dict,
    hidden: Hidden,
    extract: Int[Array, "B E C"],
    rate: float = 0.0,
    seed: Seed = None,
) -> Float[Array, "B E outputs"]:
    """Every sequence ends in the extract token, whose hidden state has seen all of it."""
    present = extract >= 0
    states = at_least_float32(gather(hidden, extract.reshape(len(extract), -1)))
    states = states.reshape(*extract.shape, -1) * present[..., None]
    # An example's choices share one dropout mask, so that chance favours none of them.
    states *= dropout(jnp.ones_like(states[:, :, :1]), rate, seed)
    head = task_head(config, task).bind({"params": params["task_head"]})
    if task.shape == "multiple_choice":
        # Each choice gets one score, and the softmax then runs across the choices.
        return jnp.where(present, head(states)[..., 0], -1e30)
    # Similarity reads its two texts in both orders and adds the results. Other tasks have one.
    return head(states.sum(axis=2))


def gather(hidden: Hidden, places: Int[Array, "B N"] | None) -> Float[Array, "B N D"]:
    """The hidden states at these places of each row, or at all places."""
    return hidden if places is None else jax.vmap(lambda row, at: row[at])(hidden, places)
