"""Resuming a run of format 1, which recorded neither its request nor how it read its files.

This is what a command meant when such a run began. Stored runs rely on it, so it never changes.
"""

import glob
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpt1_jax.config import Config, DataConfig, Task
from gpt1_jax.config.loading import load_config
from gpt1_jax.data.corpus.files import find_files
from gpt1_jax.data.corpus.sources import Source, Sources, without_overlap
from gpt1_jax.data.records import KIND_BY_SUFFIX, DataFile, suffix_of
from gpt1_jax.data.tables.holding_out import held_out_count
from gpt1_jax.data.tables.tasks import TableRow, read_table_for
from gpt1_jax.data.text import first_bytes, is_utf8
from gpt1_jax.errors import UserError
from gpt1_jax.storage.run_folder import FORMAT_1_SETTINGS, differences, run_settings
from gpt1_jax.training.resuming import sets_length


def as_started(config: Config, stored: dict[str, Any]) -> Config | None:
    """The config that this command made then, if the stored run has its settings."""
    given = config.given()
    if config.origin and config.origin.is_default and not config.init:
        try:
            config = load_config("quickstart", given)
        except UserError:
            return None
    config = config.changed({k: v for k, v in FORMAT_1_SETTINGS.items() if k not in given})
    if not config.out and config.init != stored["init"]:
        return None
    train, old = config.train, stored["train"]
    is_other_length = (train.steps, train.epochs) != (old["steps"], old["epochs"])
    if config.data.column != stored["data"]["column"] or (
        is_other_length and not (config.out or sets_length(given))
    ):
        return None
    # These follow from the corpus and the first weights, and are compared once those are read.
    derived = ("run.", "data.format", "model." if config.init else "model.vocab_size")
    if any(not key.startswith(derived) for key in differences(stored, run_settings(config))):
        return None
    return config


def sources(config: DataConfig) -> Sources:
    """Every file was text, markers and all, unless its suffix said JSON Lines or Parquet."""

    def source(path: Path) -> Source:
        kind = KIND_BY_SUFFIX.get(suffix_of(path), "text")
        if kind == "parquet":
            return Source(DataFile(path, kind), config.column)
        encoding = config.encoding or _encoding_of(path)
        if suffix_of(path) in (".jsonl", ".ndjson"):
            return Source(DataFile(path, kind, encoding), config.column)
        return Source(DataFile(path, "text", encoding), has_markers=False)

    names = {"train": config.path, "val": config.val_path}
    files = without_overlap({split: _files(name) for split, name in names.items() if name})
    return {split: list(map(source, paths)) for split, paths in files.items()}


def may_be_finetuning_of(config: Config, stored: dict[str, Any]) -> bool:
    """Its fingerprint of the first weights was a sample, so the model's name has to agree too."""
    unlike = differences(stored, run_settings(config))
    return (
        stored["run"]["format"] == 1
        and bool(stored["run"]["task"])
        and bool(config.out or config.init == stored["init"])
        and all(key.startswith(("run.", "model.")) for key in unlike)
    )


def table_readings(config: Config, task: Task) -> Iterator[tuple[list[TableRow], list[TableRow]]]:
    """The training and validation rows. In CSV, a lone CR was read as a line break."""

    # It also took the comma of a label such as 1,000 for a decimal point.
    with_commas = [x.replace(".", ",") if "." in x else f"{x},000" for x in task.classes]
    spellings = (*task.classes, *with_commas)

    def read(name: str | None) -> list[TableRow]:
        path = Path(name or "").expanduser()
        is_text = path.is_file() and KIND_BY_SUFFIX.get(suffix_of(path)) != "parquet"
        encoding = config.data.encoding or (_encoding_of(path) if is_text else None)
        rows = read_table_for(replace(task, classes=spellings), name, encoding) if name else []
        if task.classes:
            rows = [replace(row, label=int(row.label or 0) % len(task.classes)) for row in rows]
        return rows

    def without_cr(rows: list[TableRow]) -> list[TableRow]:
        def mended(cells: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(cell.replace("\r", "\n") for cell in cells)

        return [replace(x, texts=mended(x.texts), choices=mended(x.choices)) for x in rows]

    train, val = read(config.task.train), read(config.task.val)
    yield train, val
    yield without_cr(train), without_cr(val)


def hold_out(rows: list[TableRow], config: DataConfig) -> tuple[list[TableRow], list[TableRow]]:
    """Rows were held out at random, whatever their texts and classes."""
    count = held_out_count(len(rows), config.val_fraction)
    shuffled = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]
    return shuffled[count:], shuffled[:count]


def _files(name: str) -> list[Path]:
    """Format 1 followed every link, and so read a file once for each link that led to it."""
    path = Path(name).expanduser()
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    matches = map(Path, glob.iglob(pattern, recursive=True))  # noqa: PTH207
    found = [] if path.is_file() else [match for match in matches if match.is_file()]
    ours = {file.parent for file in found if file.name == "tokenizer.json"}
    return sorted(file for file in found if ours.isdisjoint(file.parents)) or find_files(name)


def _encoding_of(path: Path) -> str | None:
    import chardet

    sample, known = first_bytes(path), ["utf-16", "cp1252", "gb18030"]
    if is_utf8(sample):
        return "utf-8"
    return chardet.detect(sample, max_bytes=len(sample), include_encodings=known)["encoding"]
