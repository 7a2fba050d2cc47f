"""A corpus that is only being scored, and so leaves no copy behind."""

import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpt1_jax.config import DataConfig
from gpt1_jax.data.corpus.files import download, is_url
from gpt1_jax.data.corpus.opening import Corpus, is_tokenized, open_corpus
from gpt1_jax.data.tables.columns import column_index
from gpt1_jax.data.tables.opening import Data, is_path, open_table
from gpt1_jax.data.text import StandardInput
from gpt1_jax.data.tokenizer import Tokenizer


def passing_corpus(data: Data, config: DataConfig, tokenizer: Tokenizer) -> Corpus:
    """`data` is anything that `data.path` can be, "-" for standard input, or texts in memory."""
    with tempfile.TemporaryDirectory(prefix="gpt1-") as name:
        folder, path = Path(name), data
        if not is_path(data):
            table, path = open_table(data).whole(), folder / "texts.jsonl"
            texts = table.strings(column_index(table, str(config.column), "text="))
            lines = (json.dumps({config.column: text}) + "\n" for text in texts)
            path.write_text("".join(lines), encoding="utf-8")
        elif data == "-":
            with StandardInput("-").open() as source, (path := folder / "input").open("wb") as copy:
                shutil.copyfileobj(source, copy)
        elif is_url(str(data)):
            path = download(data, folder / "download")
        config = replace(config, path=str(path))
        if is_tokenized(config):
            return open_corpus(config, tokenizer)
        # The tokens move into memory, so that their files are gone before scoring starts.
        return _in_memory(open_corpus(config, tokenizer, out=folder / "tokens"))


def _in_memory(corpus: Corpus) -> Corpus:
    split = corpus.train
    return replace(
        corpus, train=replace(split, tokens=np.array(split.tokens), ends=np.array(split.ends))
    )
