"""The user's own rows with our columns added, in the format that a file's suffix names."""

import csv
import datetime
import json
import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpt1_jax.config.wording import counted
from gpt1_jax.data.header import NUMBER, Cells
from gpt1_jax.data.tables.table import ABSENT, as_text
from gpt1_jax.errors import require
from gpt1_jax.storage.atomic import replacing

log = logging.getLogger(__name__)

SHEET_ROWS, SHEET_CELL_CHARACTERS = 1_048_575, 32_767  # Excel's limits, less a header
# What XML cannot hold, and what would be read as Excel's way of spelling that.
NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


@dataclass(frozen=True)
class Outline:
    """What a writer has to know before the first row."""

    columns: list[str]
    kinds: list[Any]  # of each column: its Arrow type, or the set of its cells' Python types
    rows: int
    longest_text: int


def kind_of(cell: Any) -> type:
    """A whole number that a float cannot hold is of a kind of its own."""
    if type(cell) is int and abs(cell) > 2**53:
        return np.int64 if abs(cell) < 2**63 else str
    return type(cell)


def require_writable(path: Path) -> None:
    require(
        path.suffix.lower() in WRITERS and not path.is_dir(),
        f"--out names a file that ends in one of {', '.join(WRITERS)}, which {path} is not.",
    )


def write_table(path: Path, outline: Outline, chunks: Iterable[list[Cells]]) -> None:
    with replacing(path) as partial:
        WRITERS[path.suffix.lower()](partial, outline, chunks)


def _write_csv(
    path: Path, outline: Outline, chunks: Iterable[list[Cells]], delimiter: str = ","
) -> None:
    guarded = 0

    def as_cell(cell: Any) -> str:
        nonlocal guarded
        text = as_text(cell)
        is_formula = text.lstrip().startswith(tuple("=+-@")) and not NUMBER.fullmatch(text.strip())
        guarded += is_formula
        return f"'{text}" if is_formula else text

    # Only with a BOM does Excel take the file for UTF-8.
    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(map(as_cell, outline.columns))
        for rows in chunks:
            writer.writerows(map(as_cell, row) for row in rows)
    if guarded:
        log.warning(
            "Put an apostrophe before %s that a spreadsheet would run as a formula. "
            "In .xlsx, .jsonl and .parquet, texts stay exactly as they are.",
            counted(guarded, "cell"),
        )


def _write_tsv(path: Path, outline: Outline, chunks: Iterable[list[Cells]]) -> None:
    _write_csv(path, outline, chunks, "\t")


def _write_json_lines(path: Path, outline: Outline, chunks: Iterable[list[Cells]]) -> None:
    names = distinct(outline.columns)
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        for rows in chunks:
            for row in rows:
                cells = [None if cell != cell else cell for cell in row]  # JSON has no NaN
                record = {name: cell for name, cell in zip(names, cells) if cell is not ABSENT}
                print(json.dumps(record, ensure_ascii=False, default=as_text), file=file)


def _write_parquet(path: Path, outline: Outline, chunks: Iterable[list[Cells]]) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    def arrow_type(kinds: Any) -> Any:
        """None for a column that is to be written as text."""
        if not isinstance(kinds, set):
            return kinds
        plain = ({bool}, pa.bool_()), ({int, np.int64}, pa.int64()), ({int, float}, pa.float64())
        return next((kind for held, kind in plain if kinds and kinds <= held), None)

    def array(cells: Iterable[Any], kind: Any) -> Any:
        cells = [None if cell is ABSENT else cell for cell in cells]
        if kind is None:
            return pa.array(
                [cell if cell is None else as_text(cell) for cell in cells], pa.string()
            )
        return pa.array(cells, kind)

    types = list(map(arrow_type, outline.kinds))
    names = distinct(outline.columns)
    schema = pa.schema([(name, pa.string() if x is None else x) for name, x in zip(names, types)])
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for rows in chunks:
            writer.write_table(pa.table(list(map(array, zip(*rows), types)), schema=schema))


def _write_sheet(path: Path, outline: Outline, chunks: Iterable[list[Cells]]) -> None:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    require(
        outline.rows <= SHEET_ROWS and outline.longest_text <= SHEET_CELL_CHARACTERS,
        f"A sheet holds at most {SHEET_ROWS:,} rows, and {SHEET_CELL_CHARACTERS:,} characters in a "
        "cell. This table has more. Write .csv or .parquet instead.",
    )
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("labelled")

    def as_cell(value: Any) -> Any:
        is_time = isinstance(value, datetime.date | datetime.time)
        is_exact = isinstance(value, int | float) and abs(value) < 1e15  # Excel keeps 15 digits
        if is_exact or (is_time and not getattr(value, "tzinfo", None)):
            return value
        if not (text := as_text(value)):
            return None
        cell = WriteOnlyCell(sheet, NEEDS_ESCAPE.sub(lambda x: f"_x{ord(x[0]):04X}_", text))
        cell.data_type = "s"  # or a text that starts with "=" would be stored as a formula
        return cell

    sheet.append(list(map(as_cell, outline.columns)))
    for rows in chunks:
        for row in rows:
            sheet.append(list(map(as_cell, row)))
    book.save(path)


def distinct(names: Iterable[str]) -> list[str]:
    """A name that is taken gets a number: `prediction_2`."""
    taken: list[str] = []
    for name in names:
        options = [name, *(f"{name}_{n}" for n in range(2, len(taken) + 3))]
        taken.append(next(option for option in options if option not in taken))
    return taken


WRITERS = {
    ".csv": _write_csv,
    ".tsv": _write_tsv,
    ".jsonl": _write_json_lines,
    ".parquet": _write_parquet,
    ".xlsx": _write_sheet,
}
