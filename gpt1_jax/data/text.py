"""Bytes to text, for every file that a user gives us."""

import codecs
import gzip
import io
import logging
import os
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, BinaryIO, TextIO

from gpt1_jax.errors import UserError, require

log = logging.getLogger(__name__)

SAMPLE_BYTES = 1 << 22
LEAST_CONFIDENCE = 0.2


class BinaryFile(UserError):
    pass


class StandardInput(type(Path())):  # type: ignore[misc]
    """Standard input as a file that can be read several times.

    It is kept in a file with no name, so that no copy outlasts the process.
    """

    def open(self, mode: str = "rb") -> BinaryIO:
        self._copy.seek(0)
        return os.fdopen(os.dup(self._copy.fileno()), "rb")

    @cached_property
    def _copy(self) -> IO[bytes]:
        copy = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        shutil.copyfileobj(sys.stdin.buffer, copy)
        return copy


@contextmanager
def open_text(
    path: Path, encoding: str | None = None, newline: str | None = None
) -> Iterator[TextIO]:
    """Opens a text file, gzipped or not, with no BOM. `newline` is as for `open`."""
    encoding = encoding or encoding_of(path)
    try:
        with open_bytes(path) as raw:
            text = io.TextIOWrapper(raw, encoding, newline=newline)
            if text.read(1) != "\ufeff":
                text.seek(0)
            yield text
    except UnicodeError as error:
        raise UserError(
            f"{path} is not all {encoding} text ({error}). Name its encoding with --data.encoding."
        ) from error


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Each line, ending in "\\n". A lone CR is text, unless the file ends its lines that way."""
    with open_text(path, encoding, newline="") as file:
        has_line_feeds = "\n" in re.sub(r'"[^"]*"', "", file.read(SAMPLE_BYTES))
    with open_text(path, encoding, "\n" if has_line_feeds else None) as file:
        yield from (line.rstrip("\r\n") + "\n" for line in file)


def encoding_of(path: Path, named: str | None = None) -> str:
    """UTF-8 is read as such, and any other text as `named`, or else as chardet guesses."""
    sample = first_bytes(path)
    if is_utf8(sample, tolerant=not named):
        return named if named and sample.isascii() else "utf-8"

    if sample.startswith(b"\x1f\x8b"):
        raise BinaryFile(f"{path} is binary (gzip). If it holds text, end its name with .gz.")

    import chardet

    era = chardet.EncodingEra.MODERN_WEB
    guess = chardet.detect(sample, encoding_era=era, max_bytes=SAMPLE_BYTES, prefer_superset=True)
    if not guess["encoding"]:
        raise BinaryFile(f"{path} is binary ({guess['mime_type']}), not text.")
    encoding = codecs.lookup(guess["encoding"]).name
    if sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return encoding
    if named:
        return named
    # For English, the confidence is in the language, whatever the few other bytes may stand for.
    require(
        not _pairs_up(sample) if encoding == "cp1252" else guess["confidence"] >= LEAST_CONFIDENCE,
        f"{path} is not UTF-8, and its encoding is unsure. Name it with "
        "--data.encoding: cp1252 for Western text from Windows, gb18030 for Chinese.",
    )
    log.warning("Reading %s as %s. If that is wrong, set --data.encoding.", path, encoding)
    return encoding


def first_bytes(path: Path, count: int | None = None) -> bytes:
    with open_bytes(path) as raw:
        return raw.read(count or SAMPLE_BYTES)


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    require(not path.is_fifo(), f"{path} is a pipe. Save its content to a file first.")
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw:
            yield raw  # type: ignore[misc]
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is a damaged gzip file ({error}).") from error


def _pairs_up(sample: bytes) -> bool:
    """Common Chinese characters are two high bytes each; accents and quotes stand alone."""
    paired = sum(map(len, re.findall(rb"[\xa1-\xf7][\xa1-\xfe]", sample)))
    return 3 * paired > 2 * len(re.findall(rb"[\x80-\xff]", sample))


def is_utf8(sample: bytes, tolerant: bool = True) -> bool:
    """chardet takes a log with colour codes for binary, and UTF-8 with a bad byte for Latin-1.

    A `tolerant` answer overlooks a few bad bytes, so that reading the file then names them.
    """
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    text = decoder.decode(sample, final=len(sample) < SAMPLE_BYTES)
    bad_bytes = len(sample) - len(text.encode()) - len(decoder.getstate()[0])
    allowed = (len(text) - len(text.encode("ascii", "ignore"))) // 4 if tolerant else 0
    return bad_bytes <= allowed and 100 * sample.count(0) <= len(sample)
