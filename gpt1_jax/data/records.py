"""The one reader of records, for corpora and tables alike: JSON, Parquet, CSV and Excel."""

import json
import re
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from gpt1_jax.data.delimited import Dialect, choose_dialect, split_rows
from gpt1_jax.data.header import Cells, Header, data_rows, find_header
from gpt1_jax.data.spreadsheet import sheet_rows
from gpt1_jax.data.text import encoding_of, first_bytes, open_bytes, open_text
from gpt1_jax.errors import UserError

Kind = Literal["text", "json", "parquet", "delimited", "sheet"]
Place = int | str  # a line number, or words such as "row 3"
Record = dict[str, Any]

KIND_BY_SUFFIX: dict[str, Kind] = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".csv", ".tsv"], "delimited"),
    **dict.fromkeys([".xlsx", ".xlsm"], "sheet"),
}
# An object's first key, alone or at the start of an array.
JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"(?:[^"\\\n]|\\.)*"\s*:')


@dataclass(frozen=True)
class DataFile:
    path: Path
    kind: Kind
    encoding: str | None = None  # Parquet has none
    dialect: Dialect | None = None
    header: Header | None = None  # of a delimited file or a sheet

    def with_header(self, names: Set[str], numbered: bool = False) -> "DataFile":
        """The same file as rows of cells. `find_header` explains the two hints."""
        file, is_sheet = self, self.kind == "sheet"
        if not is_sheet:
            dialect = choose_dialect(self.path, self.encoding, names)
            file = replace(self, kind="delimited", dialect=dialect)
        return replace(file, header=find_header(self.path, file.grid, names, numbered, is_sheet))

    def grid(self) -> Iterator[tuple[int, Cells]]:
        if self.dialect:
            return split_rows(self.path, self.encoding, self.dialect)
        # A sheet's rows end at their last filled cell.
        width = len(self.header.columns) if self.header else 0
        return ((n, row + [None] * (width - len(row))) for n, row in sheet_rows(self.path))

    def records(self, columns: list[str] | None = None) -> Iterator[tuple[Place, Record]]:
        """Each record and its place. A Parquet file reads only `columns`, if they are given."""
        if self.header:
            rows, names = data_rows(self.path, self.grid, self.header), self.header.columns
            yield from ((n, dict.fromkeys(names) | dict(zip(names, row))) for n, row in rows if row)
        elif self.kind == "parquet":
            with open_parquet(self.path) as table:
                batches = table.iter_batches(256, columns=columns)
                yield from _numbered(self.path, (r for b in batches for r in b.to_pylist()))
        else:
            with open_text(self.path, self.encoding) as lines:
                yield from _json_records(self.path, lines)


def identify(path: Path, encoding: str | None = None) -> DataFile:
    """JSON and Parquet are known by their content, whatever the file is called."""
    kind = KIND_BY_SUFFIX.get(suffix_of(path), "text")
    if kind == "parquet" or first_bytes(path, 5) == b"PAR1\x15":
        return DataFile(path, "parquet")
    if kind == "sheet":
        return DataFile(path, kind)
    encoding = encoding_of(path, encoding)
    with open_text(path, encoding) as file:
        return DataFile(path, "json" if _is_json(file.read(4096)) else kind, encoding)


def _is_json(head: str) -> bool:
    """A sentence may open with an object too, but then words follow that."""
    if not JSON_START.match(head):
        return False
    with suppress(ValueError):  # the first object may be longer than the head
        rest = head.lstrip()[json.JSONDecoder().raw_decode(head.lstrip())[1] :]
        return not rest.partition("\n")[0].strip()[:1].isalnum()
    return True


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def describe_place(path: object, place: Place) -> str:
    return f"{path}, {f'line {place}' if isinstance(place, int) else place}"


def _json_records(path: Path, lines: Iterable[str]) -> Iterator[tuple[Place, Record]]:
    """An object on each line is streamed. An array, or one object over many lines, is held."""
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    number, first = next(filled, (0, ""))
    if first.lstrip().startswith("[") or first.rstrip().endswith(("{", "[", ",")):
        document = _parse_json("\n" * (number - 1) + first + "".join(lines), path)
        yield from _numbered(path, document if isinstance(document, list) else [document])
    elif first:
        for number, line in chain([(number, first)], filled):  # noqa: B020
            yield number, _as_record(_parse_json(line, path, number), path, number)


def _parse_json(text: str, path: Path, line: int | None = None) -> Any:
    try:
        return json.loads(text.lstrip("\ufeff"))  # joined files may each bring a BOM
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {line or error.lineno} is not JSON ({error.msg}). "
            "Write one object a line, or one array of objects."
        ) from error


def _numbered(path: Path, values: Iterable[Any]) -> Iterator[tuple[Place, Record]]:
    for number, value in enumerate(values, 1):
        yield f"row {number}", _as_record(value, path, f"row {number}")


def _as_record(value: Any, path: Path, place: Place) -> Record:
    if not isinstance(value, dict):
        raise UserError(f'{describe_place(path, place)} is not an object such as {{"text": ...}}.')
    return value


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    import pyarrow.parquet  # slow to import, and few runs need it

    try:
        with open_bytes(path) as file:
            yield pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read {path} as Parquet: {error}") from error
