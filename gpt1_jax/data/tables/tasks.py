"""A table's rows as examples: texts, choices, and a class, a score or an answer."""

import ast
import json
import logging
import math
import re
import unicodedata
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from gpt1_jax.config import Task, TaskConfig
from gpt1_jax.config.wording import counted
from gpt1_jax.data.delimited import NUMBER
from gpt1_jax.data.tables import columns
from gpt1_jax.data.tables.known_tasks import KnownTask, known_task
from gpt1_jax.data.tables.table import Table, read_table
from gpt1_jax.errors import UserError, require

log = logging.getLogger(__name__)

MISSING_LABELS = {"", "nan", "null", "n/a", "#n/a", "#value!", "#ref!", "#div/0!"}
ANSWER_STYLES = {"0": "counted from 0", "1": "counted from 1", "A": "letters", "text": "texts"}


@dataclass(frozen=True, slots=True)
class TableRow:
    texts: tuple[str, ...]  # two for entailment and similarity, else one
    choices: tuple[str, ...]
    label: int | float | None  # a class's index, the right choice's index, or a score


def read_training_table(
    config: TaskConfig, encoding: str | None = None
) -> tuple[Task, list[TableRow]]:
    """The task that `config.train` sets, and its rows."""
    if not config.train:
        raise UserError("Name the training table with --train.")
    task, table = _describe(config, config.train, True, encoding)
    return task, _rows(task, table, labelled=True)


def describe_table(
    config: TaskConfig, path: str, *, labelled: bool, encoding: str | None = None
) -> Task:
    """The task that a table implies, for a model that has none stored."""
    return _describe(config, path, labelled, encoding)[0]


def read_table_for(
    task: Task, path: str, *, labelled: bool, encoding: str | None = None
) -> list[TableRow]:
    """The rows of a table to validate on, or with `labelled=False` to predict for."""
    table = _open(path, task, encoding)
    task = columns.adapt_columns(task, table, labelled)
    if labelled and task.shape == "entailment":
        table = _without_undecided(table, task, {"-", "-1"} - set(task.classes))
    return _rows(task, table, labelled)


def label_name(task: Task, row: TableRow, index: int) -> str:
    """What the user's table calls class or choice `index`."""
    if task.shape != "multiple_choice":
        return task.classes[index]
    return _answer_names(task.answers, row.choices)[index]


def _open(path: str, names: Task | TaskConfig, encoding: str | None) -> Table:
    likely = columns.likely_names([*names.text, *names.choices, names.label or ""])
    numbered = any(map(str.isdecimal, names.text))
    return read_table(Path(path).expanduser(), encoding, likely, numbered)


def _describe(
    config: TaskConfig, path: str, labelled: bool, encoding: str | None
) -> tuple[Task, Table]:
    known = known_task(config.name)
    table = _open(path, config, encoding)
    layout = columns.choose_columns(table, config, known, labelled)
    task = Task(
        known.shape, layout.text, layout.choices, layout.label, (), known.metric or "accuracy"
    )
    is_choice = task.shape == "multiple_choice"
    require(not (is_choice and config.regression), "multiple_choice takes no --task.regression.")
    if not labelled:
        return replace(task, answers=known.answers or "text"), table
    if task.shape == "entailment":
        table = _without_undecided(table, task, {"-", "-1"} if known.layouts else {"-"})
    labels = _labels(table, task)
    if is_choice:
        task = replace(task, answers=_answer_style(table, task, labels, known.answers))
    elif not _is_regression(table, labels, config, known):
        task = replace(task, classes=_classes(table, task, labels))
    metrics: Any = ["pearson", "spearman"] if task.is_regression else ["accuracy", "f1", "matthews"]
    metric: Any = config.metric or (known.metric if known.metric in metrics else metrics[0])
    require(
        metric in metrics,
        f"task.metric {metric} does not suit {'scores' if task.is_regression else 'classes'}. "
        f"Choose from {', '.join(metrics)}, or change --task.regression.",
    )
    return replace(task, metric=metric), table


def _rows(task: Task, table: Table, labelled: bool) -> list[TableRow]:
    texts, choices = _texts(table, task), _choices(table, task)
    if not labelled:
        return [TableRow(*cells, None) for cells in zip(texts, choices)]
    labels = _labels(table, task)
    for n, cells in enumerate(texts):
        if not (choices[n] or "".join(cells).strip()):  # a spreadsheet's row of totals, perhaps
            raise UserError(f"{table.where(n)} has a label but no text. Mend or remove it.")
    if task.is_regression:
        return [TableRow(*cells) for cells in zip(texts, choices, _scores(table, labels))]
    targets = _indices(table, task, labels, choices)
    return [TableRow(*cells) for cells in zip(texts, choices, targets)]


def _texts(table: Table, task: Task) -> list[tuple[str, ...]]:
    is_pair = task.shape in ("entailment", "similarity")
    require(
        len(task.text) == 2 or not is_pair,
        f"{task.shape} needs two --text columns, not {len(task.text)}.",
    )
    indices = [columns.column_index(table, name, "--text") for name in task.text]
    for n, row in enumerate(table.rows):
        for name, index in zip(task.text, indices):
            if row[index] is None or isinstance(row[index], list | dict):
                raise UserError(f"{table.where(n)} has no text in {name!r}. Mend or remove it.")
    texts = list(zip(*map(table.strings, indices)))
    if not is_pair:
        texts = [(" ".join(filter(None, cells)),) for cells in texts]
    if empty := [n for n, cells in enumerate(texts) if not all(map(str.strip, cells))]:
        rows = counted(len(empty), "row")
        log.warning("Kept %s with an empty text; the first: %s.", rows, table.where(empty[0]))
    return texts


def _choices(table: Table, task: Task) -> list[tuple[str, ...]]:
    if task.shape != "multiple_choice":
        return [()] * len(table.rows)
    indices = [columns.column_index(table, name, "--choices") for name in task.choices]
    if len(indices) == 1:
        rows = [_as_list(row[indices[0]]) for row in table.rows]
    else:
        rows = [list(cells) for cells in zip(*map(table.strings, indices))]
    for n, cells in enumerate(rows):
        while len(indices) > 1 and cells and not cells[-1].strip():
            cells.pop()
        if len(cells) < 2 or (len(indices) > 1 and not all(map(str.strip, cells))):
            raise UserError(
                f"{table.where(n)} needs two or more choices, with no gap between them, in "
                f'{", ".join(task.choices)}. --choices takes several columns, or one of ["lists"].'
            )
    return [tuple(cells) for cells in rows]


def _as_list(cell: Any) -> list[str]:
    if isinstance(cell, str):  # CSV holds a list as JSON, or as Python prints it
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError):
                cell = parse(cell.strip())
                break
    return ["" if item is None else str(item) for item in cell] if isinstance(cell, list) else []


@lru_cache(maxsize=4096)
def _label_key(label: str) -> str:
    """What two spellings of one label share: "Yes" and "yes ", 1 and 1.0, 0,5 and 0.5."""
    key = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    if not NUMBER.fullmatch(key):
        return key.removesuffix(".")
    key = key.replace(",", ".")
    # Not through float() as a rule: the codes "01" and "1", or "2.1" and "2.10", are distinct.
    return re.sub(r"\.0*$", "", str(float(key)) if re.search("e[-+]", key) else key)


def _labels(table: Table, task: Task) -> list[str]:
    index = columns.column_index(table, task.label, "--label")
    require(
        all(index != columns.column_index(table, name, "--text") for name in task.text),
        f"{task.label!r} cannot be both --text and --label.",
    )
    labels = [label.strip() for label in table.strings(index)]
    for n, label in enumerate(labels):
        if label.casefold() in MISSING_LABELS or isinstance(table.rows[n][index], list | dict):
            raise UserError(
                f"{table.where(n)} has no label: {task.label!r} holds {label[:40]!r}. "
                "Give the row one label, or remove it."
            )
    return labels


def _without_undecided(table: Table, task: Task, marks: set[str]) -> Table:
    """SNLI and MNLI mark the pairs on which annotators disagreed, and nobody scores those."""
    labels = _labels(table, task)
    kept = [n for n, label in enumerate(labels) if label not in marks]
    if len(kept) == len(labels) or "+" in labels:
        return table
    require(kept, f"{table.path} has no labels, only {labels[0]!r}. It suits gpt1 predict.")
    left_out = counted(len(labels) - len(kept), "row")
    log.warning("%s: left out %s with no agreed label.", table.path, left_out)
    return replace(
        table, rows=[table.rows[n] for n in kept], places=[table.places[n] for n in kept]
    )


def _is_regression(table: Table, labels: list[str], config: TaskConfig, known: KnownTask) -> bool:
    if config.regression is not None:
        return config.regression
    keys = {_label_key(label) for label in set(labels)}
    fractions = sorted(key for key in keys if "." in key and NUMBER.fullmatch(key))
    if fractions and known.shape != "similarity" and all(map(NUMBER.fullmatch, keys)):
        raise UserError(
            f"{table.path} has labels such as {fractions[0]}. Give --task.regression true if they "
            "are scores, or false if they name classes."
        )
    return known.shape == "similarity" and (bool(fractions) or known.metric == "pearson")


def _scores(table: Table, labels: list[str]) -> list[float]:
    commas = [label for label in labels if "," in label]
    if commas and all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", label) for label in commas):
        raise UserError(
            f"{table.where(labels.index(commas[0]))}: the comma in {commas[0]} may mark decimals "
            "or thousands. Write scores with a decimal point and no thousands mark."
        )
    scores = [float(x.replace(",", ".")) if NUMBER.fullmatch(x) else math.nan for x in labels]
    for n, score in enumerate(scores):
        if not math.isfinite(score):
            raise UserError(f"{table.where(n)}: the score {labels[n]!r} is not a number like 3.5.")
    return scores


def _classes(table: Table, task: Task, labels: list[str]) -> tuple[str, ...]:
    """Each class in its commonest spelling. Sorted, so that the rows' order does not matter."""
    names: dict[str, str] = {}
    for label, _ in sorted(Counter(labels).items(), key=lambda item: (-item[1], item[0])):
        key = _label_key(label)
        names.setdefault(key, key if NUMBER.fullmatch(key) else label)
    require(
        len(names) > 1,
        f"Every row of {table.path} has the label {labels[0]!r} in {task.label!r}. "
        "Add rows of another class, or choose another column with --label.",
    )
    counts = Counter(map(_label_key, labels))
    if len(labels) >= 10 and (
        lone := [n for n, x in enumerate(labels) if counts[_label_key(x)] == 1]
    ):
        classes = counted(len(lone), "class has", "classes have")
        first = f"{labels[lone[0]][:40]!r} at {table.where(lone[0])}"
        log.warning("%s one row only, such as %s. A slip?", classes, first)
    order = sorted(names, key=lambda key: (float(key) if NUMBER.fullmatch(key) else math.inf, key))
    return tuple(names[key] for key in order)


def _answer_names(style: str, choices: tuple[str, ...]) -> tuple[str, ...]:
    if style == "text":
        return choices
    if style == "A":
        return tuple(ascii_uppercase[n] if n < 26 else str(n + 1) for n in range(len(choices)))
    return tuple(str(n + int(style)) for n in range(len(choices)))


def _answer_index(label: str, style: str, choices: tuple[str, ...]) -> int | None:
    names = _answer_names(style, choices)
    if label in names:  # choices may differ in letter case alone
        return names.index(label)
    keys, key = [_label_key(name) for name in names], _label_key(label)
    return keys.index(key) if key in keys else None


def _answer_style(table: Table, task: Task, labels: list[str], usual: str | None) -> str:
    """The one way of reading the answers that fits every row."""
    rows = list(zip(labels, _choices(table, task)))
    readings = {}
    for style in sorted(ANSWER_STYLES, key=lambda style: style != usual):
        readings[style] = [_answer_index(label, style, choices) for label, choices in rows]
    # If none fits, the nearest is the one whose error names the row at fault.
    best = min(readings, key=lambda style: readings[style].count(None))
    for style, reading in readings.items():
        require(
            best == usual or None in reading or reading == readings[best],
            f"The answers in {table.path} may be {ANSWER_STYLES[best]} or {ANSWER_STYLES[style]}: "
            f"every row fits both. Write {task.label!r} as letters (A, B, ...).",
        )
    return best


def _indices(
    table: Table, task: Task, labels: list[str], choices: list[tuple[str, ...]]
) -> list[int]:
    classes = {_label_key(name): n for n, name in enumerate(task.classes)}
    indices = []
    for n, label in enumerate(labels):
        if classes:
            index = classes.get(_label_key(label))
        else:
            index = _answer_index(label, task.answers, choices[n])
        if index is None:
            names = task.classes or _answer_names(task.answers, choices[n])
            raise UserError(
                f"{table.where(n)}: the label {label!r} is none of "
                f"{', '.join(map(repr, names[:20]))}. Correct it, or remove the row."
            )
        indices.append(index)
    return indices
