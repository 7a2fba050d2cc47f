"""Log-probabilities of text of any length. Every token is counted once."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from gpt1_jax.data.corpus.opening import Corpus
from gpt1_jax.data.datasets import Dataset, Example, Examples, text_dataset
from gpt1_jax.data.tables import pairs
from gpt1_jax.data.tokenizer import report_unknown
from gpt1_jax.errors import require
from gpt1_jax.inference.evaluator import Evaluator
from gpt1_jax.inference.prompts import Framing

log = logging.getLogger(__name__)

WINDOWS_AT_ONCE = 1 << 14


def sliding_windows(ids: NDArray, given: int, context: int, stride: int) -> Iterator[Example]:
    """Examples that predict `ids[given:]`, `stride` tokens at a time once the context is full."""
    while given < len(ids):
        stop = min(len(ids), max(given + stride, context + 1))
        yield Example(ids[max(0, stop - 1 - context) : given], (ids[given:stop],))
        given = stop


def score_texts(
    evaluator: Evaluator, framing: Framing, texts: Sequence[str], contexts: Sequence[str]
) -> NDArray[np.float64]:
    tokenizer, context = framing.tokenizer, framing.config.context
    both = [text.replace("\r\n", "\n") for text in (*contexts, *texts)]
    encoded = tokenizer.encode_each([text.strip() for text in both] if framing.responds else both)
    unknown = sum(map(tokenizer.count_unknown, encoded))
    report_unknown(unknown, sum(map(len, encoded)), "the texts")
    windows, owners = [], []
    for index, (given, scored) in enumerate(zip(encoded, encoded[len(texts) :])):
        if framing.responds:  # as in training, the prompt is framed and the response has an end
            given = pairs.frame_prompt(given, tokenizer, max(1, context - 2 - len(scored)))
            scored = np.append(scored, framing.end_id)
        else:
            given = np.concatenate([np.array(framing.prefix, np.int32), given])
        ids = np.concatenate([given, scored])
        require(
            not len(ids) == len(scored) == 1,
            f"{texts[index]!r} is one token, and nothing predicts a first token. Give a context.",
        )
        first, stride = max(1, len(ids) - len(scored)), max(1, context // 2)
        own = list(sliding_windows(ids, first, context, stride))
        windows += own
        owners += [index] * len(own)
    scores = np.zeros(len(texts))
    if windows:
        log_probs = evaluator.branch_log_probs(Examples(windows, fit_shapes=False))
        np.add.at(scores, owners, np.ravel(log_probs))
    return scores


def evaluate_corpus(evaluator: Evaluator, corpus: Corpus, context: int, stride: int | None) -> dict:
    """Scores the validation split if the corpus was prepared with one, and else all of it."""
    split = corpus.val or corpus.train
    require(
        stride is None or 1 <= stride <= context,
        f"stride must be from 1 to the model's context, {context}.",
    )
    require(
        stride is None or not corpus.is_lines,
        "stride is for running text. These are lines, and each is scored by itself.",
    )
    require(len(split.tokens) > 1, "The text is too short to score: it has one token.")
    if corpus.val:
        log.info("Scoring the corpus's validation split.")
    datasets: Iterable[Dataset] = [text_dataset(split, context)]
    if stride and stride < context:
        windows = sliding_windows(split.tokens[:], 1, context, stride)
        datasets = map(Examples, iter(lambda: list(islice(windows, WINDOWS_AT_ONCE)), []))
    loss, tokens = map(sum, zip(*map(evaluator.total_loss, datasets)))
    text_bytes = split.text_bytes
    if text_bytes and split.is_lines and split.ends is not None:
        text_bytes += len(split.ends)  # each line's end is predicted too
    return {
        "loss": loss / tokens,
        "perplexity": perplexity(loss / tokens),
        "bits_per_byte": loss / math.log(2) / text_bytes if text_bytes else None,
        "tokens": tokens,
        "unknown_tokens": corpus.tokenizer.count_unknown(split.tokens[:]),
    }


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # past that, exp overflows
