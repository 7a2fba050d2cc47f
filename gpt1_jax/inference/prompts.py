"""The text side of generation, shared by both frameworks: prompts in, continuations out."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpt1_jax.config import ModelConfig
from gpt1_jax.data.tables import pairs
from gpt1_jax.data.tokenizer import RESERVED, Tokenizer
from gpt1_jax.errors import require

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Framing:
    """How a model's texts begin and end."""

    config: ModelConfig  # with the context that training reached
    tokenizer: Tokenizer
    lines: bool
    responds: bool = False  # fine-tuned for completion, so that each text answers a prompt

    @property
    def end_id(self) -> int:
        """The token that ends a text, or -1 if there is none."""
        if self.responds:
            return pairs.end_id(self.tokenizer)
        end_id = self.tokenizer.separator_id if self.lines else self.tokenizer.end_id
        return -1 if end_id is None else end_id

    @property
    def prefix(self) -> list[int]:
        if self.lines:
            return [self.tokenizer.separator_id]
        start_id = self.tokenizer.start_id
        return (
            [] if start_id is None or "add_bos_token" not in self.tokenizer.markers else [start_id]
        )

    def banned(self, may_end: bool = True) -> NDArray[np.bool_]:
        """Which ids are never sampled: our special ones but the end, and rows with no token."""
        banned = np.arange(self.config.vocab_size) >= self.tokenizer.vocab_size
        for token, id_ in self.tokenizer.special_ids.items():
            banned[id_] = token in RESERVED and id_ != self.end_id
        if not may_end and self.end_id >= 0:
            banned[self.end_id] = True
        return banned

    def encode_prompt(self, prompt: str) -> list[int]:
        prompt = prompt.replace("\r\n", "\n")
        if self.responds:
            return self._framed(prompt.strip())
        self.tokenizer.require_known(prompt, "The prompt")
        ids = self.prefix + self.tokenizer.encode_prompt(prompt) or self._opening()
        require(
            len(ids) <= self.config.context,
            f"The prompt has {len(ids):,} tokens, and the model sees at most "
            f"{self.config.context:,}. Shorten it.",
        )
        return ids

    def _framed(self, prompt: str) -> list[int]:
        ids, room = self.tokenizer.encode(prompt), self.config.context - 2
        if len(ids) > room:
            log.warning("A prompt lost its start, to fit %d tokens.", self.config.context)
        return pairs.frame_prompt(ids, self.tokenizer, room).tolist()

    def _opening(self) -> list[int]:
        """What a text starts from when there is no prompt.

        That is the model's start token, or else a line break if possible, since training on
        running text may never have shown the end token.
        """
        if self.tokenizer.start_id is not None:
            return [self.tokenizer.start_id]
        newline = self.tokenizer.encode("\n")
        is_known = newline and self.tokenizer.unknown_id not in newline
        return newline if is_known else [self.tokenizer.separator_id]


def random_streams(prompts: Sequence[Sequence[int]], seed: int | None) -> list[np.random.Generator]:
    """Random numbers for each row. They depend on its prompt, and not on the other rows."""
    entropy = np.random.SeedSequence(seed).entropy
    repeats: Counter[tuple[int, ...]] = Counter()
    streams = []
    for prompt in map(tuple, prompts):
        key = (repeats[prompt], len(prompt), *prompt)
        streams.append(np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=key)))
        repeats[prompt] += 1
    return streams


class Continuation:
    """Turns new ids into new text, holding back what may yet become a stop string."""

    RECENT = 512  # ids that decoding looks back on, so that long texts take linear time

    def __init__(self, framing: Framing, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self.decode, self.end_id, self.stops = framing.tokenizer.decode, framing.end_id, stops
        self.ids = [] if framing.responds else [id_ for id_ in prompt if id_ != self.end_id]
        self.decoded = len(self.decode(self.ids))
        self.held = ""
        self.has_ended = False

    def add(self, ids: Sequence[int], is_last: bool = False) -> str:
        if self.has_ended:
            return ""
        ids = list(ids)
        self.has_ended = is_last or self.end_id in ids
        self.ids += ids[: ids.index(self.end_id)] if self.end_id in ids else ids
        whole = self.decode(self.ids)
        text = whole.rstrip("\ufffd")  # a character's other bytes may be yet to come
        self.held += text[self.decoded :]
        self.decoded = max(self.decoded, len(text))
        if len(self.ids) > 2 * self.RECENT and text == whole:
            self.ids = self.ids[-self.RECENT :]
            self.decoded = len(self.decode(self.ids))

        stops = [
            (self.held.find(s) + len(s), self.held.find(s)) for s in self.stops if s in self.held
        ]
        if stops:
            self.has_ended, self.held = True, self.held[: min(stops)[1]]
        doubtful = 0 if self.has_ended else max(map(len, self.stops), default=1) - 1
        cut = max(0, len(self.held) - doubtful)
        ready, self.held = self.held[:cut], self.held[cut:]
        return ready
