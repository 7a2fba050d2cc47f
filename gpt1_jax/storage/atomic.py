"""Writes that are whole or absent, whenever the process dies."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
    if not os.access(place, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(place))
    with FileLock(lock):
        try:
            remove(partial)  # what a killed process left
            mode = _mode_for(path, partial)
            yield partial
            for file in filter(Path.is_file, [partial, *partial.rglob("*")]):
                with suppress(OSError):  # some file systems have no modes
                    file.chmod(mode)  # safetensors makes its files private
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
            if place == path:
                for file in sorted(partial.iterdir(), key=lambda file: file.name in MANIFESTS):
                    file.replace(path / file.name)
            else:
                partial.replace(path)
        finally:
            remove(partial)
            with suppress(OSError):  # Windows cannot while it is held, and removes it on release
                lock.unlink()


def _mode_for(path: Path, scratch: Path) -> int:
    """The mode of the file that is being replaced, or else what the umask gives a new one."""
    scratch.touch()
    mode = (path if path.is_file() else scratch).stat().st_mode
    scratch.unlink()
    return mode & 0o777


def is_vacant(folder: Path) -> bool:
    """Whether the folder is absent, or holds only what an interrupted `replacing` left."""
    leftovers = [f".{folder.resolve().name}.{end}" for end in ("partial", "lock")]
    return not folder.is_file() and all(file.name in leftovers for file in folder.glob("*"))


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
