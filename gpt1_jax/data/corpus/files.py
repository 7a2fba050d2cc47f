"""From `data.path` to the files that it means."""

import glob
import hashlib
import http.client
import logging
import os
import re
import shutil
import string
import urllib.parse
import urllib.request
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from gpt1_jax.config.wording import listed
from gpt1_jax.errors import UserError, require
from gpt1_jax.storage import cache as user_cache
from gpt1_jax.storage.atomic import replacing

log = logging.getLogger(__name__)

# Beside a tokenizer.json, each of these marks a folder as a run, a model or a prepared corpus.
NOT_TEXTS = ("metrics.jsonl", "model.safetensors", "train.tokens")


def find_files(name: str) -> list[Path]:
    """A file, a folder's files, a glob's matches, a URL, or "pydoc". Each file comes once."""
    if is_url(name):
        key = hashlib.sha256(name.encode()).hexdigest()[:16]
        return [download(name, user_cache.entry("downloads", key))]
    path = Path(name).expanduser()
    if path.is_file():
        return [path]
    if name == "pydoc" and not path.is_dir():
        return [_python_manual()]
    left_out: dict[str, list[Path]] = {}
    if path.is_dir():
        found = list(_walk(path, left_out))
    else:
        matches = map(Path, glob.iglob(str(path), recursive=True))  # noqa: PTH207
        found = [match for match in matches if match.is_file()]

    is_ours = cache(_is_ours)
    files: dict[tuple[int, int], Path] = {}
    for file in sorted(found, key=lambda file: (file.resolve() != file.absolute(), file)):
        status = file.stat()
        if any(map(is_ours, file.parents)) and not path.is_dir():
            left_out.setdefault("part of a model or a prepared corpus", []).append(file)
        elif files.setdefault((status.st_dev, status.st_ino or hash(file)), file) != file:
            left_out.setdefault("a link to what is read already", []).append(file)
    for reason, paths in left_out.items():
        log.warning("Left out as %s: %s.", reason, listed(paths))
    require(files, f"Found no file at {name}. Give a text file, a folder, a glob or a URL.")
    return sorted(files.values())


def _walk(root: Path, left_out: dict[str, list[Path]]) -> Iterator[Path]:
    """Links to folders are followed last, and only if they lead somewhere new."""
    folders, links, seen = [root], [], set()  # type: ignore[var-annotated]
    while folders or links:
        folder = (folders or links).pop()
        if folder.resolve() in seen:
            left_out.setdefault("a link to what is read already", []).append(folder)
        elif not os.access(folder, os.R_OK | os.X_OK):
            left_out.setdefault("not readable", []).append(folder)
        elif _is_ours(folder):
            left_out.setdefault("part of a model or a prepared corpus", []).append(folder)
        else:
            seen.add(folder.resolve())
            for path in sorted(folder.iterdir()):
                if path.name.startswith("."):
                    left_out.setdefault("hidden", []).append(path)
                elif path.is_dir():
                    (links if path.is_symlink() else folders).append(path)
                elif path.is_file():
                    yield path
                else:
                    left_out.setdefault("a broken link, or no file", []).append(path)


def _is_ours(folder: Path) -> bool:
    return (folder / "tokenizer.json").exists() and any((folder / x).exists() for x in NOT_TEXTS)


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def download(url: str, folder: Path) -> Path:
    if earlier := next(folder.glob("[!.]*"), None):
        return earlier
    log.info("Downloading %s", url)
    try:
        address = urllib.parse.quote(url, safe=string.punctuation)
        with urllib.request.urlopen(address, timeout=30) as response:
            require(
                response.headers.get_content_type() != "text/html",
                f"{url} is a web page. Give the address of the raw file.",
            )
            path = folder / _file_name(response)
            with replacing(path) as partial, partial.open("wb") as file:
                shutil.copyfileobj(response, file)
                if response.length:
                    raise http.client.IncompleteRead(b"", response.length)
    except (OSError, http.client.HTTPException, UnicodeError) as error:
        raise UserError(
            f"Cannot download {url} ({error}). Give a local copy with --data.path."
        ) from error
    return path


def _file_name(response: http.client.HTTPResponse) -> str:
    """A name to keep a download under. Its suffix comes from the address after redirection."""
    name = urllib.parse.urlsplit(response.url).path.rpartition("/")[2]
    name = re.sub(r"[^\w.-]", "_", name)[-60:].lstrip(".") or "text"
    is_gzipped = response.headers.get("Content-Encoding", "").lower() in ("gzip", "x-gzip")
    return f"{name.removesuffix('.gz')}.gz" if is_gzipped else name


def _python_manual() -> Path:
    from pydoc_data.topics import topics

    # Topics repeat each other's paragraphs, which would leak into validation.
    paragraphs: dict[str, str] = {}
    for paragraph in re.split(r"\n\s*\n", "\n\n".join(topics.values())):
        paragraphs.setdefault(" ".join(paragraph.split()), paragraph)
    path = user_cache.section("downloads") / "pydoc.txt"
    with replacing(path) as partial:
        partial.write_text("\n\n".join(paragraphs.values()), encoding="utf-8")
    return path
