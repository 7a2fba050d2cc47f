"""CSV and TSV as people save them. The head of a file tells its dialect, and `csv` parses it."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from gpt1_jax.config.wording import counted
from gpt1_jax.data.text import open_text
from gpt1_jax.errors import UserError

log = logging.getLogger(__name__)

NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
SENTENCE_ENDS = tuple(".!?。！？")
HEAD_CHARACTERS = 1 << 24  # that the quoting is judged from
HEAD_ROWS = 50  # enough to tell the delimiter and a title
JUDGED_ROWS = 10_000  # that the first row is compared with, to tell whether it is a header

Cells = list[Any]


@dataclass(frozen=True)
class Header:
    dialect: dict[str, Any]  # the options of `csv.reader`
    line: int  # on which the table starts, below any title
    cells: Cells | None  # None in a file that starts with data
    columns: list[str]  # "1", "2", ... where there is no name


def name_key(name: str) -> str:
    """What two spellings of one name share: "Gold Label" and "gold_label", "SST-2" and "sst2"."""
    return re.sub(r"[\s_\-\ufeff\u200b]", "", name).casefold()


def read_header(path: Path, encoding: str | None, names: Set[str], numbered: bool) -> Header:
    """Two hints help to tell a header from data: the keys of likely column `names`, and whether
    the user `numbered` the columns instead of naming them.
    """
    with open_text(path, encoding) as file:
        dialect = _dialect(_head(file), names)
    with open_text(path, encoding) as file:
        rows = list(islice(_split(path, file, dialect), JUDGED_ROWS))
    if not rows:
        return Header(dialect, 1, None, [])
    if start := _first_row([row for _, row in rows[:HEAD_ROWS]], names):
        rows = rows[start:]
        log.warning("%s: skipped the title above line %d.", path, rows[0][0])
    line, top = rows[0]
    is_named = _is_header(top, [row for _, row in rows if row != top], names, numbered)
    width, widest = len(top), [top] if is_named else [row for _, row in rows]
    while not any(_filled(row[width - 1 : width]) for row in widest):  # trailing empty columns
        width -= 1
    columns = [(is_named and name.strip()) or str(n) for n, name in enumerate(top[:width], 1)]
    return Header(dialect, line, top if is_named else None, columns)


def read_rows(path: Path, encoding: str | None, header: Header) -> Iterator[tuple[int, Cells]]:
    """Each row of data, with its line. None stands for a cell that the row does not have."""
    width, headers = len(header.columns), 0
    with open_text(path, encoding) as file:
        for number, row in _split(path, file, header.dialect):
            if row == header.cells:
                headers += 1
            elif number >= header.line:
                if _filled(row[width:]):
                    raise UserError(
                        f"{path}, line {number} has {len(row)} cells, but the table has "
                        f"{counted(width, 'column')}. Name every column, and put double quotes "
                        f"around text that holds {header.dialect['delimiter']!r}."
                    )
                yield number, row[:width] + [None] * (width - len(row))
    if headers > 1:
        log.warning("%s: skipped %s of the header row.", path, counted(headers - 1, "repeat"))


def _head(file: Any) -> list[str]:
    """The first lines. More are read if those end inside a quoted cell."""
    lines = file.readlines(HEAD_CHARACTERS)
    quotes = sum(line.count('"') for line in lines)
    for line in islice(file, JUDGED_ROWS):
        if quotes % 2 == 0:
            break
        lines.append(line)
        quotes += line.count('"')
    return lines


def _dialect(lines: list[str], names: Set[str]) -> dict[str, Any]:
    if lines and (declared := _declared_delimiter(lines[0])):
        delimiter, lines[0] = declared, "\n"
    else:
        delimiter = max("\t;,|", key=lambda delimiter: _fit(lines[:500], delimiter, names))
    return {
        "delimiter": delimiter,
        "quoting": csv.QUOTE_MINIMAL if delimiter != "\t" or _is_quoted(lines) else csv.QUOTE_NONE,
        "skipinitialspace": bool(lines) and f"{delimiter} " in lines[0] and delimiter != "\t",
    }


def _declared_delimiter(line: str) -> str | None:
    """Excel reads, and some programs write, a first line such as `sep=;`."""
    declared = re.match(r'"?sep=(.)', line, re.IGNORECASE)
    return declared[1] if declared else None


def _split(path: Path, lines: Iterable[str], dialect: dict) -> Iterator[tuple[int, Cells]]:
    """The rows that are not empty, each with the number of the line that it starts on."""
    csv.field_size_limit(2**31 - 1)
    lines = ("\n" if n == 0 and _declared_delimiter(x) else x for n, x in enumerate(lines))
    reader, number = csv.reader(lines, strict=True, **dialect), 1
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield number, row
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {number} has a stray or unclosed double quote. "
            'Put the cell in quotes and double those inside it: "a ""fine"" film".'
        ) from error


def _is_quoted(lines: list[str]) -> bool:
    """Whether a TSV's quotes are a spreadsheet's syntax or, as in GLUE, part of the text."""
    text = "".join(line for line in lines if '"' in line)
    quoted_cell = re.compile(r'(?<![^\t\n])"((?:[^"]++|"")*+)"(?![^\t\n])')
    if '"' in quoted_cell.sub("", text):
        return False  # a spreadsheet leaves no quote outside a quoted cell
    cells = quoted_cell.findall(text)
    tabs = {line.count("\t") for line in lines if line.strip()}
    if len(tabs) == 1 and tabs != {0} and any("\t" in cell for cell in cells):
        return False  # every line is a whole row, so these quotes pair up only by chance
    quotes_everything = bool(lines) and lines[0].startswith('"')
    return quotes_everything or any(re.search(r'[",;\t\n]|^ | $', cell) for cell in cells)


def _fit(lines: list[str], delimiter: str, names: Set[str]) -> tuple[int, bool, int]:
    """How much like a table the lines look when split at `delimiter`."""
    rows: list[list[str]] = []
    with suppress(csv.Error):
        quoting: Any = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
        reader = csv.reader(lines, delimiter=delimiter, quoting=quoting)
        rows += islice(filter(_filled, reader), HEAD_ROWS)
    top = rows[_first_row(rows, names)] if rows else []
    has_columns = len(top) > 1 and (delimiter == "\t" or not _is_prose(rows))
    return _count_names(top, names), has_columns, sum(len(row) == len(top) for row in rows)


def _is_prose(rows: list[list[str]]) -> bool:
    """Whether the commas belong to sentences, and so do not separate cells.

    Such commas have a space after them, and their lines end as sentences or split unevenly.
    """
    spaced = [cell.startswith(" ") for row in rows for cell in row[1:] if cell]
    are_sentences = all(row[-1].rstrip().endswith(SENTENCE_ENDS) for row in rows)
    return 2 * sum(spaced) > len(spaced) and (are_sentences or len(set(map(len, rows))) > 1)


def _first_row(rows: list[list[str]], names: Set[str]) -> int:
    """Where the table starts. Title rows above it fill fewer cells than it does."""
    filled = [_filled(row) for row in rows]
    starts = [n for n in range(len(rows)) if filled[n] > max(filled[:n], default=0)]
    starts = [n for n in starts if n == 0 or filled[n - 1] == 1 or _count_names(rows[n], names) > 1]
    return max(starts, key=lambda n: (_count_names(rows[n], names), filled[n] > 1))


def _is_header(top: list[str], rows: list[list[str]], names: Set[str], numbered: bool) -> bool:
    below = [{row[n].strip() for row in rows if n < len(row)} for n in range(len(top))]
    columns = [(cell.strip(), cells) for cell, cells in zip(top, below) if cell.strip()]
    if _count_names([cell for cell, cells in columns if cell not in cells], names):
        return True
    for cell, cells in columns:  # data: a label that comes again, a number or a sentence
        if cell in cells or NUMBER.fullmatch(cell) or len(cell) > 40 or cell[-1] in SENTENCE_ENDS:
            return False
    # Words, then. Over a column of numbers or of a few labels, they can only be names.
    return not numbered or any(
        cells and (len(cells) <= len(rows) / 2 or all(map(NUMBER.fullmatch, cells)))
        for _, cells in columns
    )


def _count_names(row: list[str], names: Set[str]) -> int:
    return sum(name_key(cell.strip('"')) in names for cell in row)


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)
