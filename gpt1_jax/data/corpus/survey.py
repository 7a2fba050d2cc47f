"""What kind of text a corpus is, judged from a sample of it."""

import re
from dataclasses import dataclass

import numpy as np

from gpt1_jax.data.corpus.documents import fair_sample, read_pieces
from gpt1_jax.data.corpus.sources import Source

SAMPLE_BYTES = 1 << 20
FEWEST_LINES = 20
LONGEST_LINE = 400  # bytes, which nearly all examples of a list stay under
SENTENCE_END = re.compile(r"[.!?](?=\W|$)|[。！？]")
ENDS_AT_PAUSE = re.compile(r"[.!?。！？…]\W*$")


@dataclass(frozen=True)
class TextSurvey:
    size: int  # in bytes
    is_lines: bool  # short examples that do not continue each other
    is_unspaced: bool  # Chinese, say, or a list of single words: there are no words to look up


def survey_text(sources: list[Source]) -> TextSurvey:
    pieces, size = fair_sample(read_pieces(sources), SAMPLE_BYTES)
    texts = [piece.text for piece in pieces]
    if all(source.column for source in sources):
        is_lines = _are_short(texts)
    else:
        lines = [line for text in texts for line in text.strip("\n").split("\n")]
        is_lines = _are_short(lines) and _stand_alone(lines) and len(lines) > 10 * len(texts)
    sample = "".join(texts)
    is_wide = len(sample.encode()) > 2 * len(sample)  # Chinese takes 3 bytes, and Russian 2
    is_of_words = is_lines and 50 * sample.count(" ") < len(sample)
    return TextSurvey(size, is_lines, is_wide or is_of_words)


def _are_short(texts: list[str]) -> bool:
    sizes = [len(text.encode()) for text in texts]
    return len(sizes) >= FEWEST_LINES and bool(np.quantile(sizes, 0.99) <= LONGEST_LINE)


def _stand_alone(lines: list[str]) -> bool:
    """Whether lines are separate examples, which those of prose and code are not.

    Prose and code have blank or indented lines, or wrap in the middle of their sentences.
    """
    laid_out = sum(not line or line[0].isspace() for line in lines)
    sentences = sum(bool(SENTENCE_END.search(line)) for line in lines)
    whole = sum(bool(ENDS_AT_PAUSE.search(line)) for line in lines)
    is_wrapped = 10 * sentences > len(lines) and 2 * whole < sentences
    return 20 * laid_out < len(lines) and not is_wrapped
