"""Bytes to text, for every file that a user gives us."""

import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import charset_normalizer

from gpt1_jax.errors import UserError

log = logging.getLogger(__name__)

# Left to choose among all code pages, the library misreads English books.
GUESSABLE_ENCODINGS = ["utf_8", "utf_16", "cp1252", "gb18030"]
SAMPLE_BYTES = 1 << 22


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Open a text file, gzipped or not, with no BOM and with "\\n" line ends."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw:
            encoding = encoding or _encoding_of(raw.read(SAMPLE_BYTES), path)
            raw.seek(0)
            text = io.TextIOWrapper(raw, encoding)
            if text.read(1) != "\ufeff":
                text.seek(0)
            yield text
    except UnicodeError as error:
        raise UserError(
            f"{path} is not all {encoding} text ({error}). Name its encoding with --data.encoding."
        ) from error
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is a damaged gzip file ({error}).") from error


def _encoding_of(sample: bytes, path: Path) -> str:
    if len(sample) == SAMPLE_BYTES:
        sample = _whole_characters(sample)
    guess = charset_normalizer.from_bytes(
        sample, cp_isolation=GUESSABLE_ENCODINGS, preemptive_behaviour=False
    ).best()
    if guess is None or "\0" in str(guess):
        raise UserError(
            f"{path} is binary, or text in none of UTF-8, UTF-16, Windows-1252 and GB18030. "
            "If it is text, name its encoding with --data.encoding."
        )
    if guess.encoding != "utf_8":
        log.info("Reading %s as %s.", path, guess.encoding)
    return guess.encoding


def _whole_characters(sample: bytes) -> bytes:
    """Shorten a sample so that it does not end inside a character."""
    end = re.search(rb"(?s)\A(?:..)*(?=[\x00-\x2f]|\xe3\x80\x82|\xa1\xa3)", sample[-4096:])
    return sample[: len(sample) - 4096 + end.end()] if end else sample
