"""A table's rows as examples: texts, choices, and a class, a score or an answer."""

import ast
import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from gpt1_jax.config import Task, TaskConfig
from gpt1_jax.config.schema import TaskShape
from gpt1_jax.config.wording import counted
from gpt1_jax.data.records import Place, describe_place
from gpt1_jax.data.tables import columns, labels, pairs
from gpt1_jax.data.tables.known_tasks import known_task, usual_answers
from gpt1_jax.data.tables.labels import Names
from gpt1_jax.data.tables.opening import Data, open_table
from gpt1_jax.data.tables.table import ABSENT, Table, TableReader, as_text
from gpt1_jax.errors import UserError, require

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class TableRow:
    texts: tuple[str, ...]  # two for entailment and similarity, else one
    choices: tuple[str, ...]
    label: int | float | None  # a class's index, the right choice's index, or a score
    keys: tuple[str, ...] = ()  # what the row itself calls its choices, if it does
    response: str = ""  # in completion, which has no label


def open_for(
    data: Data, names: Task | TaskConfig, encoding: str | None, lines_unless: Names | None = None
) -> TableReader:
    likely = columns.likely_names([*names.text, *names.choices, names.label or ""])
    return open_table(data, encoding, likely, any(map(str.isdecimal, names.text)), lines_unless)


def read_training_table(
    config: TaskConfig, encoding: str | None = None, data: Data = None
) -> tuple[Task, list[TableRow]]:
    """The task that `config.train` sets, and its rows. `data` in memory takes that file's place."""
    require(config.train, "Name the training table with --train.")
    known_task(config.name)  # so that a slip there is named before a large file is read
    table = open_for(config.train if data is None else data, config, encoding).whole()
    table = as_read_by(known_task(config.name).shape, table, labelled=True)
    task = describe_table(config, table, labelled=True)
    return task, labelled_rows(task, table)


def read_table_for(task: Task, data: Data, encoding: str | None = None) -> list[TableRow]:
    """The rows of another labelled table, for a task that is known already."""
    table = as_read_by(task.shape, open_for(data, task, encoding).whole(), labelled=True)
    return labelled_rows(columns.adapt_columns(task, table, labelled=True), table)


def as_read_by(shape: TaskShape, table: Table, labelled: bool) -> Table:
    return pairs.with_conversations(table, labelled) if shape == "completion" else table


def describe_table(config: TaskConfig, table: Table, *, labelled: bool) -> Task:
    """The task that a table implies, for a model that has none stored."""
    known = known_task(config.name)
    layout = columns.choose_columns(table, config, known, labelled)
    task = Task(
        known.shape, layout.text, layout.choices, layout.label, (), known.metric or "accuracy"
    )
    is_choice = task.shape == "multiple_choice"
    require(not (is_choice and config.regression), "multiple_choice takes no --task.regression.")
    if not task.has_head:
        unused = config.regression or config.balance or config.metric not in (None, "loss")
        require(not unused, "completion takes no task.regression, task.balance or task.metric.")
        return task
    if not labelled:
        return replace(task, answers=known.answers or "text")
    undecided = {"-", "-1"} if known.layouts else {"-"}
    table = table.keeping(_with_text(table, task))
    table = table.keeping(_decided(table, task, undecided))
    found = labels.read_labels(table, task)
    if is_choice and columns.keys_column(table, task.choices):
        task = replace(task, answers="A")  # for later tables whose rows name no keys
    elif is_choice:
        usual = known.answers or usual_answers(task.choices, task.text)
        style = labels.answer_style(table, task, found, _choices(table, task), usual)
        task = replace(task, answers=style)
    elif not labels.is_regression(table, found, config, known):
        task = replace(task, classes=labels.find_classes(table, task, found))
    metrics: Any = ["pearson", "spearman"] if task.is_regression else ["accuracy"]
    metrics += ["f1", "macro_f1", "matthews"] if task.classes else []
    metric: Any = config.metric or (known.metric if known.metric in metrics else metrics[0])
    require(
        metric in metrics,
        f"task.metric {metric} does not suit these labels. "
        f"Choose from {', '.join(metrics)}, or change --task.regression.",
    )
    return replace(task, metric=metric)


def labelled_rows(task: Task, table: Table) -> list[TableRow]:
    """Rows with no text and pairs with no agreed label are left out, and counted."""
    log.info("%s: %s.", table.name, columns.describe_columns(task, table, labelled=True))
    table = _reported(table, _with_text(table, task), "with no text")
    if not task.has_head:
        index = columns.column_index(table, task.label, "--label")
        for n, row in enumerate(table.rows):
            require(
                not isinstance(row[index], list), f"{table.where(n)} has a list for a response."
            )
        answered = [n for n, response in enumerate(table.strings(index)) if response.strip()]
        require(answered, f"{table.name} has no responses in {task.label!r}.")
        table = _reported(table, answered, "with no response")
        both = zip(unlabelled_rows(task, table), table.strings(index))
        return [replace(row, response=response.strip()) for row, response in both]
    undecided = {"-", "-1"} - set(task.classes)
    table = _reported(table, _decided(table, task, undecided), "with no agreed label")
    rows, found = unlabelled_rows(task, table), labels.read_labels(table, task)
    report_empty(
        table.name, [place for place, row in zip(table.places, rows) if has_empty_text(row)]
    )
    targets: Sequence[float]
    if task.is_regression:
        targets = labels.read_scores(table, found)
    else:
        targets = labels.label_indices(table, found, [label_names(task, row) for row in rows])
    return [
        TableRow(row.texts, row.choices, target, row.keys) for row, target in zip(rows, targets)
    ]


def unlabelled_rows(task: Task, table: Table) -> list[TableRow]:
    """One for every row of the table."""
    keys: list[Names] = [()] * len(table.rows)
    if name := columns.keys_column(table, task.choices):
        index = columns.column_index(table, name, "--choices")
        keys = [tuple(_as_list(row[index])) for row in table.rows]
    cells = zip(_texts(table, task), _choices(table, task), keys)
    return [TableRow(texts, choices, None, keys) for texts, choices, keys in cells]


def label_names(task: Task, row: TableRow) -> Names:
    """What the user's table calls the classes, or this row's choices."""
    return task.classes or row.keys or labels.answer_names(task.answers, row.choices)


def has_empty_text(row: TableRow) -> bool:
    return not all(map(str.strip, row.texts))


def report_empty(name: object, places: Sequence[Place], count: int = 0) -> None:
    if places:
        rows, first = counted(count or len(places), "row"), describe_place(name, places[0])
        log.warning("Kept %s with an empty text; the first: %s.", rows, first)


def _with_text(table: Table, task: Task) -> list[int]:
    """A row with a label and no text at all may be a spreadsheet's totals."""
    texts = enumerate(_texts(table, task))
    kept = [n for n, cells in texts if task.choices or "".join(cells).strip()]
    require(kept, f"{table.name} has no text in {task.text[0]!r}. Choose another with --text.")
    return kept


def _decided(table: Table, task: Task, marks: set[str]) -> list[int]:
    """SNLI and MNLI mark the pairs on which annotators disagreed, and nobody scores those."""
    found = (
        labels.read_labels(table, task) if task.shape == "entailment" else [""] * len(table.rows)
    )
    marks = set() if "+" in found else marks
    kept = [n for n, label in enumerate(found) if label not in marks]
    require(kept, f"{table.name} has no labels, only {found[0]!r}. It suits gpt1 predict.")
    return kept


def _reported(table: Table, kept: list[int], reason: str) -> Table:
    if left_out := sorted(set(range(len(table.rows))) - set(kept)):
        rows = counted(len(left_out), "row")
        log.warning("Left out %s %s; the first: %s.", rows, reason, table.where(left_out[0]))
    return table.keeping(kept)


def _texts(table: Table, task: Task) -> list[tuple[str, ...]]:
    is_pair = task.shape in ("entailment", "similarity")
    require(
        len(task.text) == 2 or not is_pair,
        f"{task.shape} needs two --text columns, not {len(task.text)}.",
    )
    indices = [columns.column_index(table, name, "--text") for name in task.text]
    for n, row in enumerate(table.rows):
        for name, index in zip(task.text, indices):
            is_lacking = row[index] is ABSENT and table.columns[index] != str(index + 1)
            if is_lacking or isinstance(row[index], list | bytes):
                raise UserError(f"{table.where(n)} has no text in {name!r}. Mend or remove it.")
    texts = zip(*map(table.strings, indices))
    if not task.has_head:
        return [(pairs.JOINER.join(filter(None, map(str.strip, cells))),) for cells in texts]
    return list(texts) if is_pair else [(" ".join(filter(None, cells)),) for cells in texts]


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
    """Empty unless the cell is a list of plain values, so that no object is taken for a text."""
    if isinstance(cell, str):  # CSV holds a list as JSON, or as Python prints it
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError):
                cell = parse(cell.strip())
                break
    is_plain = isinstance(cell, list) and not any(isinstance(x, list | dict | tuple) for x in cell)
    return list(map(as_text, cell)) if is_plain else []
