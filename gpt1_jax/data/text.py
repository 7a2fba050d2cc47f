"""Bytes to text, for every file that a user gives us."""

import codecs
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

from gpt1_jax.config import require
from gpt1_jax.errors import UserError

log = logging.getLogger(__name__)

# Left to choose among all code pages, the library misreads English books.
GUESSABLE_ENCODINGS = ["utf_16", "cp1252", "gb18030"]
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
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except io.UnsupportedOperation as error:
        raise UserError(f"{path} is a pipe. Save its content to a file first.") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is a damaged gzip file ({error}).") from error


def _encoding_of(sample: bytes, path: Path) -> str:
    if _is_utf8(sample):  # needs no guess, and the library takes emoji and symbols for noise
        return "utf-8"
    if len(sample) == SAMPLE_BYTES:
        is_wide = sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        sample = _whole_characters(sample, "utf-16" if is_wide else "gb18030")
    guess = charset_normalizer.from_bytes(
        sample, cp_isolation=GUESSABLE_ENCODINGS, preemptive_behaviour=False
    ).best()
    if guess is None or "\0" in str(guess):
        raise UserError(
            f"{path} is binary, or text in none of UTF-8, UTF-16 with a BOM, Windows-1252 and "
            "GB18030. If it is text, name its encoding with --data.encoding."
        )
    require(  # the library takes a few Chinese words among ASCII for accented letters
        guess.encoding != "cp1252" or not _pairs_up(sample),
        f"{path} may be Windows-1252 or GB18030. Give --data.encoding cp1252 or gb18030.",
    )
    log.warning("Reading %s as %s. If that is wrong, set --data.encoding.", path, guess.encoding)
    return guess.encoding


def _is_utf8(sample: bytes) -> bool:
    """UTF-8 with a few bad bytes counts: it should be refused, not read as another encoding."""
    if len(sample) == SAMPLE_BYTES:
        sample = _whole_characters(sample, "utf-8")
    text = sample.decode("utf-8", "ignore")
    bad_bytes = len(sample) - len(text.encode())
    non_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return 4 * bad_bytes <= non_ascii and 100 * sample.count(0) <= len(sample)


def _pairs_up(sample: bytes) -> bool:
    """Common Chinese characters are two high bytes each; accents and quotes stand alone."""
    paired = sum(map(len, re.findall(rb"[\xa1-\xf7][\xa1-\xfe]", sample)))
    return 3 * paired > 2 * len(re.findall(rb"[\x80-\xff]", sample))


def _whole_characters(sample: bytes, encoding: str) -> bytes:
    """Shorten a sample so that it does not end inside a character."""
    decoder = codecs.getincrementaldecoder(encoding)("ignore")
    decoder.decode(sample)
    return sample.removesuffix(decoder.getstate()[0])
