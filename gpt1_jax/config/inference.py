"""The options of using a trained model. Each is a flag of a command and a keyword in Python."""

from dataclasses import dataclass
from typing import Literal

from gpt1_jax.config.schema import DataConfig, check_range, freeze_strings
from gpt1_jax.errors import require

Precision = Literal["float32", "bfloat16", "float16", "int8", "auto"]  # of a loaded model

MOST_SEARCHED_TOKENS, MOST_HELD_TOKENS = 10_000, 100_000_000


@dataclass(frozen=True)
class Sampling:
    """How to continue a prompt."""

    max_new_tokens: int = 200
    """The most tokens to add; may exceed the context."""
    temperature: float = 0.8
    """Divides the logits; 0 always takes the likeliest token."""
    top_k: int = 0
    """Keep only this many of the likeliest tokens; 0 keeps all."""
    top_p: float = 1.0
    """Keep the fewest likeliest tokens that hold this much probability."""
    min_p: float = 0.0
    """Drop tokens less than this share as likely as the likeliest."""
    repetition_penalty: float = 1.0
    """Above 1, makes tokens that are already in the text less likely."""
    num_beams: int = 1
    """Above 1, search for the likeliest continuation; temperature and the cuts do not apply."""
    length_penalty: float = 1.0
    """Beam search divides a log-probability by length to this power."""
    num_samples: int = 1
    """Continuations of each prompt."""
    stop: tuple[str, ...] = ()
    """End before the first of these strings."""
    seed: int | None = None
    """Makes samples repeatable; null draws new ones each time."""
    min_new_tokens: int = 0
    """The end token is not drawn before this many tokens."""

    def __post_init__(self) -> None:
        check_range(self, "", "temperature seed", 0)
        check_range(self, "", "max_new_tokens top_k", 0, 2**31)
        check_range(self, "", "min_new_tokens", 0)
        require(
            self.min_new_tokens <= self.max_new_tokens,
            f"min_new_tokens exceeds max_new_tokens, which is {self.max_new_tokens}. Raise that "
            "too.",
        )
        check_range(self, "", "num_samples", 1, 100_001)
        check_range(self, "", "num_beams", 1, 257)
        check_range(self, "", "repetition_penalty", 0.01, 100)
        check_range(self, "", "length_penalty", -20, 20)
        require(0 < self.top_p <= 1, f"top_p must be above 0 and at most 1, not {self.top_p}.")
        require(0 <= self.min_p <= 1, f"min_p must be from 0 to 1, not {self.min_p}.")
        require(
            self.num_beams == 1 or self.num_samples <= self.num_beams,
            "Beam search returns at most num_beams continuations. Lower num_samples.",
        )
        require(
            self.num_beams == 1 or self.max_new_tokens <= MOST_SEARCHED_TOKENS,
            f"With beams, the limit of max_new_tokens is {MOST_SEARCHED_TOKENS:,}.",
        )
        require(
            self.num_samples == 1 or self.num_samples * self.max_new_tokens <= MOST_HELD_TOKENS,
            f"The limit of num_samples x max_new_tokens is {MOST_HELD_TOKENS:,}.",
        )
        # A smaller share would round to 0 in float32, and then keep no token at all.
        object.__setattr__(self, "top_p", max(self.top_p, 1e-30))
        freeze_strings(self, "stop")
        require(all(self.stop), "A stop string cannot be empty.")


@dataclass(frozen=True)
class TableOptions:
    """How to read the data that a model is evaluated on or predicts for."""

    task: str | None = None
    """A task shape or a known data set, to score a table zero-shot."""
    text: tuple[str, ...] = ()
    """The text column(s); empty uses the fine-tuned run's, or finds them."""
    choices: tuple[str, ...] = ()
    """The choice columns; empty uses the fine-tuned run's, or finds them."""
    label: str | None = None
    """The label column, to evaluate against or to keep out of zero-shot text; null finds it."""
    label_words: tuple[str, ...] = ()
    """For zero-shot classification, LABEL=WORD for each class."""
    suffix: str = ""
    """For zero-shot scoring, text to put between a row's text and its choices or label words."""
    encoding: str | None = None
    """The file's encoding, if it is not UTF-8; null guesses it."""
    max_new_tokens: int | None = None
    """For completion, the most tokens in a response; null is 200."""

    def __post_init__(self) -> None:
        DataConfig(encoding=self.encoding)
        freeze_strings(self, "text", "choices", "label_words")
