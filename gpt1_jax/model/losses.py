"""What training minimises: the paper's equation 1 in pretraining, and equation 5 in fine-tuning."""

from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gpt1_jax.config import Task
from gpt1_jax.data.batch import Batch, Labels
from gpt1_jax.model.dropout import Seed, split_seed
from gpt1_jax.model.fast import cross_entropy as fast
from gpt1_jax.model.functions import forward, to_logits
from gpt1_jax.model.gpt import GPT, Hidden, Visibility
from gpt1_jax.model.heads import gather, task_logits


@dataclass(frozen=True)
class Objective:
    """The loss of a batch: the language-model loss alone, or added to a task's loss."""

    network: GPT
    task: Task | None = None
    lm_weight: float = 0.5
    head_dropout: float = 0.1

    def __call__(
        self, params: dict, batch: Batch, seed: Seed = None, totals: Array | None = None
    ) -> Float[Array, ""]:
        """If `batch` is one slice of a step, pass the step's `totals` and add up the losses."""
        network, task = self.network, self.task
        totals = total_weights(batch) if totals is None else totals
        network_seed, head_seed = split_seed(seed, 2)
        hidden = hidden_states(network, params, batch, network_seed)
        if task is None or not task.has_head:
            return lm_loss(network, params, hidden, batch) / totals[0]

        assert batch.labels is not None
        extract, rate = batch.labels.extract, self.head_dropout
        logits = task_logits(network.config, task, params, hidden, extract, rate, head_seed)
        loss = task_loss(task, logits, batch.labels) / totals[1]
        # The paper goes on predicting tokens while it fine-tunes, and finds that this helps the
        # model to generalise and to converge (section 3.2).
        if self.lm_weight:
            loss += self.lm_weight * lm_loss(network, params, hidden, batch) / totals[0]
        return loss


def total_weights(batch: Batch) -> Float[Array, "2"]:
    """The summed weights of the targets and of the labels. Dividing by them gives the means."""
    return jnp.array([batch.weight.sum(), batch.labels.weight.sum() if batch.labels else 0])


def hidden_states(network: GPT, params: dict, batch: Batch, seed: Seed = None) -> Hidden:
    chex.assert_equal_shape([batch.ids, batch.target, batch.weight])
    visible = Visibility(batch.positions, batch.example, batch.branch)
    return forward(network, params, batch.ids, visible, seed=seed)[0]


def lm_loss(network: GPT, params: dict, hidden: Hidden, batch: Batch) -> Float[Array, ""]:
    """How surprised the model is by the tokens that really came next, in nats."""
    if fast.can_fuse(network):
        return fast.fused_loss(network, params, gather(hidden, batch.source), batch)
    return -jnp.sum(batch.weight * target_log_probs(network, params, hidden, batch))


def target_log_probs(
    network: GPT, params: dict, hidden: Hidden, batch: Batch
) -> Float[Array, "B T"]:
    """The log-probability of every target, whatever its weight."""

    def of_stretch(hidden: Hidden, target: Int[Array, "B T"]) -> Float[Array, "B T"]:
        return log_probs_of(to_logits(network, params, hidden), target)

    return fast.in_chunks(network, of_stretch, gather(hidden, batch.source), batch.target)


def task_loss(task: Task, logits: Float[Array, "B E outputs"], labels: Labels) -> Float[Array, ""]:
    """Squared error for a score, and the same surprise as above for a class or a choice."""
    if task.is_regression:
        losses = jnp.square(logits[..., 0] - labels.value)
    else:
        losses = -log_probs_of(logits, labels.value.astype(jnp.int32))
    return jnp.sum(losses * labels.weight)


def log_probs_of(logits: Float[Array, "... V"], target: Int[Array, "..."]) -> Float[Array, "..."]:
    """The logarithm of the softmax, at the targets alone."""
    chosen = jnp.take_along_axis(logits, target[..., None], axis=-1)[..., 0]
    return chosen - jax.nn.logsumexp(logits, axis=-1)
