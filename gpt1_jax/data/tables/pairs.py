"""Prompts and their responses: where a table has them, and the tokens that frame them.

    start prompt delimiter | response end

The loss is on what follows the bar. The end is the extract token, which every model has once it
is fine-tuned, and which no text can spell.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpt1_jax.data.header import name_key
from gpt1_jax.data.tables.table import ABSENT, Table
from gpt1_jax.data.tokenizer import TASK_TOKENS, Ids, Tokenizer
from gpt1_jax.errors import UserError, require

JOINER = "\n"  # between the columns of a prompt, and between the turns of a conversation
CONVERSATIONS = {"messages": ("role", "content"), "conversations": ("from", "value")}
ASSISTANTS = ("assistant", "gpt")


def frame_prompt(ids: Ids | Sequence[int], tokenizer: Tokenizer, room: int) -> Ids:
    """A prompt that is longer than `room` loses its start, since the question is at its end."""
    start, delimiter, _ = (tokenizer.special_ids[token] for token in TASK_TOKENS)
    return np.array([start, *ids[max(0, len(ids) - room) :], delimiter], np.int32)


def end_id(tokenizer: Tokenizer) -> int:
    return tokenizer.special_ids[TASK_TOKENS[-1]]


def with_conversations(table: Table, labelled: bool) -> Table:
    """Makes `completion` of the last answer in a list of messages, and `prompt` of the rest."""
    keys = list(map(name_key, table.columns))
    for name, fields in CONVERSATIONS.items():
        if all(f"{name}.{field}" in keys for field in fields):
            roles, contents = (keys.index(f"{name}.{field}") for field in fields)
            pairs = [
                _pair(table, n, x[roles], x[contents], labelled) for n, x in enumerate(table.rows)
            ]
            return replace(table, columns=["prompt", "completion"], rows=pairs)
    return table


def _pair(table: Table, row: int, roles: list, contents: list, labelled: bool) -> list[str]:
    if contents is ABSENT or not all(isinstance(content, str) for content in contents):
        raise UserError(f"{table.where(row)} has no messages, or one whose content is no text.")
    is_answered = roles[-1] in ASSISTANTS
    require(
        is_answered or not labelled, f"{table.where(row)} does not end with the assistant's answer."
    )
    before = contents[:-1] if is_answered else contents
    return [JOINER.join(filter(None, map(str.strip, before))), contents[-1] if is_answered else ""]
