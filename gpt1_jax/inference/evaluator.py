"""Runs a network over a whole data set: for validation, scoring and prediction alike."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, pairwise
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from gpt1_jax.config import Task
from gpt1_jax.data.batch import Batch
from gpt1_jax.data.batching import Slicing, batches_in_order
from gpt1_jax.data.datasets import Dataset, Examples, RowItems
from gpt1_jax.model import heads, losses
from gpt1_jax.model.fast.backend import QUICK_COMPILATION
from gpt1_jax.model.gpt import GPT


def _one_device() -> Slicing:
    return Slicing() if jax.default_backend() == "cpu" else Slicing(slice_tokens=8192)


@dataclass(frozen=True)
class Evaluator:
    network: GPT
    params: dict
    slicing: Slicing = field(default_factory=_one_device)
    # To and from the devices. Training passes its own, which spread rows over all of them.
    place: Callable[[Batch], Batch] = jax.device_put
    fetch: Callable[[Any], NDArray] = np.asarray
    on_items: Callable[[int], None] | None = None  # is told how many each batch has finished

    def total_loss(self, dataset: Dataset) -> tuple[float, int]:
        """The summed loss, and the number of tokens that it is over."""
        loss, tokens = 0.0, 0
        for _, batch, log_probs in self._run(dataset, _token_log_probs):
            loss -= float(log_probs[batch.weight > 0].sum(dtype=np.float64))
            tokens += int(np.count_nonzero(batch.weight))
        return loss, tokens

    def branch_log_probs(self, dataset: Examples) -> list[list[float]]:
        """For each example, the log-probability of each branch given the context."""
        results: list[list[float]] = [[] for _ in range(len(dataset))]
        for rows, _, log_probs in self._run(dataset, _token_log_probs):
            for row, values in zip(rows, log_probs):
                for item in row:  # triples lie in the order of examples and their branches
                    for branch in dataset.examples[item].branches:
                        results[item].append(float(values[: len(branch)].sum(dtype=np.float64)))
                        values = values[len(branch) :]
        return results

    def task_logits(self, task: Task, dataset: Examples) -> NDArray:
        """A row for each example. Choices that an example lacks have no probability."""
        outputs = dataset.branches if task.shape == "multiple_choice" else task.outputs
        results = np.empty((len(dataset), outputs), np.float32)
        for rows, _, logits in self._run(dataset, _task_logits, task):
            for row, values in zip(rows, logits):
                results[list(row)] = values[: len(row)]
        return results

    def summed_states(self, dataset: Examples, first: int) -> NDArray:
        """For each example, the sum of its last hidden states from position `first` on."""
        results = np.empty((len(dataset), self.network.config.width), np.float32)
        for rows, batch, hidden in self._run(dataset, _hidden_states):
            counted = np.where(np.asarray(batch.positions) >= first, np.asarray(batch.example), 0)
            for row, example, states in zip(rows, counted, hidden.astype(np.float32)):
                results[list(row)] = (example == np.arange(1, len(row) + 1)[:, None]) @ states
        return results

    def _run(
        self, dataset: Dataset, function: Callable, *static: Task
    ) -> Iterator[tuple[list[RowItems], Batch, NDArray]]:
        """Each batch is started before the last one's result is read, so the device never waits."""
        started = (
            (rows, batch, function(self.network, *static, self.params, self.place(batch)))
            for rows, batch in batches_in_order(dataset, self.slicing)
        )
        for this, _ in pairwise(chain(started, [None])):
            assert this
            rows, batch, result = this
            yield rows, batch, self.fetch(result)
            if self.on_items:
                self.on_items(sum(map(len, rows)))


@partial(jax.jit, static_argnums=0, compiler_options=QUICK_COMPILATION)
def _token_log_probs(network: GPT, params: dict, batch: Batch) -> jax.Array:
    hidden = losses.hidden_states(network, params, batch)
    return losses.target_log_probs(network, params, hidden, batch)


@partial(jax.jit, static_argnums=(0, 1), compiler_options=QUICK_COMPILATION)
def _task_logits(network: GPT, task: Task, params: dict, batch: Batch) -> jax.Array:
    assert batch.labels
    hidden = losses.hidden_states(network, params, batch)
    return heads.task_logits(network.config, task, params, hidden, batch.labels.extract)


_hidden_states = jax.jit(losses.hidden_states, static_argnums=0, compiler_options=QUICK_COMPILATION)
