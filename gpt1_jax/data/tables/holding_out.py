"""Which of a table's rows validate, so that the score does not flatter."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from gpt1_jax.config import Task
from gpt1_jax.data.tables.tasks import TableRow

MOST_HELD_OUT_ROWS = 2000  # unless data.val_fraction says otherwise


def held_out_count(rows: int, share: float | None) -> int:
    if share is None:
        return min(rows // 10, MOST_HELD_OUT_ROWS)
    return min(math.ceil(share * rows), rows - 1)


def hold_out(
    task: Task, rows: Sequence[TableRow], share: float | None
) -> tuple[list[TableRow], list[TableRow]]:
    """The rows to train on and to validate on. The split is the same for every train.seed.

    Equal texts stay on one side. Each class gives its share, and one with two different texts or
    more is on both sides.
    """
    copies: dict[Hashable, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        copies[text_key(task, row)].append(index)
    groups, by_class = list(copies.values()), defaultdict(list)
    for index in np.random.default_rng(0).permutation(len(groups)):
        by_class[rows[groups[index][0]].label if task.classes else None].append(groups[index])

    share, held_out = held_out_count(len(rows), share) / len(rows), set()
    for groups in by_class.values() if share else ():
        wanted = max(1, round(share * sum(map(len, groups))))
        # A text that is repeated very often would be most of the validation.
        for group in [each for each in groups[1:] if len(each) <= 2 * wanted] or groups[1:2]:
            if wanted > 0:
                held_out.update(group)
                wanted -= len(group)
    train = [row for index, row in enumerate(rows) if index not in held_out]
    return train, [rows[index] for index in sorted(held_out)]


def count_overlap(task: Task, train: Sequence[TableRow], val: Sequence[TableRow]) -> int:
    seen = {text_key(task, row) for row in train}
    return sum(text_key(task, row) in seen for row in val)


def text_key(task: Task, row: TableRow) -> Hashable:
    """Letter case, spacing and the order of choices make no other example."""
    texts, choices = (
        [" ".join(x.casefold().split()) for x in xs] for xs in (row.texts, row.choices)
    )
    return (*(sorted(texts) if task.shape == "similarity" else texts), *sorted(choices))
