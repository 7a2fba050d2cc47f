"""A task's metrics, from its logits and labels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt1_jax.config import Task


def log_softmax(logits: NDArray) -> NDArray:
    logits = logits.astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def task_metrics(task: Task, logits: NDArray, labels: NDArray) -> dict[str, Any]:
    if task.is_regression:
        scores = logits[:, 0].astype(np.float64)
        return {
            "loss": float(np.mean((scores - labels) ** 2)),
            "pearson": _correlation(scores, labels),
            "spearman": _correlation(_ranks(scores), _ranks(labels)),
        }
    labels, predicted = labels.astype(int), logits.argmax(-1)
    metrics: dict[str, Any] = {
        "loss": float(-log_softmax(logits)[np.arange(len(labels)), labels].mean()),
        "accuracy": float(np.mean(predicted == labels)),
    }
    if task.classes:
        confusion = np.zeros((len(task.classes),) * 2, int)
        np.add.at(confusion, (labels, predicted), 1)
        table = [dict(zip(task.classes, row)) for row in confusion.tolist()]
        metrics |= {"f1": _f1(confusion), "matthews": _matthews(confusion)}
        metrics["confusion"] = dict(zip(task.classes, table))  # by true, then predicted, label
    return metrics


def _f1(confusion: NDArray) -> float:
    """With two classes, the F1 of the second, such as "yes". With more, the mean of their F1s."""
    met = confusion.sum(0) + confusion.sum(1)
    by_class = 2 * confusion.diagonal() / np.maximum(met, 1)
    return float(by_class[1] if len(confusion) == 2 else by_class[met > 0].mean())


def _matthews(confusion: NDArray) -> float:
    shares = confusion / confusion.sum()
    true, predicted = shares.sum(1), shares.sum(0)
    spread = (1 - true @ true) * (1 - predicted @ predicted)
    return float((shares.trace() - true @ predicted) / spread**0.5) if spread > 1e-14 else 0.0


def _correlation(a: NDArray, b: NDArray) -> float:
    return float(np.corrcoef(a, b)[0, 1]) if np.ptp(a) and np.ptp(b) else 0.0


def _ranks(values: NDArray) -> NDArray:
    """Each value's place in sorted order. Equal values share the mean of their places."""
    _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[group]
