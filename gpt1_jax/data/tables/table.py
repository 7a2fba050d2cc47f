"""CSV, TSV, JSON, Parquet and RACE folders, all held as one kind of table."""

from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpt1_jax.data.delimited import read_header, read_rows
from gpt1_jax.data.records import Place, Record, describe_place, identify, suffix_of
from gpt1_jax.errors import UserError

SPREADSHEETS = {".xlsx", ".xlsm", ".xls", ".ods", ".numbers"}


@dataclass(frozen=True)
class Table:
    path: Path
    columns: list[str]  # "1", "2", ... in a file with no header
    rows: list[list[Any]]  # None stands for a cell that the row does not have at all
    places: list[Place]
    has_header: bool = True

    def where(self, row: int) -> str:
        return describe_place(self.path, self.places[row])

    def strings(self, column: int) -> list[str]:
        return ["" if row[column] is None else str(row[column]) for row in self.rows]


def read_table(
    path: Path, encoding: str | None = None, names: Set[str] = frozenset(), numbered: bool = False
) -> Table:
    """Read any table. `read_header` explains the two hints."""
    if suffix_of(path) in SPREADSHEETS:
        raise UserError(f"{path} is a spreadsheet's own format. Save it as CSV (UTF-8).")
    if path.is_dir():
        table = _from_records(path, _race_records(path, encoding))
    elif (file := identify(path, encoding)).kind in ("json", "parquet"):
        table = _from_records(path, file.records())
    else:  # as lists, since two columns may share a name
        header = read_header(path, file.encoding, names, numbered)
        rows = dict(read_rows(path, file.encoding, header))
        table = Table(path, header.columns, [*rows.values()], [*rows], header.cells is not None)
    if not table.rows:
        raise UserError(f"{path} has no rows of data. Give a table with one example a row.")
    return table


def _from_records(path: Path, records: Iterable[tuple[Place, Record]]) -> Table:
    columns: dict[str, None] = {}
    rows, places = [], []
    for place, record in records:
        for example in _race_questions(record, path):
            columns |= dict.fromkeys(example)
            cells = {name: "" if cell is None else cell for name, cell in example.items()}
            rows.append([cells.get(name) for name in columns])
            places.append(place)
    for row in rows:
        row += [None] * (len(columns) - len(row))
    return Table(path, list(columns), rows, places)


def _race_questions(record: Record, path: Path) -> list[Record]:
    """RACE keeps a passage's questions in parallel lists. Any other record is one example."""
    if not (isinstance(record.get("questions"), list) and "options" in record):
        return [record]
    lists = {name: cell for name, cell in record.items() if isinstance(cell, list)}
    if len({len(cell) for cell in lists.values()}) > 1:
        raise UserError(f"{path}: {', '.join(lists)} differ in length in {record.get('id')}.")
    return [record | dict(zip(lists, cells)) for cells in zip(*lists.values())]


def _race_records(folder: Path, encoding: str | None) -> Iterator[tuple[Place, Record]]:
    paths = sorted(folder.rglob("[!.]*.txt"))
    if not paths:
        raise UserError(f"{folder} is a folder with no RACE .txt files. Name the table's file.")
    for path in paths:
        for _, record in replace(identify(path, encoding), kind="json").records():
            yield path.relative_to(folder).as_posix(), record
