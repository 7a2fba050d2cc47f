"""Tokenize a corpus once, into a folder of flat arrays that opening.py maps into memory."""

import hashlib
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from gpt1_jax.config import DataConfig
from gpt1_jax.config.wording import counted
from gpt1_jax.data.corpus.documents import Piece, fair_sample, read_pieces
from gpt1_jax.data.corpus.sources import Source, Sources, find_sources
from gpt1_jax.data.tokenizer import END, Tokenizer, report_unknown
from gpt1_jax.errors import UserError, require
from gpt1_jax.storage import cache
from gpt1_jax.storage.atomic import is_vacant, replacing

log = logging.getLogger(__name__)

FORMAT = 1
MANIFEST = "corpus.json"
BATCH_CHARACTERS = 1 << 20
BPE_SAMPLE_BYTES = 1 << 24
BPE_SAMPLE_BYTES_A_TOKEN = 1 << 10  # of the vocabulary; a small one is settled by less text
# A BPE's training takes memory for each distinct word, and time for the square of its length.
# Where there are no spaces, as in Chinese, whole phrases are words and few of them repeat.
UNSPACED_SAMPLE_BYTES = 1 << 22
LONG_WORD = re.compile(r"(\S{32}|\s{64})")


def prepare(
    config: DataConfig,
    tokenizer: Tokenizer | None,
    out: Path | None = None,
    sources: Sources | None = None,
) -> Path:
    """Without a `tokenizer`, makes the kind that the config names. Without `out`, caches."""
    sources = sources or find_sources(config)
    key, lines = _cache_key(sources, config, tokenizer), config.format == "lines"
    is_cached, out = out is None, out or cache.entry("corpora", key)
    names = {"train": config.path, "val": config.val_path}

    # Hosts may share the cache. One of them tokenizes, while the others wait.
    with FileLock(out.with_name(f".{key}.making")) if is_cached else nullcontext():
        if is_prepared(out) and (manifest := read_manifest(out)).get("key") == key:
            for split, counts in manifest["splits"].items():
                _report(counts, names[split])
            return out
        require(is_vacant(out), f"{out} already holds something else. Choose another --out.")
        log.info("Tokenizing %s", config.path)
        tokenizer = tokenizer or _make_tokenizer(sources, config)
        dtype = "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"
        with replacing(out) as folder:
            folder.mkdir()
            splits = {}
            for split in sources:
                splits[split] = _write(sources[split], lines, tokenizer, dtype, folder / split)
                require(splits[split], f"{names[split]} is empty: it holds no text.")
                _report(splits[split], names[split])
            manifest = {"format": FORMAT, "key": key, "dtype": dtype, "splits": splits}
            texts = tokenizer.files() | {
                MANIFEST: json.dumps(manifest | {"lines": lines}, indent=2)
            }
            for name, text in texts.items():
                (folder / name).write_text(text, encoding="utf-8")
    if is_cached:
        cache.trim()
    return out


def is_prepared(folder: Path) -> bool:
    return (folder / MANIFEST).exists() and (folder / "tokenizer.json").exists()


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        is_newer = manifest["format"] > FORMAT
    except (ValueError, TypeError, KeyError) as error:
        raise damaged(folder / MANIFEST) from error
    require(not is_newer, f"{folder} is from a newer release. Upgrade gpt1-jax.")
    return manifest


def damaged(file: Path) -> UserError:
    return UserError(
        f"{file} is damaged, missing or cut short. Delete its folder and prepare the corpus again."
    )


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def whole_text(sources: Sources, lines: bool) -> Iterator[str]:
    """The text of every split, in long strings."""
    pieces = read_pieces([source for split in sources.values() for source in split], lines)
    return ("".join([piece.text for piece in batch]) for batch in _batches(pieces))


def _report(counts: dict[str, Any], name: object) -> None:
    """The counts are stored, so that a cached corpus gives the notices of a fresh one."""
    report_unknown(counts["unknown"], counts["tokens"] - counts["documents"], name)
    if counts["markers"]:
        markers = counted(counts["markers"], "line")
        log.warning("%s: took %s of only %s as the ends of documents.", name, markers, END)
    if counts["empty"]:
        log.warning("%s: left out %s with no text.", name, counted(counts["empty"], "record"))


def _cache_key(sources: Sources, config: DataConfig, given: Tokenizer | None) -> str:
    contents = {
        split: [
            (file_digest(s.file.path), s.file.kind, s.file.encoding, s.column, s.has_markers)
            for s in sources[split]
        ]
        for split in sources
    }
    tokenizer = given.fingerprint if given else (config.tokenizer, config.vocab_size)
    recipe = [FORMAT, contents, tokenizer, config.format, *(given.markers.items() if given else ())]
    return hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:24]


def _make_tokenizer(sources: Sources, config: DataConfig) -> Tokenizer:
    lines = config.format == "lines"
    if config.tokenizer == "char":
        return Tokenizer.of_characters(whole_text(sources, lines))
    most = min(BPE_SAMPLE_BYTES, BPE_SAMPLE_BYTES_A_TOKEN * config.vocab_size)
    sample, _ = fair_sample(read_pieces(sources["train"], lines), most)
    unspaced = sum(len(text.encode()) - 8 * text.count(" ") for text, _ in sample)
    if unspaced > UNSPACED_SAMPLE_BYTES:
        size = sum(len(text.encode()) for text, _ in sample)
        sample, _ = fair_sample(sample, size * UNSPACED_SAMPLE_BYTES // unspaced)
    texts = (part for piece in sample for part in LONG_WORD.split(piece.text) if part)
    return Tokenizer.train_bpe(texts, config.vocab_size)


def _write(
    sources: list[Source], lines: bool, tokenizer: Tokenizer, dtype: str, stem: Path
) -> dict[str, Any]:
    """Writes the ids, with a separator after each document, and where each document ends.

    Returns their counts, or nothing if there is no text.
    """
    counts, has_text = Counter(markers=0, empty=0), False
    tokens_path, ends_path = stem.with_suffix(".tokens"), stem.with_suffix(".ends")
    with tokens_path.open("wb") as tokens_file, ends_path.open("wb") as ends_file:
        for batch in _batches(read_pieces(sources, lines, counts)):
            texts = [piece.text for piece in batch]
            ids, ends = tokenizer.encode_joined(texts)
            ends = ends[[piece.ends_document for piece in batch]]
            ids = np.insert(ids, ends, tokenizer.separator_id)
            ends = counts["tokens"] + ends + np.arange(1, len(ends) + 1)
            tokens_file.write(ids.astype(dtype).data)
            ends_file.write(ends.astype("<i8").data)
            counts.update(tokens=len(ids), documents=len(ends), bytes=len("".join(texts).encode()))
            counts.update(unknown=tokenizer.count_unknown(ids))
            has_text = has_text or any(text.strip() for text in texts)
    return {**counts, "sha256": file_digest(tokens_path)} if has_text else {}


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text)
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
