"""The cache of corpora, downloads and compiled programs: private to its user, and bounded."""

import logging
import os
import platform
import re
import time
import zlib
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from gpt1_jax.errors import UserError, require
from gpt1_jax.runtime import processor_features
from gpt1_jax.storage.atomic import remove

log = logging.getLogger(__name__)

USUAL_GIGABYTES = 20
SECONDS_BETWEEN_TRIMS = 3600
# Only what has a name of our making is ever deleted, whatever else the folder may hold.
OUR_NAMES = re.compile(r"[0-9a-f]{16,24}|.*-[0-9a-f]{64}(-cache)?")

_held: dict[Path, FileLock] = {}  # the entries that this process uses


def cache_dir() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("GPT1_CACHE") or home / "gpt1").expanduser().resolve()


def section(name: str) -> Path:
    """A folder of the cache. Tokens decode back to the text, so nobody else may open it."""
    folder = cache_dir() / name
    try:
        cache_dir().mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        with suppress(OSError):  # it may be a team's, and have another owner
            folder.chmod(0o700)
        (folder / ".used").touch()
    except OSError as error:
        raise UserError(
            f"Cannot write the cache in {cache_dir()}: {error.strerror}. "
            "Set GPT1_CACHE to a folder that you can write in."
        ) from error
    return folder


def entry(name: str, key: str) -> Path:
    """A place in a section, which is safe from eviction for as long as this process lives."""
    path = section(name) / key
    if path not in _held:
        with FileLock(path.parent / ".lock"):
            lock = FileLock(
                path.with_name(f".{key}.{os.urandom(6).hex()}.held"), thread_local=False
            )
            _held[path] = lock
            lock.acquire()
            with suppress(FileNotFoundError):
                os.utime(path)
    return path


def trim(at_once: bool = True) -> None:
    """Deletes what has gone unused for longest, until the cache is within its size."""
    stamp = section("xla") / ".trimmed"
    if (
        not at_once
        and stamp.exists()
        and time.time() - stamp.stat().st_mtime < SECONDS_BETWEEN_TRIMS
    ):
        return
    stamp.touch()
    limit = os.environ.get("GPT1_CACHE_GB", str(USUAL_GIGABYTES))
    require(re.fullmatch(r"\d+\.?\d*", limit), f"GPT1_CACHE_GB must be a number, not {limit!r}.")
    entries = {}
    for pattern in "corpora/*", "downloads/*", "xla/*/*":
        for path in cache_dir().glob(pattern):
            with suppress(FileNotFoundError):  # another process is trimming too
                if OUR_NAMES.fullmatch(path.name):
                    size = sum(file.stat().st_size for file in [path, *path.glob("*")])
                    entries[path] = path.stat().st_mtime, size
    excess = sum(size for _, size in entries.values()) - float(limit) * 1e9
    for path in sorted(entries, key=entries.__getitem__):
        if excess > 0 and _evict(path):
            excess -= entries[path][1]


def _evict(path: Path) -> bool:
    """A compiled program is read at once and can be made again, so only the others are held."""
    try:
        with FileLock(path.parent / ".lock"):
            for held in path.parent.glob(f".{path.name}.*.held"):
                with FileLock(held).acquire(blocking=False):
                    pass  # its process has ended
                held.unlink(missing_ok=True)
            # Renamed first, so that a half-deleted corpus is never taken for a whole one.
            remove(path.rename(path.with_name(os.urandom(8).hex())))
    except (Timeout, OSError):
        return False
    return True


def cache_compilations() -> None:
    """Keeps JAX's compiled programs on disk, unless the user has set that up already."""
    import jax

    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        try:
            # A home folder may serve several machines. Those with equal processors share their
            # programs, which matters since only the first host of a run writes any.
            processor = " ".join(sorted(processor_features())) or platform.node()
            folder = section("xla") / f"{zlib.crc32(processor.encode()):08x}"
        except UserError as error:
            log.warning("%s Until then, every command compiles anew.", error)
            return
        trim(at_once=False)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
