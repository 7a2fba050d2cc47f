"""A tokenized corpus, mapped into memory and split for training and validation."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt1_jax.config import DataConfig
from gpt1_jax.data.corpus.prepare import (
    MANIFEST,
    damaged,
    file_digest,
    is_prepared,
    prepare,
    read_manifest,
)
from gpt1_jax.data.corpus.sources import Sources
from gpt1_jax.data.corpus.splits import Split, hold_out
from gpt1_jax.data.tokenizer import Tokenizer, report_unknown
from gpt1_jax.errors import UserError, require


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: Split
    val: Split | None
    fingerprint: str

    @property
    def is_lines(self) -> bool:
        return self.train.is_lines

    def with_validation(self, config: DataConfig) -> "Corpus":
        """Holds text out, unless the corpus has brought its own for that."""
        if self.val:
            return self
        train, val = hold_out(self.train, config.val_fraction, config.split)
        return replace(self, train=train, val=val)


def is_tokenized(config: DataConfig) -> bool:
    path = Path(config.path or "-").expanduser()
    return _is_nanogpts(path) or is_prepared(path)


def open_corpus(
    config: DataConfig,
    tokenizer: Tokenizer | None,
    sources: Sources | None = None,
    out: Path | None = None,
) -> Corpus:
    """Opens `data.path`. Text is tokenized first, into `out` or else into the cache."""
    if not is_tokenized(config):
        return _open_prepared(prepare(config, tokenizer, out, sources))
    path = Path(str(config.path)).expanduser()
    if _is_nanogpts(path):
        corpus = _open_nanogpt(path, config, tokenizer)
    else:
        require(
            not config.val_path,
            f"{path} is already tokenized. Give --data.val_path to gpt1 prepare instead.",
        )
        corpus = _open_prepared(path)
        require(
            tokenizer is None or tokenizer.fingerprint == corpus.tokenizer.fingerprint,
            f"{path} was prepared with another tokenizer. Prepare it with --data.tokenizer MODEL.",
        )
        unknown = sum(map(corpus.tokenizer.count_unknown, corpus.train.chunks()))
        report_unknown(unknown, len(corpus.train.tokens), path)
    require(
        corpus.is_lines or config.format == "text",
        f"{path} was tokenized as running text. Prepare it with --data.format lines.",
    )
    return corpus


def _is_nanogpts(path: Path) -> bool:
    return (path / "train.bin").exists() or (path.suffix == ".bin" and path.is_file())


def _open_prepared(folder: Path) -> Corpus:
    manifest, tokenizer = read_manifest(folder), Tokenizer.from_file(folder / "tokenizer.json")
    try:
        splits = {
            name: _open_split(folder / name, manifest, counts, tokenizer)
            for name, counts in manifest["splits"].items()
        }
        fingerprint = "+".join(counts["sha256"][:16] for counts in manifest["splits"].values())
        return Corpus(tokenizer, splits["train"], splits.get("val"), fingerprint)
    except (KeyError, TypeError, AttributeError) as error:
        raise damaged(folder / MANIFEST) from error


def _open_split(stem: Path, manifest: dict[str, Any], counts: dict, tokenizer: Tokenizer) -> Split:
    tokens = _map(stem.with_suffix(".tokens"), manifest["dtype"], counts["tokens"])
    if file_digest(stem.with_suffix(".tokens")) != counts["sha256"]:
        raise damaged(stem.with_suffix(".tokens"))
    ends = _map(stem.with_suffix(".ends"), "<i8", counts["documents"])
    is_ordered = (np.diff(ends, prepend=0) > 0).all() and ends[-1] == len(tokens)
    if not (is_ordered and (tokens[ends - 1] == tokenizer.separator_id).all()):
        raise damaged(stem.with_suffix(".ends"))
    # Running text has separators between documents, and none after the last.
    lines = manifest["lines"]
    return Split(tokens if lines else tokens[:-1], ends, lines, counts["bytes"])


def _open_nanogpt(path: Path, config: DataConfig, tokenizer: Tokenizer | None) -> Corpus:
    files = {"train": path / "train.bin" if path.is_dir() else path}
    require(
        not files["train"].with_name("meta.pkl").exists(),
        f"{path} holds nanoGPT's character ids. Their vocabulary is in meta.pkl, and pickles are "
        "never opened. Give the text that they were made from, usually input.txt.",
    )
    if tokenizer is None:
        raise UserError(
            f"{path} is binary. If it holds nanoGPT's token ids, name the tokenizer that made "
            "them, as in --data.tokenizer openai-community/gpt2."
        )
    if config.val_path:
        files["val"] = Path(config.val_path).expanduser()
    elif files["train"].name == "train.bin" and files["train"].with_name("val.bin").exists():
        files["val"] = files["train"].with_name("val.bin")
    splits = {}
    for name, file in files.items():
        require(file.suffix == ".bin" and file.is_file(), f"{file} must be a .bin file too.")
        tokens = _map(file, "<u2", max(1, file.stat().st_size // 2))
        highest, size = int(tokens.max()), tokenizer.vocab_size
        require(
            highest < size, f"{file} has ids beyond the tokenizer's {size:,}. Name the right one."
        )
        require(
            len(tokens) < 1000 or 5 * highest > size,
            f"{file} has no id above {highest:,}, so a tokenizer of {size:,} did not make it. "
            "If it holds characters, give the text that they were made from.",
        )
        splits[name] = Split(tokens)
    fingerprint = "+".join(file_digest(file)[:16] for file in files.values())
    return Corpus(tokenizer, splits["train"], splits.get("val"), fingerprint)


def _map(file: Path, dtype: str, count: int) -> NDArray:
    if not (file.exists() and file.stat().st_size == count * np.dtype(dtype).itemsize):
        raise damaged(file)
    return np.asarray(np.memmap(file, dtype, "r"))
