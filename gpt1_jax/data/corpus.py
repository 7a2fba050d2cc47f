"""A tokenized corpus, mapped into memory and split for training and validation."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpt1_jax.config import DataConfig, require
from gpt1_jax.data.prepare import FORMAT, MANIFEST, file_digest, prepare
from gpt1_jax.data.tokenizer import Tokenizer

MOST_HELD_OUT = 1_000_000  # tokens, unless data.val_fraction says otherwise


@dataclass(frozen=True)
class Split:
    tokens: NDArray
    line_ends: NDArray | None = None  # in the lines format: just past each line's separator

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
    text_bytes: int | None = None  # of data.path as UTF-8; unknown for nanoGPT's files

    @property
    def is_lines(self) -> bool:
        return self.train.line_ends is not None


def open_corpus(config: DataConfig, tokenizer: Tokenizer | None) -> Corpus:
    """Opens `data.path`, tokenizing it first unless that has been done."""
    path = Path(config.path or "-").expanduser()
    is_nanogpt = (path / "train.bin").exists() or (path.suffix == ".bin" and path.is_file())
    is_prepared = (path / MANIFEST).exists()
    if is_nanogpt:
        splits, corpus = _open_nanogpt(path, config, tokenizer)
    else:
        require(
            not (is_prepared and config.val_path),
            f"{path} is already tokenized. Give --data.val_path to gpt1 prepare instead.",
        )
        splits, corpus = _open_prepared(path if is_prepared else prepare(config, tokenizer))
        require(
            tokenizer is None or tokenizer.fingerprint == corpus["tokenizer"].fingerprint,
            f"{path} was prepared with another tokenizer. Prepare it with --data.tokenizer MODEL.",
        )
    if "val" in splits:
        return Corpus(train=splits["train"], val=splits["val"], **corpus)
    train, val = splits["train"].hold_out(config.val_fraction)
    return Corpus(train=train, val=val, **corpus)


def _open_prepared(folder: Path) -> tuple[dict[str, Split], dict]:
    manifest = json.loads((folder / MANIFEST).read_text())
    require(manifest["format"] <= FORMAT, f"{folder} is from a newer release. Upgrade gpt1-jax.")
    splits = {}
    for name, counts in manifest["splits"].items():
        tokens = _map(folder / f"{name}.tokens", manifest["dtype"], counts["tokens"])
        ends = _map(folder / f"{name}.ends", "<i8", counts["documents"])
        # Running text has separators between documents, not after the last.
        splits[name] = Split(tokens, ends) if manifest["lines"] else Split(tokens[:-1])
    return splits, {
        "tokenizer": Tokenizer.from_file(folder / "tokenizer.json"),
        "fingerprint": "+".join(split["sha256"][:16] for split in manifest["splits"].values()),
        "text_bytes": manifest["splits"]["train"]["bytes"],
    }


def _open_nanogpt(
    path: Path, config: DataConfig, tokenizer: Tokenizer | None
) -> tuple[dict[str, Split], dict]:
    require(
        tokenizer,
        f"{path} is not text. If it holds nanoGPT's token ids, name the tokenizer that made "
        "them, as in --data.tokenizer openai-community/gpt2.",
    )
    assert tokenizer
    files = {"train": path / "train.bin" if path.is_dir() else path}
    if config.val_path:
        files["val"] = Path(config.val_path)
    elif files["train"].name == "train.bin" and files["train"].with_name("val.bin").exists():
        files["val"] = files["train"].with_name("val.bin")
    splits = {}
    for name, file in files.items():
        require(file.suffix == ".bin", f"{file} must be a .bin file, as {path} is.")
        splits[name] = Split(_map(file, "<u2", max(1, file.stat().st_size // 2)))
        require(
            splits[name].tokens.max() < tokenizer.vocab_size,
            f"{file} has ids beyond the tokenizer's {tokenizer.vocab_size:,}. Name the right one.",
        )
    fingerprint = "+".join(file_digest(file)[:16] for file in files.values())
    return splits, {"tokenizer": tokenizer, "fingerprint": fingerprint}


def _map(file: Path, dtype: str, count: int) -> NDArray:
    require(
        file.exists() and file.stat().st_size == count * np.dtype(dtype).itemsize,
        f"{file} is missing or cut short. Delete its folder and prepare the corpus again.",
    )
    return np.asarray(np.memmap(file, dtype, "r"))
