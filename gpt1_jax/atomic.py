"""Writes that are whole or absent, whenever the process dies."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a hidden name beside `path` to write a file or folder at, then renames it."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial, lock = (path.with_name(f".{path.name}.{end}") for end in ("partial", "lock"))
    with FileLock(lock):
        try:
            remove(partial)  # what a killed process left
            yield partial
            for file in partial.rglob("*") if partial.is_dir() else [partial]:
                if file.is_file():
                    with file.open("rb+") as written:
                        os.fsync(written.fileno())
            partial.replace(path)
        finally:
            remove(partial)
            lock.unlink(missing_ok=True)


def is_vacant(folder: Path) -> bool:
    return not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
