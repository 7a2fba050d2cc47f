"""A task's scores, from its logits and labels, with what a reader needs to judge them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt1_jax.config import Task

DRAWS = 2000  # of plausible confusion matrices, for an interval

Report = dict[str, Any]


def log_softmax(logits: NDArray) -> NDArray:
    logits = logits.astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def task_metrics(task: Task, logits: NDArray, labels: NDArray) -> Report:
    """`metric` names the headline figure. `interval` (95%) and `baseline` refer to that."""
    if task.is_regression:
        report = _of_scores(task, logits[:, 0].astype(np.float64), labels)
    else:
        report = _of_classes(task, logits, labels.astype(int))
    return report | {"metric": task.metric, "examples": len(labels)}


def describe(report: Report) -> str:
    """The report as a few lines to read."""
    metric, (low, high) = report["metric"], report["interval"]
    of_class = f" of {report['f1_class']!r}" if metric == "f1" and report["f1_class"] else ""
    lines = [
        f"{metric}{of_class} {report[metric]:.3f} on {report['examples']:,} rows (95% interval "
        f"{low:.3f} to {high:.3f}). Always answering {_answer(report)} gives "
        f"{report['baseline'][metric]:.3f}."
    ]
    if "classes" in report:
        lines.append("  precision  recall   count  class")
        lines += [
            f"  {row['precision']:9.3f}  {row['recall']:6.3f}  {row['count']:6,}  {name}"
            for name, row in report["classes"].items()
        ]
    return "\n".join(lines)


def doubt(report: Report) -> str:
    """Why the model may be of no use, if there is reason to think so."""
    metric, baseline = report["metric"], report["baseline"][report["metric"]]
    classes = report.get("classes", {})
    never = [name for name, row in classes.items() if row["count"] and not row["predicted"]]
    missed = f" It never predicts {', '.join(map(repr, never[:5]))}." if never else ""
    if report[metric] <= baseline + 1e-9:
        return f"This model does no better than always answering {_answer(report)}.{missed}"
    if report["interval"][0] <= baseline:
        return f"These rows do not show that it beats always answering {_answer(report)}.{missed}"
    if report["interval"][0] <= report.get("chance", baseline):
        return f"These rows do not show that it beats guessing ({report['chance']:.3f}).{missed}"
    return missed.strip()


def _answer(report: Report) -> str:
    answer = report["baseline"]["answer"]
    return (
        repr(answer)
        if "classes" in report
        else f"{answer:.3g}"
        if "pearson" in report
        else f"choice {answer}"
    )


def _of_scores(task: Task, scores: NDArray, labels: NDArray) -> Report:
    from scipy import stats  # slow to import, and few tasks need it

    varies = np.ptp(scores) and np.ptp(labels)
    report = {
        "loss": float(np.mean((scores - labels) ** 2)),
        "pearson": float(stats.pearsonr(scores, labels)[0]) if varies else 0.0,
        "spearman": float(stats.spearmanr(scores, labels)[0]) if varies else 0.0,
    }
    # A correlation's inverse tanh is nearly normal, with a spread that depends only on the count.
    centre = math.atanh(np.clip(report[task.metric], -0.999999, 0.999999))
    spread = math.sqrt((1.06 if task.metric == "spearman" else 1) / max(len(labels) - 3, 1e-9))
    interval = [math.tanh(centre + z * spread) for z in (-1.96, 1.96)]
    return report | {
        "interval": interval,
        "baseline": {"answer": labels.mean().item(), task.metric: 0.0},
    }


def _of_classes(task: Task, logits: NDArray, labels: NDArray) -> Report:
    count = logits.shape[1]
    confusion = np.zeros((count, count), int)
    np.add.at(confusion, (labels, logits.argmax(-1)), 1)
    hits, true, predicted = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
    names = SCORES if task.classes else ["accuracy"]
    report: Report = {"loss": float(-log_softmax(logits)[np.arange(len(labels)), labels].mean())}
    report |= {name: float(SCORES[name](hits, true, predicted)) for name in names}
    report["interval"] = _interval(SCORES[task.metric], confusion)

    commonest = int(true.argmax())
    always = np.arange(count) == commonest
    answer = task.classes[commonest] if task.classes else commonest + 1
    report["baseline"] = {"answer": answer} | {
        name: float(SCORES[name](true * always, true, len(labels) * always)) for name in names
    }
    # Guessing can beat that, in F1: by another constant answer, or at random in these proportions.
    guesses = np.vstack([np.eye(count), predicted / len(labels)])
    guessed = SCORES[task.metric](guesses * true, true + 0 * guesses, guesses * len(labels))
    report["chance"] = float(guessed.max())
    if task.classes:
        report["f1_class"] = task.classes[1] if count == 2 else None
        columns = {
            "precision": hits / np.maximum(predicted, 1),
            "recall": hits / np.maximum(true, 1),
            "f1": _f1_by_class(hits, true, predicted),
            "count": true,
            "predicted": predicted,
        }
        report["classes"] = {
            name: {key: column[n].item() for key, column in columns.items()}
            for n, name in enumerate(task.classes)
        }
        table = [dict(zip(task.classes, row)) for row in confusion.tolist()]
        report["confusion"] = dict(zip(task.classes, table))  # by true, then predicted, label
    return report


def _interval(score: Callable, confusion: NDArray) -> list[float]:
    """A Bayesian bootstrap: the score over many random weightings of the rows.

    Half a right row and half a wrong one are added, so that a perfect score on few rows still has
    a width. For accuracy, this is Jeffreys' interval.
    """
    seen = np.flatnonzero(confusion.sum(1))
    counts = confusion.astype(float)
    for shift in 0, 1:
        counts[seen, (seen + shift) % len(counts)] += 0.5 / len(seen)
    rows, columns = np.nonzero(counts)
    draws = min(DRAWS, 10**7 // len(rows) + 100)
    weights = np.random.default_rng(0).gamma(counts[rows, columns], size=(draws, len(rows)))

    def summed(by: NDArray, weights: NDArray) -> NDArray:
        return np.array([np.bincount(by, each, len(counts)) for each in weights])

    scores = score(
        summed(rows, weights * (rows == columns)), summed(rows, weights), summed(columns, weights)
    )
    plain = score(confusion.diagonal(), confusion.sum(1), confusion.sum(0))
    low, high = np.quantile(scores, [0.025, 0.975])
    return [float(min(low, plain)), float(max(high, plain))]


# Each score is a function of three counts for each class: its right predictions, its rows, and
# its predictions.


def _accuracy(hits: NDArray, true: NDArray, predicted: NDArray) -> NDArray:
    return hits.sum(-1) / true.sum(-1)


def _f1_by_class(hits: NDArray, true: NDArray, predicted: NDArray) -> NDArray:
    return 2 * hits / np.maximum(true + predicted, 1e-30)


def _macro_f1(hits: NDArray, true: NDArray, predicted: NDArray) -> NDArray:
    return _f1_by_class(hits, true, predicted).sum(-1) / (true + predicted > 0).sum(-1)


def _f1(hits: NDArray, true: NDArray, predicted: NDArray) -> NDArray:
    """With two classes, the F1 of the second, such as "yes". With more, the mean of their F1s."""
    if hits.shape[-1] == 2:
        return _f1_by_class(hits, true, predicted)[..., 1]
    return _macro_f1(hits, true, predicted)


def _matthews(hits: NDArray, true: NDArray, predicted: NDArray) -> NDArray:
    hits, true, predicted = (x / true.sum(-1, keepdims=True) for x in (hits, true, predicted))
    spread = (1 - (true**2).sum(-1)) * (1 - (predicted**2).sum(-1))
    gain = hits.sum(-1) - (true * predicted).sum(-1)
    return np.where(spread > 1e-14, gain / np.maximum(spread, 1e-14) ** 0.5, 0)


SCORES = {"accuracy": _accuracy, "f1": _f1, "macro_f1": _macro_f1, "matthews": _matthews}
