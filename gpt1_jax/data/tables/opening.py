"""From what the user calls a table to a reader of its rows: a file, a folder, or data in memory."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from gpt1_jax.data.delimited import DELIMITERS, ONE_COLUMN
from gpt1_jax.data.header import HEAD_ROWS, data_rows, is_blank, name_key
from gpt1_jax.data.records import DataFile, Place, Record, identify, open_parquet, suffix_of
from gpt1_jax.data.tables.folders import folder_records
from gpt1_jax.data.tables.table import Entry, TableReader, as_text
from gpt1_jax.data.text import StandardInput, read_lines
from gpt1_jax.errors import UserError, require

Data = Any  # a path, "-" for standard input, or a table in memory

IN_MEMORY = "the data in memory"
FASTTEXT_LINE = re.compile(r"(?s)((?:__label__\S+\s*)*)(.*)")


def is_path(data: Data) -> bool:
    return isinstance(data, str | os.PathLike)


def open_table(
    data: Data,
    encoding: str | None = None,
    names: Set[str] = frozenset(),
    numbered: bool = False,
    lines_unless: Sequence[str] | None = None,
) -> TableReader:
    """`find_header` explains `names` and `numbered`.

    With `lines_unless`, a plain text file is one text a line, unless it starts with one of those
    column names.
    """
    if not is_path(data):
        return _in_memory(data)
    path = StandardInput("standard input") if data == "-" else Path(data).expanduser()
    require(
        suffix_of(path) not in (".xls", ".ods", ".numbers"),
        f"{path} is in a spreadsheet format that we do not read. Save it as .xlsx or as CSV.",
    )
    if path.is_dir():
        records = list(folder_records(path, encoding, needs_classes=lines_unless is None))
        return TableReader(path, partial(_record_entries, path, records))
    file = identify(path, encoding)
    if file.kind == "parquet":
        with open_parquet(path) as parquet:
            schema = parquet.schema_arrow
        return TableReader(path, lambda: _record_entries(path, file.records()), arrow_schema=schema)
    if file.kind == "json":
        return TableReader(path, lambda: _record_entries(path, file.records()))
    if file.kind == "text":
        first = next(filter(None, map(str.strip, read_lines(path, file.encoding))), "")
        if first.startswith("__label__"):
            return TableReader(path, partial(_fasttext_entries, file), ["label", "text"])
        # A model that was trained on numbered columns knows them by their tabs.
        has_columns = any(map(str.isdecimal, lines_unless or ())) and "\t" in first
        if lines_unless is not None and not (has_columns or _names_columns(first, lines_unless)):
            is_titled = name_key(first) in map(name_key, lines_unless) and not first.isdecimal()
            entries = partial(_line_entries, file, is_titled)
            return TableReader(path, entries, [first if is_titled else "text"], is_lines=True)
    file = file.with_header(names, numbered)
    assert file.header
    _require_one_reading(file)
    rows = partial(data_rows, path, file.grid, file.header)
    return TableReader(path, rows, file.header.columns, bool(file.header.line))


def _names_columns(line: str, names: Sequence[str]) -> bool:
    """Whether the line is a header of several columns, and not a sentence with such a word."""
    for delimiter in DELIMITERS:
        cells = line.split(delimiter)
        known = sum(
            name_key(cell.strip('"')) in map(name_key, names)
            for cell in cells
            if not cell.isdecimal()
        )
        is_prose = (
            delimiter != "\t" and f"{delimiter} " in line and any(" " in x.strip() for x in cells)
        )
        if len(cells) > 1 and known > is_prose:
            return True
    return False


def _require_one_reading(file: DataFile) -> None:
    """With no header to go by, a comma may just as well belong to a sentence."""
    assert file.header
    if file.header.line or not file.dialect or file.dialect["delimiter"] in ("\t", ONE_COLUMN):
        return
    rows = [row for _, row in islice(file.grid(), HEAD_ROWS) if not is_blank(row)]
    require(
        len(set(map(len, rows))) <= 1 and not file.dialect["skipinitialspace"],
        f"{file.path} has no header, and {file.dialect['delimiter']!r} may either separate its "
        "columns or belong to its texts. If it is a table, add a first line that names the "
        "columns. If each line is one text, add a first line of only the word text, or name the "
        "file .txt.",
    )


def _line_entries(file: DataFile, is_titled: bool) -> Iterator[Entry]:
    for number, line in enumerate(read_lines(file.path, file.encoding), 1):
        if not is_titled:
            yield number, [line[:-1]] if line.strip() else None
        is_titled = is_titled and not line.strip()


def _fasttext_entries(file: DataFile) -> Iterator[Entry]:
    for number, line in enumerate(read_lines(file.path, file.encoding), 1):
        labels, text = FASTTEXT_LINE.findall(line.strip())[0]
        label = ",".join(labels.replace("__label__", "").split())
        yield number, [label, text] if line.strip() else None


def _record_entries(name: object, records: Iterable[tuple[Place, Record]]) -> Iterator[Entry]:
    last_line = 0
    for place, record in records:
        if isinstance(place, int):
            yield from ((blank, None) for blank in range(last_line + 1, place))
            last_line = place
        yield from ((place, example) for example in _race_questions(record, name))


def _race_questions(record: Record, name: object) -> list[Record]:
    """RACE keeps a passage's questions in parallel lists. Any other record is one example."""
    if not (isinstance(record.get("questions"), list) and "options" in record):
        return [record]
    lists = {key: cell for key, cell in record.items() if isinstance(cell, list)}
    if len({len(cell) for cell in lists.values()}) > 1:
        raise UserError(f"{name}: {', '.join(lists)} differ in length in {record.get('id')}.")
    return [record | dict(zip(lists, cells)) for cells in zip(*lists.values())]


def _in_memory(data: Data) -> TableReader:
    """Each library's table is known by its methods, so none of them has to be imported."""
    if hasattr(data, "iloc"):  # pandas, which has several ways to say that a cell is empty
        data = data.astype(object).where(data.notna(), None)
        data = data.to_dict("records") if hasattr(data, "columns") else data
    elif hasattr(data, "to_dicts"):  # Polars
        data = data.to_dicts()
    elif hasattr(data, "to_pylist"):  # Arrow
        data = data.to_pylist()
    elif isinstance(data, Mapping):
        require(
            all(isinstance(cells, list) for cells in data.values())
            and len(set(map(len, data.values()))) == 1,
            "A dict must hold a list for each column, all of one length. Put a single record in a "
            "list, and choose one split of a data set.",
        )
        data = [dict(zip(data, cells)) for cells in zip(*data.values())]
    require(isinstance(data, Iterable), f"Give a path or a table, not {type(data).__name__}.")
    rows = list(data)
    if all(isinstance(row, str) or not as_text(row) for row in rows):
        texts: list[Entry] = [(f"row {n}", [text]) for n, text in enumerate(rows, 1)]
        return TableReader(IN_MEMORY, texts.__iter__, ["text"], is_lines=True)
    require(
        all(isinstance(row, Mapping) for row in rows),
        "Data in memory is a list of strings, a list of dicts, or a data frame.",
    )
    records = [(f"row {n}", _plain(row)) for n, row in enumerate(rows, 1)]
    return TableReader(IN_MEMORY, partial(_record_entries, IN_MEMORY, records))


def _plain(value: Any) -> Any:
    """With NumPy's arrays and numbers, and tuples, as JSON would have them."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(name): _plain(cell) for name, cell in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value
