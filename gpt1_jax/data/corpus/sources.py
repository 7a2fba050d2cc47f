"""Which of a corpus's files hold text, and where in them it is."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from gpt1_jax.config import DataConfig
from gpt1_jax.config.wording import counted, listed
from gpt1_jax.data.corpus.files import find_files
from gpt1_jax.data.header import name_key
from gpt1_jax.data.records import DataFile, Record, identify
from gpt1_jax.data.text import BinaryFile, open_text
from gpt1_jax.errors import UserError, require

log = logging.getLogger(__name__)

MOST_NAMED = 3
RECORDS_SEARCHED = 100  # for the column, since JSON's records need not all have it


@dataclass(frozen=True)
class Source:
    file: DataFile
    column: str | None = None  # None in plain text
    has_markers: bool = True  # whether a line of only <|endoftext|> ends a document


Sources = dict[str, list[Source]]  # by split: "train" and perhaps "val"


class NoColumn(UserError):
    pass


def find_sources(config: DataConfig) -> Sources:
    require(config.path, "No text to train on. Give --data.path.")
    names = {"train": config.path, "val": config.val_path}
    files = {split: find_files(name) for split, name in names.items() if name}
    return {split: _readable(paths, config) for split, paths in without_overlap(files).items()}


def without_overlap(files: dict[str, list[Path]]) -> dict[str, list[Path]]:
    """Takes the validation files out of the training files, as they may lie in its folder."""
    held_out = {file.resolve() for file in files.get("val", [])}
    train = [file for file in files["train"] if file.resolve() not in held_out]
    require(train, "data.val_path leaves no file of data.path to train on.")
    return files | {"train": train}


def _readable(paths: list[Path], config: DataConfig) -> list[Source]:
    sources: list[Source] = []
    binary: dict[Path, UserError] = {}
    without_column: dict[Path, UserError] = {}
    for path in paths:
        try:
            sources.append(_source(identify(path, config.encoding), config.column))
        except BinaryFile as error:
            binary[path] = error
        except NoColumn as error:
            without_column[path] = error

    # A table or two among many texts is no mistake. A README among many tables is no corpus.
    sizes = {path: path.stat().st_size for path in paths}
    if sum(map(sizes.__getitem__, without_column)) > sum(sizes[s.file.path] for s in sources):
        raise without_column[max(without_column, key=sizes.__getitem__)]
    if not sources:
        raise [*without_column.values(), *binary.values()][0]
    if binary:
        log.warning("Left out %s: %s.", counted(len(binary), "binary file"), listed([*binary]))
    for reason in list(without_column.values())[:MOST_NAMED]:
        log.warning("Left out: %s", reason)
    if len(without_column) > MOST_NAMED:
        log.warning("Left out %s in all for such reasons.", counted(len(without_column), "file"))
    return sources


def _source(file: DataFile, column: str | None) -> Source:
    if column is None:
        if file.kind in ("parquet", "sheet"):
            raise NoColumn(f"{file.path} is a table. Name the text's column with --data.column.")
        return Source(replace(file, kind="text"))
    if file.kind == "text" and column == DataConfig.column and not _starts_with_header(file):
        return Source(file)
    try:
        if file.kind in ("text", "delimited", "sheet"):
            file = file.with_header({name_key(column)}, numbered=column.isdecimal())
        fields: Record = {}
        for _, (_, record) in zip(range(RECORDS_SEARCHED), file.records()):
            fields |= record
            if name := field_for(column, record):
                return Source(file, name)
    except UserError as error:  # it may be a source tree's JSON with comments, say
        raise NoColumn(str(error)) from error
    present = f"only {listed([f'{name[:30]!r}' for name in fields], 20)}" if fields else "no rows"
    raise NoColumn(
        f"{file.path} has no column {column!r}: it has {present}. Name the text's with "
        "--data.column, or give --data.column null to train on the file as it is."
    )


def field_for(column: str, record: Record) -> str | None:
    """The field called `column`, else one nearly called so, else the one at that position."""
    if column in record:
        return column
    near = [name for name in record if name_key(name) == name_key(column)]
    if not near and column.isdecimal() and int(column):
        near = list(record)[int(column) - 1 :]
    return near[0] if near else None


def _starts_with_header(file: DataFile) -> bool:
    """Whether a file with no table's suffix starts with short names, one of which is `text`."""
    with open_text(file.path, file.encoding) as lines:
        first = lines.readline(1000).strip()
    for delimiter in "\t;,|":
        names = [name.strip('"') for name in first.split(delimiter)]
        if len(names) > 1 and not any(" " in name for name in names):
            return any(name_key(name) == DataConfig.column for name in names)
    return False
