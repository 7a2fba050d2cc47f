"""A table's scores, and a prediction for each of its rows. Predictions stream in chunks."""

import logging
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt1_jax.config import Task
from gpt1_jax.config.wording import counted
from gpt1_jax.data.datasets import Examples
from gpt1_jax.data.header import Cells
from gpt1_jax.data.records import Place, describe_place
from gpt1_jax.data.tables import tasks, writing
from gpt1_jax.data.tables.columns import describe_columns
from gpt1_jax.data.tables.opening import Data, is_path, open_table
from gpt1_jax.data.tables.table import ABSENT, Entry, cells_of
from gpt1_jax.data.tables.task_inputs import Tally, task_examples
from gpt1_jax.errors import UserError, require
from gpt1_jax.inference import metrics
from gpt1_jax.inference.scoring import perplexity
from gpt1_jax.inference.table_scorer import TableScorer

log = logging.getLogger(__name__)

CHUNK_ROWS = 2048
HALF_CHARACTER = re.compile("[\ud800-\udfff]")

Prediction = dict[str, Any]
OnRows = Callable[[int, int], None]  # gets how many rows are done, and how many there are


def evaluate_table(scorer: TableScorer, data: Data, on_rows: OnRows | None) -> metrics.Report:
    reader = scorer.open(data, labelled=True)
    table = scorer.table(reader, list(reader.entries()), labelled=True)
    task = scorer.task_for(reader, table, labelled=True)
    rows, tally = (
        tasks.labelled_rows(task, table),
        Tally(reader.name, scorer.framing.config.context),
    )
    if not task.has_head:
        return _evaluate_responses(scorer, rows, tally, on_rows)
    logits = _counting(scorer, on_rows, len(rows)).logits(task, rows, tally)
    tally.report()
    report = metrics.task_metrics(task, logits, np.array([row.label for row in rows]))
    log.info("%s", metrics.describe(report))
    if doubt := metrics.doubt(report):
        log.warning("%s", doubt)
    return report


def _evaluate_responses(
    scorer: TableScorer, rows: list[tasks.TableRow], tally: Tally, on_rows: OnRows | None
) -> metrics.Report:
    """Responses are compared as tokens, since GPT-1's tokenizer keeps no letter case."""
    tokenizer = scorer.framing.tokenizer
    examples = task_examples(rows, "completion", tokenizer, tally)
    loss, tokens = scorer.evaluator.total_loss(Examples(examples, fit_shapes=False))
    tally.report()
    made = _counting(scorer, on_rows, len(rows)).responses(rows, Tally(tally.name))
    ours, theirs = (tokenizer.encode_each(x) for x in (made, [row.response for row in rows]))
    return {
        "loss": loss / tokens,
        "perplexity": perplexity(loss / tokens),
        "exact_match": float(np.mean(list(map(np.array_equal, ours, theirs)))),
        "tokens": tokens,
        "examples": len(rows),
    }


class Predictions:
    """Reads the whole table once as it is made, so that a bad row stops it before any work."""

    def __init__(self, scorer: TableScorer, data: Data, on_rows: OnRows | None = None) -> None:
        self.reader = reader = scorer.open(data, labelled=False)
        table = scorer.table(reader, next(reader.chunks(CHUNK_ROWS), []), labelled=False)
        self.task = scorer.task_for(reader, table, labelled=False)
        columns = describe_columns(self.task, table, labelled=False)
        log.info("%s: %s.", reader.name, "one text a line" if reader.is_lines else columns)

        self.count = self.entries = self.longest_text = empty = 0
        self.kinds: dict[Any, set[type]] = defaultdict(set)  # by the column's name or number
        first_empty: list[Place] = []
        for chunk in reader.chunks(CHUNK_ROWS):
            table = scorer.table(reader, chunk, labelled=False)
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
        if self.task.is_regression or not self.task.has_head:
            added = {"prediction": {float if self.task.has_head else str}}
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
            table = self.scorer.table(self.reader, chunk, labelled=False)
            rows = tasks.unlabelled_rows(self.task, table)
            if self.task.has_head:
                logits = self.scorer.logits(self.task, rows, tally)
                found = [_prediction(self.task, *each) for each in zip(rows, logits)]
            else:
                found = [{"prediction": text} for text in self.scorer.responses(rows, tally)]
            numbered = enumerate(zip(table.places, found), done + 1)
            yield chunk, [_whence(place, number) | each for number, (place, each) in numbered]
            done += len(rows)
        tally.report()

    def _note_cells(self, chunk: list[Entry]) -> None:
        for place, row in chunk:
            for key, cell in row.items() if isinstance(row, dict) else enumerate(row or ()):
                kinds = self.kinds[key]
                if cell is not None and cell is not ABSENT:
                    kinds.add(writing.kind_of(cell))
                if isinstance(cell, str):
                    self.longest_text = max(self.longest_text, len(cell))
                    if not cell.isascii() and HALF_CHARACTER.search(cell):
                        where = describe_place(self.reader.name, place)
                        raise UserError(
                            f"{where} holds half of a character, such as a cut emoji. Remove it."
                        )


def require_other_file(data: Data, out: Path) -> None:
    writing.require_writable(out)
    if not out.exists():
        return
    source = None
    with suppress(OSError):  # it may be absent, which reading it will say
        if is_path(data):
            source = os.fstat(sys.stdin.fileno()) if data == "-" else Path(data).expanduser().stat()
    require(
        not (source and os.path.samestat(source, out.stat())),
        f"--out is the table that is being read, {out}. Choose another name.",
    )
    is_ours = not out.stat().st_size
    with suppress(UserError):
        reader = open_table(out, names={"prediction"})
        is_ours = is_ours or "prediction" in reader.table(next(reader.chunks(1), [])).columns
    require(is_ours, f"{out} exists, and holds no earlier predictions. Choose another --out.")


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
