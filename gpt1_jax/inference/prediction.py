"""A table's scores, and a prediction for each of its rows. Predictions stream in chunks."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt1_jax.config import Task
from gpt1_jax.config.wording import counted
from gpt1_jax.data.header import Cells
from gpt1_jax.data.records import Place
from gpt1_jax.data.tables import tasks, writing
from gpt1_jax.data.tables.columns import describe_columns
from gpt1_jax.data.tables.opening import Data, is_path
from gpt1_jax.data.tables.table import ABSENT, Entry, cells_of
from gpt1_jax.data.tables.task_inputs import Tally
from gpt1_jax.errors import require
from gpt1_jax.inference import metrics
from gpt1_jax.inference.table_scorer import TableScorer

log = logging.getLogger(__name__)

CHUNK_ROWS = 2048

Prediction = dict[str, Any]
OnRows = Callable[[int, int], None]  # gets how many rows are done, and how many there are


def evaluate_table(scorer: TableScorer, data: Data, on_rows: OnRows | None) -> metrics.Report:
    reader = scorer.open(data, labelled=True)
    table = reader.whole()
    task = scorer.task_for(reader, table, labelled=True)
    rows, tally = (
        tasks.labelled_rows(task, table),
        Tally(reader.name, scorer.framing.config.context),
    )
    logits = _counting(scorer, on_rows, len(rows)).logits(task, rows, tally)
    tally.report()
    report = metrics.task_metrics(task, logits, np.array([row.label for row in rows]))
    log.info("%s", metrics.describe(report))
    if doubt := metrics.doubt(report):
        log.warning("%s", doubt)
    return report


class Predictions:
    """Reads the whole table once as it is made, so that a bad row stops it before any work."""

    def __init__(self, scorer: TableScorer, data: Data, on_rows: OnRows | None = None) -> None:
        self.reader = reader = scorer.open(data, labelled=False)
        table = reader.table(next(reader.chunks(CHUNK_ROWS), []))
        self.task = scorer.task_for(reader, table, labelled=False)
        columns = describe_columns(self.task, table, labelled=False)
        log.info("%s: %s.", reader.name, "one text a line" if reader.is_lines else columns)

        self.count = self.entries = self.longest_text = empty = 0
        self.kinds: dict[Any, set[type]] = defaultdict(set)  # by the column's name or number
        first_empty: list[Place] = []
        for chunk in reader.chunks(CHUNK_ROWS):
            table = reader.table(chunk)
            rows = tasks.unlabelled_rows(self.task, table)
            places = [at for at, row in zip(table.places, rows) if tasks.has_empty_text(row)]
            first_empty, empty = first_empty or places, empty + len(places)
            self.count, self.entries = self.count + len(rows), self.entries + len(chunk)
            self._note_cells(chunk)
        tasks.report_empty(reader.name, first_empty, empty)
        if blank := self.entries - self.count:
            log.info("No prediction is made for %s.", counted(blank, "blank row"))
        self.scorer = _counting(scorer, on_rows, self.count)

    def __iter__(self) -> Iterator[Prediction]:
        return (each for _, found in self._chunks() for each in found)

    def write(self, path: Path) -> None:
        """The table as it came, blank rows in place, with the prediction and its probability."""
        own = self.reader.columns or list(self.kinds)
        kinds: list[Any] = [
            self.kinds[key] for key in (range(len(own)) if self.reader.columns else own)
        ]
        if (schema := self.reader.arrow_schema) and schema.names == own and "questions" not in own:
            kinds = list(schema.types)
        added = {"prediction": {str}, "probability": {float}}
        if self.task.is_regression:
            added = {"prediction": {float}}
        names = [*own, *writing.distinct([*own, *added])[len(own) :]]
        outline = writing.Outline(names, [*kinds, *added.values()], self.entries, self.longest_text)

        def with_predictions(chunk: list[Entry], found: list[Prediction]) -> Iterator[Cells]:
            in_order = iter(found)
            for _, row in chunk:
                if row is None:
                    yield [None] * len(names)
                    continue
                each = next(in_order)
                share = [each["probabilities"][each["prediction"]]] if len(added) > 1 else []
                yield [*cells_of(row, own), each["prediction"], *share]

        writing.write_table(path, outline, ([*with_predictions(*x)] for x in self._chunks()))

    def _chunks(self) -> Iterator[tuple[list[Entry], list[Prediction]]]:
        tally, done = Tally(self.reader.name, self.scorer.framing.config.context), 0
        for chunk in self.reader.chunks(CHUNK_ROWS):
            table = self.reader.table(chunk)
            rows = tasks.unlabelled_rows(self.task, table)
            logits = self.scorer.logits(self.task, rows, tally)
            yield (
                chunk,
                [
                    _whence(place, number) | _prediction(self.task, row, scores)
                    for number, (place, row, scores) in enumerate(
                        zip(table.places, rows, logits), done + 1
                    )
                ],
            )
            done += len(rows)
        tally.report()

    def _note_cells(self, chunk: list[Entry]) -> None:
        for _, row in chunk:
            for key, cell in row.items() if isinstance(row, dict) else enumerate(row or ()):
                kinds = self.kinds[key]
                if cell is not None and cell is not ABSENT:
                    kinds.add(str if isinstance(cell, int) and abs(cell) >= 2**63 else type(cell))
                if isinstance(cell, str):
                    self.longest_text = max(self.longest_text, len(cell))


def require_other_file(data: Data, out: Path) -> None:
    writing.require_writable(out)
    source = Path(data).expanduser() if is_path(data) else None
    require(
        not (source and source.exists() and out.exists() and source.samefile(out)),
        f"--out is the table that is being read, {out}. Choose another name.",
    )


def _whence(place: Place, number: int) -> dict[str, Any]:
    """Where a table has no lines, its rows are counted instead. A folder's rows name their file."""
    if isinstance(place, int):
        return {"line": place}
    return {"line": number} | ({} if place.startswith("row ") else {"file": place})


def _prediction(task: Task, row: tasks.TableRow, logits: NDArray) -> Prediction:
    if task.is_regression:
        return {"prediction": logits[0].item()}
    names, shares = tasks.label_names(task, row), np.exp(metrics.log_softmax(logits))
    by_name = dict.fromkeys(names, 0.0)
    for name, share in zip(names, shares.tolist()):  # two choices may read the same
        by_name[name] += share
    return {"prediction": names[shares.argmax()], "probabilities": by_name}


def _counting(scorer: TableScorer, on_rows: OnRows | None, total: int) -> TableScorer:
    done = 0

    def add(count: int) -> None:
        nonlocal done
        done += count
        if on_rows:
            on_rows(done, total)

    return replace(scorer, evaluator=replace(scorer.evaluator, on_items=add))
