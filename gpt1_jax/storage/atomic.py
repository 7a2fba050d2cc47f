"""Writes that are whole or absent, whenever the process dies."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

# What makes a folder count as a model or a corpus, and so must be the last to appear.
MANIFESTS = ("config.json", "corpus.json")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a hidden name to write a file or a folder at, and then moves that to `path`."""
    path = path.resolve()
    # An empty folder is filled, not replaced: it may be a mount point, or a shell may be in it.
    place = path if path.is_dir() else path.parent
    place.mkdir(parents=True, exist_ok=True)
    partial, lock = (place / f".{path.name}.{end}" for end in ("partial", "lock"))
    with FileLock(lock):
        try:
            remove(partial)  # what a killed process left
            yield partial
            for file in filter(Path.is_file, [partial, *partial.rglob("*")]):
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
            if place == path:
                for file in sorted(partial.iterdir(), key=lambda file: file.name in MANIFESTS):
                    file.replace(path / file.name)
            else:
                partial.replace(path)
        finally:
            remove(partial)
            lock.unlink(missing_ok=True)


def is_vacant(folder: Path) -> bool:
    """Whether the folder is absent, or holds only what an interrupted `replacing` left."""
    leftovers = [f".{folder.resolve().name}.{end}" for end in ("partial", "lock")]
    return not folder.is_file() and all(file.name in leftovers for file in folder.glob("*"))


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
