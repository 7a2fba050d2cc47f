"""From `data.path` to the files that it means."""

import glob
import hashlib
import http.client
import logging
import re
import shutil
import urllib.parse
import urllib.request
from pathlib import Path

from gpt1_jax.atomic import replacing
from gpt1_jax.config import require
from gpt1_jax.errors import UserError
from gpt1_jax.runtime import cache_dir

log = logging.getLogger(__name__)


def find_files(name: str) -> list[Path]:
    """A file, a folder's files but the hidden ones, a glob's matches, a URL, or "pydoc"."""
    if name.startswith(("http://", "https://")):
        return [_download(name)]
    path = Path(name).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        pattern = f"{glob.escape(str(path))}/**"
    elif name == "pydoc":
        return [_python_manual()]
    else:
        pattern = str(path)
    matches = map(Path, glob.iglob(pattern, recursive=True))  # noqa: PTH207 (skips hidden files)
    found = [match for match in matches if match.is_file()]
    # Runs, exports and prepared corpora may lie among the texts. Each has a tokenizer.
    ours = {file.parent for file in found if file.name == "tokenizer.json"}
    files = sorted(file for file in found if ours.isdisjoint(file.parents))
    require(files, f"Found no file at {name}. Give a text file, a folder, a glob or a URL.")
    return files


def _download(url: str) -> Path:
    name = Path(urllib.parse.urlsplit(url).path).name.lstrip(".") or "text"
    path = cache_dir() / "downloads" / hashlib.sha256(url.encode()).hexdigest()[:16] / name
    if not path.exists():
        log.info("Downloading %s", url)
        try:
            with urllib.request.urlopen(url, timeout=30) as response:
                require(
                    response.headers.get_content_type() != "text/html",
                    f"{url} is a web page. Give the address of the raw file.",
                )
                with replacing(path) as partial, partial.open("wb") as file:
                    shutil.copyfileobj(response, file)
                    if response.length:
                        raise http.client.IncompleteRead(b"", response.length)
        except (OSError, http.client.HTTPException) as error:
            raise UserError(
                f"Cannot download {url} ({error}). Give a local copy with --data.path."
            ) from error
    return path


def _python_manual() -> Path:
    from pydoc_data.topics import topics

    # Topics repeat each other's paragraphs, which would leak into validation.
    paragraphs: dict[str, str] = {}
    for paragraph in re.split(r"\n\s*\n", "\n\n".join(topics.values())):
        paragraphs.setdefault(" ".join(paragraph.split()), paragraph)
    path = cache_dir() / "downloads" / "pydoc.txt"
    with replacing(path) as partial:
        partial.write_text("\n\n".join(paragraphs.values()), encoding="utf-8")
    return path
