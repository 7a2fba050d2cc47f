"""A folder as a table: a subfolder for each class, texts with no class, or RACE's files."""

import logging
from collections.abc import Iterator
from pathlib import Path

from gpt1_jax.config.wording import counted, listed
from gpt1_jax.data.corpus.files import find_files
from gpt1_jax.data.records import Place, Record, identify
from gpt1_jax.data.text import BinaryFile, open_text
from gpt1_jax.errors import require

log = logging.getLogger(__name__)

UNLABELLED = "unsup"  # IMDB's folder of reviews that have no class


def folder_records(
    folder: Path, encoding: str | None, needs_classes: bool
) -> Iterator[tuple[Place, Record]]:
    """Each record's place is its file."""
    files, left_out = {}, []
    for path in find_files(str(folder)):
        try:
            files[path.relative_to(folder)] = identify(path, encoding)
        except BinaryFile:
            left_out.append(path.relative_to(folder))
    race = {name: x for name, x in files.items() if x.kind == "json" and name.suffix == ".txt"}
    if 2 * len(race) > len(files):
        _report(folder, left_out + [name for name in files if name not in race])
        for name, file in race.items():
            yield from ((name.as_posix(), record) for _, record in file.records())
        return

    texts = [name for name, file in files.items() if file.kind == "text"]
    require(
        2 * len(texts) > len(files),
        f"{folder} is a folder with no file for each text. Name the table's own file.",
    )
    deeper = sorted({folder / name.parts[0] for name in texts if len(name.parts) > 2})
    require(
        not deeper,
        f"{folder} has folders within folders. Name one that holds a folder for each class, such "
        f"as {listed(deeper)}.",
    )
    in_classes = [name for name in texts if name.parent.name not in ("", UNLABELLED)]
    if not needs_classes:  # every file gets a prediction
        in_classes = in_classes if in_classes == texts else []
    _report(folder, left_out + sorted(set(files) - set(in_classes or texts)))
    for name in in_classes or texts:
        with open_text(files[name].path, files[name].encoding) as text:
            record = {"file": name.as_posix(), "text": text.read().removesuffix("\n")}
        yield name.as_posix(), record | ({"label": name.parent.name} if in_classes else {})


def _report(folder: Path, left_out: list[Path]) -> None:
    if left_out:
        files = counted(len(left_out), "file")
        log.warning(
            "%s: left out %s with no text or no class: %s.", folder, files, listed(left_out)
        )
