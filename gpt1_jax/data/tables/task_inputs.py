"""The paper's input transformations: a table's rows as token sequences.

classification    start text extract
entailment        start premise delimiter hypothesis extract
similarity        the same in both orders, as two branches
multiple choice   start context delimiter, then a branch of choice extract for each choice
"""

import logging
from collections.abc import Sequence

import numpy as np

from gpt1_jax.config.schema import TaskShape
from gpt1_jax.config.wording import counted
from gpt1_jax.data.datasets import Example
from gpt1_jax.data.tables.tasks import TableRow
from gpt1_jax.data.tokenizer import TASK_TOKENS, Ids, Tokenizer, report_unknown
from gpt1_jax.errors import require

log = logging.getLogger(__name__)

ROWS_AT_ONCE = 2048


def task_examples(
    rows: Sequence[TableRow], shape: TaskShape, tokenizer: Tokenizer, context: int, name: object
) -> list[Example]:
    require(context >= 8, f"A context of {context} tokens is too short for a task.")
    start, delimiter, extract = ([tokenizer.special_ids[token]] for token in TASK_TOKENS)
    examples, cut_rows = [], 0
    cells = [[cell.strip() for cell in (*row.texts, *row.choices)] for row in rows]
    for row, parts in zip(rows, encode_rows(cells, tokenizer, name)):
        if shape == "classification":
            kept = [parts[0][: context - 2]]
            shared, branches = _join(start), [_join(kept[0], extract)]
        elif shape == "multiple_choice":
            kept = text, *choices = fit_choices(parts[0], parts[1:], context - 3)
            shared = _join(start, text, delimiter)
            branches = [_join(choice, extract) for choice in choices]
        else:
            lengths = _share(len(parts[0]), len(parts[1]), context - 3)
            kept = [part[:length] for part, length in zip(parts, lengths)]
            orders = [kept, kept[::-1]] if shape == "similarity" else [kept]
            shared, branches = _join(start), [_join(a, delimiter, b, extract) for a, b in orders]
        cut_rows += sum(map(len, kept)) < sum(map(len, parts))
        examples.append(Example(shared, tuple(branches), row.label))
    report_cut(cut_rows, name, context)
    return examples


def encode_rows(
    rows: Sequence[Sequence[str]], tokenizer: Tokenizer, name: object
) -> list[list[Ids]]:
    """The ids of every cell."""
    encoded, unknown, tokens = [], 0, 0
    for first in range(0, len(rows), ROWS_AT_ONCE):
        cells = rows[first : first + ROWS_AT_ONCE]
        parts = tokenizer.encode_each([cell for row in cells for cell in row])
        unknown += tokenizer.count_unknown(np.concatenate(parts))
        tokens += sum(map(len, parts))
        in_order = iter(parts)
        encoded += [[next(in_order) for _ in row] for row in cells]
    report_unknown(unknown, tokens, name)
    return encoded


def fit_choices(text: Ids, choices: Sequence[Ids], room: int) -> list[Ids]:
    """Cut a context once for all its choices, from its start: the question is at its end."""
    longest = max(map(len, choices))
    text_room, choice_room = room - longest, longest
    if longest >= room:
        text_room, choice_room = _share(len(text), longest, room)
    return [text[max(0, len(text) - text_room) :], *(choice[:choice_room] for choice in choices)]


def report_cut(rows: int, name: object, context: int) -> None:
    if rows:
        log.warning("Cut %s of %s to fit %d tokens.", counted(rows, "row"), name, context)


def _share(first: int, second: int, room: int) -> tuple[int, int]:
    """How much of two lengths fits, if the longer one gives way first."""
    return min(first, max(room // 2, room - second)), min(second, max(room // 2, room - first))


def _join(*parts: Sequence[int] | Ids) -> Ids:
    return np.concatenate(parts, dtype=np.int32)
