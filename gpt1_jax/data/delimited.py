"""CSV and TSV as people save them. The head of a file tells its dialect, and `csv` parses it."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from gpt1_jax.data.header import HEAD_ROWS, Cells, count_names, is_blank
from gpt1_jax.data.text import read_lines
from gpt1_jax.errors import UserError, require

DELIMITERS = "\t,;|"
ONE_COLUMN = "\udc00"  # a delimiter that no decoded text can hold
LONE_CR = "\udc0d"  # stands in for one while `csv` parses, which would end the row there
DECLARED = re.compile(r'"?sep=(.)', re.IGNORECASE)  # a first line that Excel reads and writes
HEAD_CHARACTERS = 1 << 24  # that the quoting is judged from

Dialect = dict[str, Any]  # the options of `csv.reader`


def choose_dialect(path: Path, encoding: str | None, names: Set[str]) -> Dialect:
    """`names` are the keys of likely column names, which tell the right delimiter at once."""
    lines = list(_head(read_lines(path, encoding)))
    if declared := DECLARED.match("".join(lines[:1])):
        delimiter, lines = declared[1], lines[1:]
    else:
        fits = {each: _fit(lines, each, names) for each in ONE_COLUMN + DELIMITERS}
        delimiter, *rivals = (each for each in fits if fits[each] == max(fits.values()))
        require(
            delimiter in (ONE_COLUMN, "\t") or not rivals,
            f"{path} is a table both if cut at {delimiter!r} and if cut at {''.join(rivals)!r}. "
            f"Say which in a new first line, such as sep={delimiter}",
        )
    is_quoted = delimiter not in (ONE_COLUMN, "\t") or _is_quoted(lines, delimiter)
    return {
        "delimiter": delimiter,
        "quoting": csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        "skipinitialspace": delimiter != "\t" and f"{delimiter} " in "".join(lines[:1]),
    }


def split_rows(path: Path, encoding: str | None, dialect: Dialect) -> Iterator[tuple[int, Cells]]:
    """Every row, blank ones too, each with the number of the line that it starts on."""
    csv.field_size_limit(2**31 - 1)
    lines = (line.replace("\r", LONE_CR) for line in read_lines(path, encoding))
    reader, number = csv.reader(_undeclared(lines), strict=True, **dialect), 1
    try:
        for row in reader:
            yield number, [cell.replace(LONE_CR, "\r") for cell in row]
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {number} has a stray or unclosed double quote. "
            'Put the cell in quotes and double those inside it: "a ""fine"" film".'
        ) from error


def _head(lines: Iterable[str]) -> Iterator[str]:
    """The first lines, and some more if those would end inside a quoted cell."""
    size = quotes = 0
    for line in lines:
        yield line
        size, quotes = size + len(line), quotes + line.count('"')
        if size > HEAD_CHARACTERS * (1 + quotes % 2):
            return


def _undeclared(lines: Iterable[str]) -> Iterator[str]:
    return ("\n" if n == 0 and DECLARED.match(line) else line for n, line in enumerate(lines))


def _fit(lines: list[str], delimiter: str, names: Set[str]) -> tuple[int, bool, int]:
    """How much like a table the lines look when they are cut at `delimiter`."""
    rows: list[list[str]] = []
    with suppress(csv.Error):
        is_quoted = delimiter != "\t" or _is_quoted(lines, delimiter)
        parsed = (line.replace("\r", LONE_CR) for line in lines)
        reader = csv.reader(parsed, delimiter=delimiter, quotechar='"' if is_quoted else None)
        rows += islice((row for row in reader if not is_blank(row)), HEAD_ROWS)
    widths = Counter(map(len, rows))
    top = max(rows[:10], key=lambda row: count_names(row, names), default=[])
    named = count_names(top, names)
    width = len(top) if named else max(widths, key=lambda n: (widths[n], n), default=0)
    return named, width > 1, widths[width] if width > 1 else delimiter == ONE_COLUMN


def _is_quoted(lines: list[str], delimiter: str) -> bool:
    """Whether quotes are a spreadsheet's syntax or, as in GLUE's TSV files, part of the text."""
    text = "".join(line for line in lines if '"' in line)
    quoted_cell = re.compile(rf'(?<![^{delimiter}\n])"((?:[^"]++|"")*+)"(?![^{delimiter}\n])')
    if re.search('(?m)^"' if delimiter == ONE_COLUMN else '"', quoted_cell.sub("", text)):
        return False  # a spreadsheet leaves no quote outside a quoted cell
    cells = quoted_cell.findall(text)
    counts = {line.count(delimiter) for line in lines if line.strip()}
    spans_rows = [delimiter in cell and '"' not in cell for cell in cells]
    if len(counts) == 1 and counts != {0} and cells and all(spans_rows):
        return False  # every line is a whole row, so these quotes pair up only by chance
    quotes_everything = bool(lines) and lines[0].startswith('"')
    return quotes_everything or any(re.search(r'[",;\t\n\r]|^ | $|^$', cell) for cell in cells)
