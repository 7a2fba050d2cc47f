"""Where a grid of cells, from CSV or a spreadsheet, has its header and its rows of data."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from gpt1_jax.config.wording import counted
from gpt1_jax.errors import require

log = logging.getLogger(__name__)

NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
HEAD_ROWS = 50  # enough to tell the delimiter and a title
JUDGED_ROWS = 10_000  # that the first row is compared with, to tell whether it is a header

Cells = list[Any]
Grid = Callable[[], Iterator[tuple[int, Cells]]]  # reads every row anew, with its line


@dataclass(frozen=True)
class Header:
    line: int  # 0 in a file that starts with data
    cells: Cells
    columns: list[str]  # "1", "2", ... where there is no name


def name_key(name: str) -> str:
    """What two spellings of one name share: "Gold Label" and "gold_label", "SST-2" and "sst2"."""
    return re.sub(r"[\s_\-\ufeff\u200b]", "", name).casefold()


def count_names(row: Iterable[str], names: Set[str]) -> int:
    return sum(name_key(cell.strip('"')) in names for cell in row)


def is_blank(row: Cells) -> bool:
    return not any(cell is not None and str(cell).strip() for cell in row)


def find_header(path: Path, grid: Grid, names: Set[str], numbered: bool, is_sheet: bool) -> Header:
    """Two hints help to tell a header from data: the keys of likely column `names`, and whether
    the user `numbered` the columns instead of naming them.
    """
    head = dict(islice((row for row in grid() if not is_blank(row[1])), JUDGED_ROWS))
    rows = [["" if cell is None else str(cell).strip() for cell in row] for row in head.values()]
    if not rows:
        return Header(0, [], [])
    # Title rows fill fewer cells than the header below them.
    filled = [sum(map(bool, row)) for row in rows[:HEAD_ROWS]]
    starts = [n for n in range(len(filled)) if filled[n] > max(filled[:n], default=0)]
    starts = [
        n
        for n in starts
        if n == 0 or count_names(rows[n], names) > 1 or (filled[n - 1] == 1 and not numbered)
    ]
    start = max(starts, key=lambda n: (count_names(rows[n], names), filled[n] > 1))
    top, line = rows[start], list(head)[start]
    is_header = _is_header(top, [row for row in rows[start:] if row != top], names, numbered)
    require(
        is_header is not None,
        f"{path}, line {line} may be a header or a row of data: {', '.join(map(repr, top))}. If it "
        "is a header, give columns by name and not by number. If not, add a line of names above "
        "it.",
    )
    if not is_header:
        return Header(0, [], [str(n) for n in range(1, max(map(_width, rows)) + 1)])
    if start:
        log.warning("%s: skipped the title above line %d.", path, line)

    width = named = _width(top)
    if is_sheet or named < len(top):
        spilt = {n: _width(row) for n, row in grid() if n > line and _width(row) > named}
        if spilt:
            width = max(spilt.values()) if is_sheet else min(len(top), max(spilt.values()))
            log.warning(
                "%s: %s cells in columns with no name, first on line %d. Those are not used, "
                "unless you give their numbers.",
                path,
                counted(len(spilt), "row has", "rows have"),
                min(spilt),
            )
    cells = top[:width] + [""] * (width - len(top))
    return Header(line, head[line], [name or str(n) for n, name in enumerate(cells, 1)])


def data_rows(path: Path, grid: Grid, header: Header) -> Iterator[tuple[int, Cells | None]]:
    """The rows below the header, each with its line. None stands for a blank one."""
    width, repeats = len(header.columns), 0
    for number, row in grid():
        if number > header.line:
            # The header comes again where two files were joined.
            is_repeat = width > 1 and row[: len(header.cells)] == header.cells != []
            repeats += is_repeat
            require(
                len(row) <= width or is_blank(row[width:]),
                f"{path}, line {number} has {len(row)} cells, but the table has "
                f"{counted(width, 'column')}. Name every column, and put double quotes around "
                "text that holds the delimiter.",
            )
            yield number, None if is_repeat or is_blank(row) else row[:width]
    if repeats:
        log.warning("%s: skipped %s of the header row.", path, counted(repeats, "repeat"))


def _is_header(
    top: list[str], rows: list[list[str]], names: Set[str], numbered: bool
) -> bool | None:
    """None if there is no telling."""
    below = [{row[n] for row in rows if n < len(row)} for n in range(len(top))]
    columns = [(cell, cells) for cell, cells in zip(top, below) if cell]
    if count_names([cell for cell, cells in columns if cell not in cells], names):
        return True
    for cell, cells in columns:  # data: a label that comes again, a number or a sentence
        if cell in cells or NUMBER.fullmatch(cell) or len(cell) > 40 or cell[-1] in ".!?。！？":
            return False
    # Words, then. Beside others and over a column of numbers, they can only be names.
    filled = [cells - {""} for _, cells in columns if len(top) > 1 and cells - {""}]
    if not numbered or any(all(map(NUMBER.fullmatch, cells)) for cells in filled):
        return True
    return None if any(len(cells) < len(rows) for cells in filled) else False


def _width(row: Cells) -> int:
    """Up to the last cell that is filled."""
    return next((n for n in range(len(row), 0, -1) if not is_blank(row[n - 1 : n])), 0)
