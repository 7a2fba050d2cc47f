"""The one form in which every kind of table is held, whole or a chunk at a time."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from gpt1_jax.data.header import Cells
from gpt1_jax.data.records import Place, Record, describe_place
from gpt1_jax.errors import require

ABSENT: Any = ...  # a cell that its row does not have at all; None is one that is empty

Entry = tuple[Place, Cells | Record | None]  # a row where it stands; None is a blank row


@dataclass(frozen=True)
class Table:
    name: object
    columns: list[str]  # "1", "2", ... in a file with no header
    rows: list[Cells]
    places: list[Place]
    has_header: bool = True

    def where(self, row: int) -> str:
        return describe_place(self.name, self.places[row])

    def strings(self, column: int) -> list[str]:
        return [as_text(row[column]) for row in self.rows]

    def keeping(self, indices: Iterable[int]) -> "Table":
        kept = list(indices)
        rows, places = [self.rows[n] for n in kept], [self.places[n] for n in kept]
        return replace(self, rows=rows, places=places)


@dataclass(frozen=True)
class TableReader:
    name: object
    entries: Callable[[], Iterator[Entry]]  # reads the table anew
    columns: list[str] | None = None  # None where each record names its own
    has_header: bool = True
    is_lines: bool = False  # whether each row is one text, with nothing beside it
    arrow_schema: Any = None  # of a Parquet file

    def whole(self) -> Table:
        return self.table(list(self.entries()))

    def chunks(self, size: int) -> Iterator[list[Entry]]:
        """Up to `size` rows at a time, with the blank rows that come before each."""

        def with_blanks() -> Iterator[list[Entry]]:
            group: list[Entry] = []
            for entry in self.entries():
                group.append(entry)
                if entry[1] is not None:
                    yield group
                    group = []

        groups = with_blanks()
        while chunk := [entry for group in islice(groups, size) for entry in group]:
            yield chunk

    def table(self, entries: list[Entry]) -> Table:
        """The rows that are not blank. A nested field becomes a column such as `question.stem`."""
        filled: list[Any] = [row for _, row in entries if row is not None]
        require(filled, f"{self.name} has no rows of data. Give a table with one example a row.")
        places = [place for place, row in entries if row is not None]
        columns = self.columns
        if columns is None:
            filled = [_flattened(record) for record in filled]
            columns = list({name: None for record in filled for name in record})
        rows = [cells_of(row, columns) for row in filled]
        return Table(self.name, columns, rows, places, self.has_header)


def cells_of(row: Cells | Record, columns: list[str]) -> Cells:
    if isinstance(row, dict):
        return [row.get(name, ABSENT) for name in columns]
    return row + [ABSENT] * (len(columns) - len(row))


def as_text(cell: Any) -> str:
    if cell is None or cell is ABSENT or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return cell.hex() if isinstance(cell, bytes) else str(cell)


def _flattened(record: Record, prefix: str = "") -> Record:
    flat: Record = {}
    for name, cell in record.items():
        if isinstance(cell, list) and cell and all(isinstance(item, dict) for item in cell):
            cell = {key: [item.get(key) for item in cell] for key in cell[0]}
        path = f"{prefix}{name}"
        flat |= _flattened(cell, f"{path}.") if isinstance(cell, dict) else {path: cell}
    return flat
