"""Which tokens of a corpus are held out for validation.

They come from all over it: whole documents or lines where there are many, and else long spans.
What repeats held-out text is not trained on, or validation would reward learning by heart.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt1_jax.config.wording import counted
from gpt1_jax.errors import require

log = logging.getLogger(__name__)

MOST_HELD_OUT = 1_000_000  # tokens, unless data.val_fraction says otherwise
FEWEST_DOCUMENTS = 20  # that must be held out to stand for a corpus of running text
USUAL_SPAN, MOST_SPANS = 1024, 256
REPEAT = 64  # the tokens that two passages share before they count as repeats; a power of two
CHUNK = 1 << 20  # tokens that are hashed at a time
ODD = np.uint64(0x9E3779B97F4A7C15)


class Excerpts:
    """Stretches of an array that are indexed as if joined. A corpus on disk is never copied."""

    def __init__(self, tokens: NDArray, starts: NDArray, stops: NDArray) -> None:
        self.tokens, self.ends = tokens, np.cumsum(stops - starts)
        self.shifts = stops - self.ends

    def __len__(self) -> int:
        return int(self.ends[-1])

    def __getitem__(self, index: Any) -> NDArray:
        if isinstance(index, slice):
            index = np.arange(*index.indices(len(self)))
        index = np.where(np.less(index, 0), np.add(index, len(self)), index)
        return self.tokens[index + self.shifts[self.ends.searchsorted(index, "right")]]


Tokens = NDArray | Excerpts


@dataclass(frozen=True)
class Split:
    tokens: Tokens
    ends: NDArray | None = None  # just past each document's separator
    is_lines: bool = False  # whether each document is an example of its own
    text_bytes: int | None = None  # as UTF-8; known for whole splits that were prepared here

    def chunks(self) -> Iterator[NDArray]:
        return (self.tokens[start : start + CHUNK] for start in range(0, len(self.tokens), CHUNK))


def hold_out(whole: Split, fraction: float | None, way: str) -> tuple[Split, Split | None]:
    """The splits for training and for validation. They depend on no seed."""
    if fraction == 0:
        return whole, None
    fraction = fraction or min(0.1, MOST_HELD_OUT / len(whole.tokens))
    if way == "end":
        return _the_end(whole, fraction)
    splits = _whole_documents(whole, fraction)
    splits = splits or (None if whole.is_lines else _spans(whole, fraction))
    if not splits:
        splits = _the_end(whole, fraction)
        log.warning(
            "This text is too short or too repetitive to hold out a part that training never "
            "sees. Its end validates, and may flatter the model."
        )
    return splits


def _the_end(whole: Split, fraction: float) -> tuple[Split, Split]:
    tokens, ends = whole.tokens, whole.ends
    if ends is None or not whole.is_lines:
        cut = int(len(tokens) * (1 - fraction))
        return Split(tokens[:cut]), Split(tokens[cut:])
    lines = int(len(ends) * (1 - fraction))
    require(lines, "The corpus is too short: it needs a line to train on and one to validate.")
    cut = ends[lines - 1]
    return Split(tokens[:cut], ends[:lines], True), Split(tokens[cut:], ends[lines:] - cut, True)


def _whole_documents(whole: Split, fraction: float) -> tuple[Split, Split] | None:
    """Documents are taken in the order of their hashes, so that equal ones go together."""
    if whole.ends is None or (not whole.is_lines and len(whole.ends) < FEWEST_DOCUMENTS):
        return None
    ends = np.minimum(whole.ends, len(whole.tokens))  # running text lacks its last separator
    sizes, wanted = np.diff(ends, prepend=0), fraction * len(whole.tokens)
    _, group = np.unique(_document_hashes(whole), return_inverse=True)
    group_sizes = np.bincount(group, sizes)
    # One text that is very long, or repeated very often, would be most of the validation.
    is_small = group_sizes <= max(wanted / 5, np.median(sizes))
    taken_before = np.cumsum(group_sizes * is_small) - group_sizes
    is_taken = is_small & (taken_before < wanted)
    is_held = is_taken[group]
    has_enough = is_taken.sum() >= (1 if whole.is_lines else FEWEST_DOCUMENTS)
    if not has_enough or is_held.all() or sizes[is_held].sum() < wanted / 2:
        return None

    def split(chosen: NDArray) -> Split:
        tokens = Excerpts(np.asarray(whole.tokens), *np.append(0, ends)[_runs_of(chosen)])
        return Split(tokens, np.cumsum(sizes[chosen]), whole.is_lines)

    return split(~is_held), split(is_held)


def _spans(whole: Split, fraction: float) -> tuple[Split, Split] | None:
    """Evenly spaced spans. Their repeats elsewhere, such as a second licence, are dropped."""
    tokens = np.asarray(whole.tokens)
    wanted = int(fraction * len(tokens))
    count = min(max(4, wanted // USUAL_SPAN), MOST_SPANS, wanted // (2 * REPEAT))
    if not count:
        return None
    starts = ((np.arange(count) + 0.5) * len(tokens) / count - wanted / count / 2).astype(int)
    stops = starts + wanted // count
    held = np.concatenate([_passage_hashes(tokens[a:b]) for a, b in zip(starts, stops)])
    repeats = _stretches_of(held, tokens)
    kept = _between(np.append(starts, repeats[0]), np.append(stops, repeats[1]), len(tokens))
    left = len(tokens) - count * (wanted // count)
    dropped = left - int((kept[1] - kept[0]).sum())
    if dropped > left / 2:
        return None
    if dropped:
        log.info(
            "Not training on %s of passages that repeat held-out text.", counted(dropped, "token")
        )
    return Split(Excerpts(tokens, *kept)), Split(Excerpts(tokens, starts, stops))


def _between(starts: NDArray, stops: NDArray, length: int) -> tuple[NDArray, NDArray]:
    """The starts and stops of what lies outside all the given ranges, which may overlap."""
    order = np.argsort(starts)
    after = np.append(0, np.maximum.accumulate(stops[order]))
    before = np.append(starts[order], length)
    return after[after < before], before[after < before]


def _stretches_of(hashes: NDArray, tokens: NDArray) -> NDArray:
    """The starts and stops of the stretches that are made of passages with these hashes."""
    hashes, edges = np.unique(hashes), []
    # A table of the hashes' leading bits rules out most passages at a glance.
    shift = np.uint64(64 - min(28, len(hashes).bit_length() + 6))
    may_match = np.zeros(1 << (64 - int(shift)), bool)
    may_match[hashes >> shift] = True
    for start in range(0, len(tokens), CHUNK):
        here = _passage_hashes(tokens[start : start + CHUNK + REPEAT - 1])
        likely = np.flatnonzero(may_match[here >> shift])
        nearest = hashes[hashes.searchsorted(here[likely]) % len(hashes)]
        matches = np.zeros(len(here), bool)
        matches[likely] = nearest == here[likely]
        edges.append(start + _runs_of(matches) + [[0], [REPEAT - 1]])
    return np.concatenate(edges, axis=1)


def _runs_of(chosen: NDArray[np.bool_]) -> NDArray:
    """Where each run of true values starts, and where it stops."""
    return np.flatnonzero(np.diff(chosen, prepend=False, append=False)).reshape(-1, 2).T


def _passage_hashes(tokens: NDArray) -> NDArray[np.uint64]:
    """For each place, a hash of the REPEAT tokens from there on, built by doubling."""
    hashes, length = _scrambled(tokens.astype(np.uint64)), 1
    while length < REPEAT:
        hashes = hashes[:-length] * (ODD + np.uint64(2 * length)) + hashes[length:]
        length *= 2
    return hashes


def _document_hashes(whole: Split) -> NDArray[np.uint64]:
    """The sum, over a document's tokens, of a hash of each token and its place in the document."""
    assert whole.ends is not None
    starts, hashes = np.append(0, whole.ends[:-1]), np.zeros(len(whole.ends), np.uint64)
    for number, chunk in enumerate(whole.chunks()):
        at = number * CHUNK + np.arange(len(chunk))
        document = whole.ends.searchsorted(at, "right")
        terms = _scrambled(((at - starts[document]) << 32 | chunk).astype(np.uint64))
        terms[at + 1 == whole.ends[document]] = 0  # the separator, which the last one may lack
        np.add.at(hashes, document, terms)
    return _scrambled(hashes)


def _scrambled(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    x = (x + ODD) * ODD
    x = (x ^ (x >> np.uint64(32))) * ODD
    return x ^ (x >> np.uint64(29))
