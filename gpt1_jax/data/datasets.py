"""The two things that fill a batch's rows: windows of running text, and whole examples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpt1_jax.data.batch import Batch, Labels
from gpt1_jax.data.corpus.splits import Split, Tokens

RowItems = Sequence[int]  # the items in one row; an empty row is padding


class Windows:
    """Running text. An item is the offset at which a window starts, and fills a row."""

    def __init__(self, tokens: Tokens, length: int, wrap: bool = False) -> None:
        """With `wrap` the text's end runs on into its start, so each epoch can cut it elsewhere."""
        self.tokens, self.wrap = tokens, wrap
        self.length = min(length, len(tokens) - 1)
        self.target_count = len(tokens) - 1

    def __len__(self) -> int:
        return -(-self.target_count // self.length)

    def items(self, rng: np.random.Generator | None = None) -> NDArray:
        """Every item once: in order, or shuffled by `rng`."""
        if rng is None:
            return np.arange(len(self)) * self.length
        return rng.permutation(len(self)) * self.length + rng.integers(self.length)

    def fill(self, rows: Sequence[RowItems], length: int) -> Batch:
        starts = np.array([row[0] if len(row) else 0 for row in rows])
        offsets = starts[:, None] + np.arange(length + 1)
        tokens = self.tokens[offsets % len(self.tokens)].astype(np.int32)
        is_real = np.array([len(row) > 0 for row in rows])[:, None]
        weight = is_real & (self.wrap | (offsets[:, 1:] < len(self.tokens)))
        return Batch(tokens[:, :-1], tokens[:, 1:], weight.astype(np.float32))


@dataclass(frozen=True, slots=True)
class Example:
    """A context that is computed once, and the branches that each continue it."""

    context: NDArray
    branches: tuple[NDArray, ...]
    label: float | None = None
    weight: float = 1  # of its label in the task's loss

    @property
    def size(self) -> int:
        return len(self.context) + sum(map(len, self.branches))

    def sequences(self) -> list[NDArray]:
        return [np.concatenate([self.context, branch]) for branch in self.branches]


class Examples:
    """Sequences that never see each other. An item is an index, and a row may hold several.

    In a task every token is fed and, but for the first, predicted; each sequence weighs 1. Else
    only branches are predicted, each token weighs 1, and a branch's last token is not fed.
    """

    def __init__(
        self, examples: "Sequence[Example] | Lines", is_task: bool = False, fit_shapes: bool = True
    ) -> None:
        """With `fit_shapes`, batches are shaped to these very examples, which saves padding.

        Without it they take common shapes, which earlier calls have probably compiled already.
        """
        self.examples, self.is_task = examples, is_task
        if isinstance(examples, Lines):
            sizes, self.branches = examples.sizes, 1
        else:
            sizes = np.array([example.size for example in examples], np.int32)
            self.branches = max(len(example.branches) for example in examples)
        self.sizes = sizes if is_task else sizes - 1  # the places that each takes in a row
        self.length = int(self.sizes.max())
        self.shortest = (
            int(self.sizes.min()) if fit_shapes else 1 + is_task
        )  # else the least possible
        self.target_count = int(self.sizes.sum())

    def __len__(self) -> int:
        return len(self.sizes)

    def items(self, rng: np.random.Generator | None = None) -> NDArray:
        return np.arange(len(self)) if rng is None else rng.permutation(len(self))

    def fill(self, rows: Sequence[RowItems], length: int) -> Batch:
        ids, target, source, positions, example, branch = np.zeros((6, len(rows), length), np.int32)
        weight = np.zeros(ids.shape, np.float32)
        # A row has two lists that grow apart: the tokens that are fed in, and the predictions that
        # are asked for. Each prediction names its `source`, the place whose hidden state makes it.
        for r, row in enumerate(rows):
            fed = predicted = 0  # the next free token and the next free triple
            for e, item in enumerate(row):
                this = self.examples[item]
                shared, context_end = len(this.context), fed + len(this.context) - 1
                weights = self._weights(this)
                for b, tokens in enumerate([this.context, *this.branches]):
                    inputs = tokens if self.is_task or b == 0 else tokens[:-1]
                    at = slice(fed, fed + len(inputs))
                    ids[r, at], example[r, at], branch[r, at] = inputs, e + 1, b
                    positions[r, at] = np.arange(len(inputs)) + (shared if b else 0)
                    if weights[b]:
                        sources = np.arange(fed - 1, fed + len(tokens) - 1)
                        sources[0] = context_end  # every branch continues the shared context
                        first = 0 if b else 1  # nothing predicts an example's first token
                        at = slice(predicted, predicted + len(tokens) - first)
                        source[r, at], target[r, at] = sources[first:], tokens[first:]
                        weight[r, at], predicted = weights[b], at.stop
                    fed += len(inputs)
        labels = self._labels(rows, example, branch) if self.is_task else None
        return Batch(ids, target, weight, source, positions, example, branch, labels)

    def _labels(self, rows: Sequence[RowItems], example: NDArray, branch: NDArray) -> Labels:
        places = len(rows), example.shape[1] // self.shortest
        value, weight = np.zeros((2, *places), np.float32)
        for r, row in enumerate(rows):
            value[r, : len(row)] = [self.examples[item].label or 0 for item in row]
            weight[r, : len(row)] = [self.examples[item].weight for item in row]
        extract = np.full((*places, self.branches), -1, np.int32)  # each branch's last token
        b, t = np.nonzero(branch)
        np.maximum.at(extract, (b, example[b, t] - 1, branch[b, t] - 1), t)
        return Labels(extract, value, weight)

    def _weights(self, example: Example) -> list[float]:
        """The weight of a target in the context, and in each branch."""
        if not self.is_task:
            return [0.0] + [1.0] * len(example.branches)
        weights = [1 / (len(example.context) + len(branch) - 1) for branch in example.branches]
        return [sum(weights), *weights]  # the context counts once for each branch


class Lines:
    """A corpus's lines, read when asked for. One longer than the window becomes several."""

    def __init__(self, split: Split, window: int) -> None:
        assert split.ends is not None
        self.tokens = split.tokens
        starts = np.concatenate([[0], split.ends[:-1]])
        is_long = split.ends - starts > window
        long_lines = zip(starts[is_long], split.ends[is_long])
        cuts = [np.arange(start + window, end, window) for start, end in long_lines]
        self.bounds = np.sort(np.concatenate([[0], split.ends, *cuts]), kind="stable")
        self.sizes = np.diff(self.bounds).astype(np.int32) + 1

    def __getitem__(self, index: int) -> Example:
        start, stop = self.bounds[index : index + 2]
        # The token before a line is a separator. Before the first, that is the very last token.
        return Example(self.tokens[[start - 1]], (self.tokens[start:stop],))


Dataset = Windows | Examples


def text_dataset(split: Split, window: int, wrap: bool = False) -> Dataset:
    if not split.is_lines:
        return Windows(split.tokens, window, wrap)
    return Examples(Lines(split, window))
