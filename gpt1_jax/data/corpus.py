"""A tokenized corpus, mapped into memory and split for training and validation."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpt1_jax.config import DataConfig, require
from gpt1_jax.data.prepare import FORMAT, MANIFEST, file_digest, is_prepared, prepare
from gpt1_jax.data.tokenizer import Tokenizer
from gpt1_jax.errors import UserError

MOST_HELD_OUT = 1_000_000  # tokens, unless data.val_fraction says otherwise


@dataclass(frozen=True)
class Split:
    tokens: NDArray
    line_ends: NDArray | None = None  # in the lines format: just past each line's separator
    text_bytes: int | None = None  # as UTF-8; known for whole splits that were prepared here

    def hold_out(self, fraction: float | None) -> tuple["Split", "Split | None"]:
        if fraction == 0:
            return self, None
        fraction = fraction or min(0.1, MOST_HELD_OUT / len(self.tokens))
        if self.line_ends is None:
            cut = int(len(self.tokens) * (1 - fraction))
            return Split(self.tokens[:cut]), Split(self.tokens[cut:])
        lines = int(len(self.line_ends) * (1 - fraction))
        require(lines, "The corpus is too short: it needs a line to train on and one to validate.")
        cut = self.line_ends[lines - 1]
        train = Split(self.tokens[:cut], self.line_ends[:lines])
        return train, Split(self.tokens[cut:], self.line_ends[lines:] - cut)


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: Split
    val: Split | None
    fingerprint: str

    @property
    def is_lines(self) -> bool:
        return self.train.line_ends is not None


def open_corpus(config: DataConfig, tokenizer: Tokenizer | None) -> Corpus:
    """Opens `data.path`, tokenizing it first unless that has been done."""
    path = Path(config.path or "-").expanduser()
    if (path / "train.bin").exists() or (path.suffix == ".bin" and path.is_file()):
        corpus = _open_nanogpt(path, config, tokenizer)
    elif is_prepared(path):
        require(
            not config.val_path,
            f"{path} is already tokenized. Give --data.val_path to gpt1 prepare instead.",
        )
        corpus = _open_prepared(path)
        require(
            tokenizer is None or tokenizer.fingerprint == corpus.tokenizer.fingerprint,
            f"{path} was prepared with another tokenizer. Prepare it with --data.tokenizer MODEL.",
        )
    else:
        corpus = _open_prepared(prepare(config, tokenizer))
    require(
        corpus.is_lines or config.format == "text",
        f"{path} was tokenized as running text. Prepare it with --data.format lines.",
    )
    if corpus.val:
        return corpus
    train, val = corpus.train.hold_out(config.val_fraction)
    return replace(corpus, train=train, val=val)


def _open_prepared(folder: Path) -> Corpus:
    manifest = json.loads((folder / MANIFEST).read_text())
    require(manifest["format"] <= FORMAT, f"{folder} is from a newer release. Upgrade gpt1-jax.")
    splits = {}
    for name, counts in manifest["splits"].items():
        tokens = _map(folder / f"{name}.tokens", manifest["dtype"], counts["tokens"])
        if manifest["lines"]:
            ends = _map(folder / f"{name}.ends", "<i8", counts["documents"])
            splits[name] = Split(tokens, ends, counts["bytes"])
        else:  # running text has separators between documents, not after the last
            splits[name] = Split(tokens[:-1], None, counts["bytes"])
    tokenizer = Tokenizer.from_file(folder / "tokenizer.json")
    fingerprint = "+".join(counts["sha256"][:16] for counts in manifest["splits"].values())
    return Corpus(tokenizer, splits["train"], splits.get("val"), fingerprint)


def _open_nanogpt(path: Path, config: DataConfig, tokenizer: Tokenizer | None) -> Corpus:
    if tokenizer is None:
        raise UserError(
            f"{path} is binary. If it holds nanoGPT's token ids, name the tokenizer that made "
            "them, as in --data.tokenizer openai-community/gpt2."
        )
    files = {"train": path / "train.bin" if path.is_dir() else path}
    if config.val_path:
        files["val"] = Path(config.val_path).expanduser()
    elif files["train"].name == "train.bin" and files["train"].with_name("val.bin").exists():
        files["val"] = files["train"].with_name("val.bin")
    splits = {}
    for name, file in files.items():
        require(file.suffix == ".bin" and file.is_file(), f"{file} must be a .bin file too.")
        splits[name] = Split(_map(file, "<u2", max(1, file.stat().st_size // 2)))
        require(
            splits[name].tokens.max() < tokenizer.vocab_size,
            f"{file} has ids beyond the tokenizer's {tokenizer.vocab_size:,}. Name the right one.",
        )
    fingerprint = "+".join(file_digest(file)[:16] for file in files.values())
    return Corpus(tokenizer, splits["train"], splits.get("val"), fingerprint)


def _map(file: Path, dtype: str, count: int) -> NDArray:
    require(
        file.exists() and file.stat().st_size == count * np.dtype(dtype).itemsize,
        f"{file} is missing or cut short. Delete its folder and prepare the corpus again.",
    )
    return np.asarray(np.memmap(file, dtype, "r"))
