"""Text to token ids and back, on a serialisable `tokenizers` pipeline."""

import hashlib
import json
import logging
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, pre_tokenizers, trainers

from gpt1_jax.config.wording import counted
from gpt1_jax.errors import UserError, require

log = logging.getLogger(__name__)

END, UNKNOWN = "<|endoftext|>", "<unk>"
GPT1_NEWLINE = "\n</w>"
TASK_TOKENS = ("<|start|>", "<|delimiter|>", "<|extract|>")
RESERVED = (END, UNKNOWN, *TASK_TOKENS)
MARKERS_FILE = "markers.json"

Ids = NDArray[np.int32]


class Tokenizer:
    def __init__(
        self, pipeline: tokenizers.Tokenizer, markers: Mapping[str, Any] | None = None
    ) -> None:
        """`markers` are for other people's models, under transformers' names: the `eos_token` if
        it is not ours, a `bos_token` that starts a text, and `add_bos_token` if it always does.
        """
        pipeline.encode_special_tokens = True  # "<unk>" in a user's text is five characters
        pipeline.no_padding()
        pipeline.no_truncation()
        self.pipeline = pipeline
        self.vocab_size: int = pipeline.get_vocab_size()
        added = pipeline.get_added_tokens_decoder()
        self.special_ids = {token.content: id_ for id_, token in added.items() if token.special}
        self.markers = dict(markers or {})
        self.end_id = self.special_ids.get(END)
        if "eos_token" in self.markers:
            self.end_id = pipeline.token_to_id(self.markers["eos_token"])
        self.start_id = pipeline.token_to_id(self.markers.get("bos_token", ""))
        self.unknown_id = self.special_ids.get(UNKNOWN)

    @classmethod
    def from_file(cls, path: Path) -> "Tokenizer":
        try:
            beside = path.with_name(MARKERS_FILE)
            markers = json.loads(beside.read_bytes()) if beside.exists() else None
            return cls(tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig")), markers)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"Cannot read the tokenizer {path}: {error}") from error

    @classmethod
    def of_characters(cls, texts: Iterable[str]) -> "Tokenizer":
        return _character_tokenizer([UNKNOWN, END, *_characters(texts)])

    @classmethod
    def train_bpe(cls, texts: Iterable[str], vocab_size: int) -> "Tokenizer":
        """A byte-level BPE, so that no text is ever unknown to it."""
        pipeline = tokenizers.Tokenizer(models.BPE())
        pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        pipeline.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            min_frequency=2,
            special_tokens=[END],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        pipeline.train_from_iterator(texts, trainer)
        return cls(pipeline)

    def for_task(self, texts: Iterable[str]) -> "Tokenizer":
        """A copy with the three task tokens. A character tokenizer also learns those of `texts`."""
        if self.is_of_characters:
            return self.with_characters(texts, TASK_TOKENS)
        pipeline = tokenizers.Tokenizer.from_str(self.to_json())
        pipeline.add_special_tokens(list(TASK_TOKENS))
        return Tokenizer(pipeline, self.markers)

    def with_characters(self, texts: Iterable[str], special: Sequence[str] = ()) -> "Tokenizer":
        """A character tokenizer that also knows those of `texts`. Known ones keep their ids."""
        vocab = self.pipeline.get_vocab()
        known = sorted(vocab, key=vocab.__getitem__)
        return _character_tokenizer(list(dict.fromkeys([*known, *_characters(texts), *special])))

    def encode(self, text: str) -> list[int]:
        return self.encode_each([text])[0].tolist()

    def encode_prompt(self, text: str) -> list[int]:
        """In a prompt, the special tokens of other people's models are what they are there.

        Ours stay text, so that nothing a user writes can end a text or pose as a task's marker.
        """
        theirs = [re.escape(token) for token in self.special_ids if token not in RESERVED]
        if not theirs:
            return self.encode(text)
        parts = re.split(f"({'|'.join(sorted(theirs, key=len, reverse=True))})", text)
        ids = [[self.special_ids[x]] if n % 2 else self.encode(x) for n, x in enumerate(parts)]
        return list(chain.from_iterable(ids))

    def encode_each(self, texts: Sequence[str]) -> list[Ids]:
        try:
            "".join(texts).encode()
        except UnicodeError as error:  # as from a terminal in another encoding
            raise UserError(f"The text is not valid Unicode: {error}.") from error
        ids, ends = self.encode_joined(texts)
        return np.split(ids, ends)[:-1]

    def encode_joined(self, texts: Sequence[str]) -> tuple[Ids, NDArray[np.int64]]:
        """The ids of all the texts in one array, and the offset at which each text ends."""
        if self.is_of_characters:  # a table look-up is a hundred times faster
            ids = self._id_of_code_point[_code_points("".join(texts))]
            return ids, np.cumsum([len(text) for text in texts], dtype=np.int64)
        encodings = self.pipeline.encode_batch_fast(texts, add_special_tokens=False)
        ids = np.fromiter(chain.from_iterable(each.ids for each in encodings), np.int32)
        return ids, np.cumsum([len(each) for each in encodings], dtype=np.int64)

    def decode(self, ids: Iterable[int]) -> str:
        ids = [int(id_) for id_ in ids]
        require(
            not ids or 0 <= min(ids) <= max(ids) < self.vocab_size,
            f"Token ids must be from 0 to {self.vocab_size - 1}.",
        )
        return self.pipeline.decode(ids, skip_special_tokens=False)

    def require_known(self, text: str, what: str) -> None:
        if self.unknown_id in self.encode(text):
            unknown = [char for char in dict.fromkeys(text) if self.unknown_id in self.encode(char)]
            raise UserError(
                f"{what} has characters that are not in the model's vocabulary: "
                f"{', '.join(map(repr, unknown[:10]))}. Remove them, or train on text with them."
            )

    def count_bytes(self, ids: NDArray) -> int:
        """The size of these tokens' text as UTF-8. A special token counts as one byte."""
        special = np.isin(ids, list(self.special_ids.values()))
        return len(self.pipeline.decode(ids[~special].tolist()).encode()) + int(special.sum())

    def count_unknown(self, ids: Ids) -> int:
        return 0 if self.unknown_id is None else int(np.count_nonzero(ids == self.unknown_id))

    @cached_property
    def separator_id(self) -> int:
        """What follows a document or a line: the end token or, as GPT-1 has none, a newline."""
        separator = self.pipeline.token_to_id(GPT1_NEWLINE) if self.end_id is None else self.end_id
        if separator is None:
            raise UserError(f"This tokenizer has no {END} token to separate documents with.")
        return separator

    def files(self) -> dict[str, str]:
        """The text of each file that `from_file` reads, by its name."""
        markers = {MARKERS_FILE: json.dumps(self.markers)} if self.markers else {}
        return markers | {"tokenizer.json": self.to_json()}

    def to_json(self) -> str:
        return self.pipeline.to_str()

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.to_json().encode()).hexdigest()[:16]

    @cached_property
    def is_of_characters(self) -> bool:
        return self.pipeline.pre_tokenizer is None and isinstance(
            self.pipeline.decoder, decoders.Fuse
        )

    @cached_property
    def _id_of_code_point(self) -> Ids:
        table = np.full(sys.maxunicode + 1, self.unknown_id, np.int32)
        for token, id_ in self.pipeline.get_vocab().items():
            if len(token) == 1:
                table[ord(token)] = id_
        return table


def report_unknown(unknown: int, tokens: int, what: object) -> None:
    """Say how much of a text the vocabulary lacks, and refuse one that is mostly unknown."""
    share = f"The model does not know {unknown:,} of the {counted(tokens, 'token')} in {what}"
    require(2 * unknown <= tokens, f"{share}. Use a model trained on this language.")
    if unknown:
        log.warning("%s.", share)


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


def _characters(texts: Iterable[str]) -> list[str]:
    seen = np.zeros(sys.maxunicode + 1, bool)
    for text in texts:
        seen[_code_points(text)] = True
    return [chr(code) for code in np.flatnonzero(seen)]


def _character_tokenizer(tokens: list[str]) -> Tokenizer:
    vocab = {token: id_ for id_, token in enumerate(tokens)}
    pipeline = tokenizers.Tokenizer(models.BPE(vocab, [], unk_token=UNKNOWN))  # nothing to merge
    pipeline.decoder = decoders.Fuse()
    pipeline.add_special_tokens([token for token in tokens if len(token) > 1])
    return Tokenizer(pipeline)
