"""The one batch form, for pretraining, fine-tuning and scoring."""

from collections.abc import Callable
from typing import Any, NamedTuple

Rows = Any  # NumPy on the host, JAX inside a step; the first axis is always the row


class Labels(NamedTuple):
    """A task's side of a batch: up to E examples in a row, with up to C branches each."""

    extract: Rows  # (B, E, C) where in the row each branch ends; -1 if there is no such branch
    value: Rows  # (B, E) the class, the right choice or the score
    weight: Rows  # (B, E) an example's weight, usually 1; 0 for an empty place


class Batch(NamedTuple):
    """Rows of tokens, and (source, target, weight) triples for the language-model loss.

    The hidden state at `source` predicts `target`. A weight of 0 ignores the target. In rows of
    running text, each position is its own source, and the optional fields are None.
    """

    ids: Rows  # (B, T), as are the next six
    target: Rows
    weight: Rows
    source: Rows | None = None
    positions: Rows | None = None
    example: Rows | None = None  # from 1 in each row; 0 is padding
    branch: Rows | None = None  # from 1 in each example; 0 is its shared context
    labels: Labels | None = None

    def map(self, function: Callable[[Rows], Rows]) -> "Batch":
        """Applies `function` to every array, as `jax.tree.map` would, without loading JAX."""
        labels = Labels(*map(function, self.labels)) if self.labels else None
        fields = [None if field is None else function(field) for field in self[:-1]]
        return Batch(*fields, labels)  # type: ignore[arg-type, call-arg]
