"""Predictions and metrics for a table: from a fine-tuned head, or zero-shot as in the paper."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt1_jax.config import Task, TaskConfig
from gpt1_jax.config.inference import TableOptions
from gpt1_jax.data.datasets import Example, Examples
from gpt1_jax.data.tables import task_inputs
from gpt1_jax.data.tables.known_tasks import known_task
from gpt1_jax.data.tables.tasks import TableRow, describe_table, label_name, read_table_for
from gpt1_jax.errors import require
from gpt1_jax.inference.evaluator import Evaluator
from gpt1_jax.inference.metrics import log_softmax, task_metrics
from gpt1_jax.inference.prompts import Framing

SENTIMENT_WORDS, SENTIMENT_SUFFIX = ("0=negative", "1=positive"), "very"  # the paper's, for SST-2


@dataclass(frozen=True)
class ScoredTable:
    """A table's rows, and the model's logits for each."""

    task: Task
    rows: list[TableRow]
    logits: NDArray

    def metrics(self) -> dict[str, Any]:
        labels = np.array([row.label for row in self.rows])
        return task_metrics(self.task, self.logits, labels) | {"examples": len(self.rows)}

    def predictions(self) -> list[dict[str, Any]]:
        if self.task.is_regression:
            return [{"prediction": score} for score in self.logits[:, 0].tolist()]
        results = []
        for row, shares in zip(self.rows, np.exp(log_softmax(self.logits))):
            count = len(self.task.classes or row.choices)
            names = [label_name(self.task, row, index) for index in range(count)]
            by_name = dict.fromkeys(names, 0.0)
            for name, share in zip(names, shares.tolist()):  # two choices may read the same
                by_name[name] += share
            results.append({"prediction": names[shares.argmax()], "probabilities": by_name})
        return results


def score_table(
    evaluator: Evaluator,
    framing: Framing,
    task: Task | None,
    path: str,
    options: TableOptions,
    labelled: bool,
) -> ScoredTable:
    if task is None:
        return _zero_shot(evaluator, framing, path, options, labelled)
    require(
        not (options.label_words or options.suffix)
        and (not options.task or known_task(options.task).shape == task.shape),
        f"This model is fine-tuned for {task.shape}. Leave out --task and the zero-shot options.",
    )
    require(task.choices or not options.choices, f"{task.shape} has no use for --choices.")
    require(labelled or not options.label, "This model predicts without --label. Leave it out.")
    columns = {name: getattr(options, name) for name in ("text", "choices", "label")}
    task = replace(task, **{name: value for name, value in columns.items() if value})
    rows = read_table_for(task, path, labelled=labelled, encoding=options.encoding)
    context = framing.config.context
    examples = task_inputs.task_examples(rows, task.shape, framing.tokenizer, context, path)
    dataset = Examples(examples, is_task=True, fit_shapes=False)
    return ScoredTable(task, rows, evaluator.task_logits(task, dataset))


def _zero_shot(
    evaluator: Evaluator, framing: Framing, path: str, options: TableOptions, labelled: bool
) -> ScoredTable:
    """A choice scores its mean log-probability, and a class that of its label word."""
    require(options.task, "This model is not fine-tuned. To use it zero-shot, give --task.")
    config = TaskConfig(
        options.task, text=options.text, choices=options.choices, label=options.label
    )
    is_choice = known_task(options.task).shape == "multiple_choice"
    task = describe_table(config, path, labelled=labelled and is_choice, encoding=options.encoding)
    words, suffix = options.label_words, options.suffix
    require(not (is_choice and words), "multiple_choice has no use for --label_words.")
    if not is_choice:
        require(
            task.shape == "classification",
            f"Zero-shot scoring does not cover {task.shape}. Run gpt1 finetune first.",
        )
        if not words and known_task(options.task) == known_task("sst2"):
            words, suffix = SENTIMENT_WORDS, suffix or SENTIMENT_SUFFIX
        require(len(words) > 1, "Give each class a word, as in --label_words 0=bad 1=good.")
        task = replace(task, classes=tuple(word.partition("=")[0] for word in words))
        if labelled:
            described = describe_table(config, path, labelled=True, encoding=options.encoding)
            task = replace(described, classes=task.classes)
        words = tuple(word.rpartition("=")[2] for word in words)
    rows = read_table_for(task, path, labelled=labelled, encoding=options.encoding)

    texts = [f"{row.texts[0].strip()}{_spaced(suffix)}" for row in rows]
    cells = [[text, *map(_spaced, row.choices or words)] for text, row in zip(texts, rows)]
    examples = Examples(_continuations(cells, framing, path), fit_shapes=False)
    logits = np.full((len(rows), examples.branches), -1e30)
    for index, scores in enumerate(evaluator.branch_log_probs(examples)):
        lengths = [len(branch) if is_choice else 1 for branch in examples.examples[index].branches]
        logits[index, : len(scores)] = np.divide(scores, lengths)
    return ScoredTable(task, rows, logits)


def _continuations(cells: Sequence[Sequence[str]], framing: Framing, path: str) -> list[Example]:
    examples, cut_rows = [], 0
    for number, parts in enumerate(task_inputs.encode_rows(cells, framing.tokenizer, path), 1):
        require(all(map(len, parts)), f"Example {number} of {path} has an empty text or choice.")
        room = framing.config.context - len(framing.prefix)
        kept = text, *choices = task_inputs.fit_choices(parts[0], parts[1:], room)
        cut_rows += sum(map(len, kept)) < sum(map(len, parts))
        examples.append(Example(np.append(framing.prefix, text).astype(np.int32), tuple(choices)))
    task_inputs.report_cut(cut_rows, path, framing.config.context)
    return examples


def _spaced(text: str) -> str:
    """Puts a space before a word, but none before a Chinese character."""
    text = text.strip()
    return f" {text}" if text and text[0] < "\u2e80" else text
