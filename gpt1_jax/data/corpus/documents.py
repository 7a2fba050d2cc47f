"""Files as a stream of documents, in pieces small enough that no file has to fit in memory."""

import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpt1_jax.data.corpus.sources import Source, field_for
from gpt1_jax.data.records import describe_place
from gpt1_jax.data.text import open_text
from gpt1_jax.data.tokenizer import END
from gpt1_jax.errors import UserError

PIECE = 1 << 16  # characters
# No token spans the step from a word to the white space after it, so a cut there changes none.
UP_TO_LAST_WORD_END = re.compile(r"(?s).*\S(?=\s)")
MARKER_LINE = re.compile(rf"\n[ \t]*{re.escape(END)}[ \t]*(?=\n|\Z)")


class Piece(NamedTuple):
    text: str
    ends_document: bool


def read_pieces(
    sources: Iterable[Source], lines: bool = False, tally: Counter[str] | None = None
) -> Iterator[Piece]:
    """A document is a table's cell, a text file or what markers part it into, or one of `lines`.

    `tally` counts the "markers", and the "empty" records.
    """
    tally, is_empty = Counter() if tally is None else tally, True
    for source in sources:
        pieces = _read_column(source, tally) if source.column else _read_text(source, lines, tally)
        for piece in pieces:
            is_empty = is_empty and not piece.text
            if not is_empty:
                yield piece
                is_empty = piece.ends_document


def fair_sample(pieces: Iterable[Piece], most_bytes: int) -> tuple[list[Piece], int]:
    """Pieces drawn at random and kept in order, and the size of all pieces in bytes."""
    rng, share, size, total = random.Random(0), 1.0, 0, 0
    sample: list[tuple[float, int, Piece]] = []
    for piece in pieces:
        draw, length = rng.random(), len(piece.text.encode())
        total += length
        if draw < share:
            sample.append((draw, length, piece))
            size += length
        while size > most_bytes and len(sample) > 1:
            share *= 0.8
            sample = [entry for entry in sample if entry[0] < share] or [min(sample)]
            size = sum(length for _, length, _ in sample)
    return [piece for _, _, piece in sample], total


def _read_text(source: Source, lines: bool, tally: Counter[str]) -> Iterator[Piece]:
    with open_text(source.file.path, source.file.encoding) as text:
        pieces = _cut(iter(lambda: text.read(PIECE), ""))
        for piece in _split_at_markers(pieces, tally) if source.has_markers else pieces:
            if lines:
                *whole, rest = piece.text.split("\n")
                yield from (Piece(line.rstrip(), True) for line in whole)
                yield Piece(rest.rstrip(), piece.ends_document)
            else:
                yield piece


def _split_at_markers(pieces: Iterable[Piece], tally: Counter[str]) -> Iterator[Piece]:
    """A marker's line ends a document, and the line breaks on both sides go with it."""
    held, starts_document = "\n", True  # as if a marker had come before the file
    for text, is_last in pieces:
        text, held = held + text, ""
        # Pieces end on words. Only the next one tells whether this line holds more than a marker.
        start = text.rfind("\n")
        if not is_last and start >= 0 and text[start:].strip() == END:
            text, held = text[:start], text[start:]
        parts = MARKER_LINE.split(text) if END in text else [text]
        tally["markers"] += len(parts) - 1
        for number, part in enumerate(parts, 1):
            ends_document = is_last or number < len(parts)
            is_blank = starts_document and ends_document and len(parts) > 1 and part.isspace()
            yield Piece("" if is_blank else part[1:] if starts_document else part, ends_document)
            starts_document = ends_document or (starts_document and not part)


def _read_column(source: Source, tally: Counter[str]) -> Iterator[Piece]:
    column = str(source.column)
    for place, record in source.file.records([column]):
        text = _as_text(record.get(field_for(column, record) or column))
        if text is None:
            raise UserError(
                f"{describe_place(source.file.path, place)} holds no text in {column!r}, but "
                f"{record[str(field_for(column, record))]!r:.40}. Set --data.column."
            )
        tally["empty"] += not text
        yield from _cut(text[start : start + PIECE] for start in range(0, len(text), PIECE))


def _as_text(value: object) -> str | None:
    """A list of strings is a text's lines, as in collections of poems."""
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        value = "\n".join(value)
    if value is not None and not isinstance(value, str):
        return None
    # JSON can spell half of a surrogate pair, which is no character.
    text = (value or "").encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text.replace("\r\n", "\n")


def _cut(blocks: Iterable[str]) -> Iterator[Piece]:
    """One document's blocks, cut again between words where there are any."""
    held = ""
    for block in blocks:
        if held:
            word_end = UP_TO_LAST_WORD_END.match(held)
            cut = word_end.end() if word_end else len(held)
            yield Piece(held[:cut], False)
            held = held[cut:]
        held += block
    yield Piece(held, True)
