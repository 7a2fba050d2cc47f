"""Which columns of a table hold the text, the choices and the label."""

import re
from collections.abc import Iterable, Sequence

from gpt1_jax.config import TaskShape
from gpt1_jax.data.known_tasks import KNOWN_TASKS, Layout
from gpt1_jax.data.tables import NUMBER, Table, name_key
from gpt1_jax.errors import UserError

# Names are compared as `name_key` gives them.
LABEL_NAMES = ["goldlabel", "label", "labels", "标签"]
OTHER_LABEL_NAMES = ["class", "category", "target", "sentiment", "score", "rating", "answer"]
TEXT_NAMES = ["text", "sentence", "review", "content", "文本"]
CHOICE = re.compile(
    r"(?:choice|option|ending|answer|sol|选项)?(\d{1,2}|[a-j])|choices|options|endings"
)
IDENTIFIER = re.compile(r"(?i:(.*[\W_])?(id|idx|index|uid|guid))|.*[a-z]I[Dd]")
LAYOUTS = [layout for task in KNOWN_TASKS.values() for layout in task.layouts]


def likely_names(given: Iterable[str]) -> set[str]:
    """Keys that mark a row as the header. A bare number does not: it names a position."""
    known = [name for layout in LAYOUTS for name in (*layout.text, layout.label)]
    names = (*given, *known, *LABEL_NAMES, *OTHER_LABEL_NAMES, *TEXT_NAMES)
    return {name_key(name) for name in names if name and not name.isdecimal()}


def column_index(table: Table, name: str, flag: str) -> int:
    matches = _matches(table, name)
    if len(matches) != 1:
        problem = "more than one column" if matches else "no column"
        raise _refusal(table, f"has {problem} {name!r}", flag)
    return matches[0]


def has_columns(table: Table, names: Iterable[str]) -> bool:
    return all(_matches(table, name) for name in names)


def fitting_layout(table: Table, layouts: Sequence[Layout]) -> Layout | None:
    """The first layout whose text the table has, preferring one whose label it has too."""
    width = None if table.has_header else len(table.columns)
    fits = [x for x in layouts if x.headerless_width == width and has_columns(table, x.text)]
    return max(fits, key=lambda layout: has_columns(table, [layout.label]), default=None)


def find_label(table: Table, taken: Sequence[str]) -> str:
    free = _free_columns(table, taken)
    named = [name for key in LABEL_NAMES for name in free if name_key(name) == key][:1]
    named = named or [name for name in free if name_key(name) in OTHER_LABEL_NAMES]
    unnamed = [name for name in free if name_key(name) not in TEXT_NAMES]
    if not named and len(unnamed) == 1 and (taken or len(free) == 2):
        named = unnamed  # the text is accounted for, and one column is left
    if len(named) != 1:
        raise _refusal(table, "has no one obvious label column", "--label")
    return named[0]


def find_choices(table: Table, taken: Sequence[str]) -> tuple[str, ...]:
    free = _free_columns(table, taken) if table.has_header else []
    found = {name: match for name in free if (match := CHOICE.fullmatch(name_key(name)))}
    if len({key[0].removesuffix(key[1] or "") for key in found.values()}) != 1:
        raise _refusal(table, "has no obvious choice columns", "--choices")
    # Answers count the choices in the order of their names, wherever the columns stand.
    return tuple(sorted(found, key=lambda name: (found[name][1] or "").zfill(2)))


def find_text(table: Table, shape: TaskShape, taken: Sequence[str]) -> tuple[str, ...]:
    free = _free_columns(table, taken)
    worded = [name for name in free if _holds_words(table, name)]
    if shape == "classification":
        named = [name for name in free if name_key(name) in TEXT_NAMES]
        found = named or worded
        if len(found) == 1:
            return tuple(found)
    elif len(worded) == (1 if shape == "multiple_choice" else 2):
        numbered = len({name_key(name)[:-1] for name in worded}) == 1  # text_a and text_b
        return tuple(sorted(worded, key=name_key) if numbered else worded)
    raise _refusal(table, f"has no obvious text columns for {shape}", "--text")


def _matches(table: Table, name: str) -> list[int]:
    """The columns called `name`, else those nearly called so, else the one at that position."""
    for key in (str, name_key, lambda name: name_key(name).removesuffix("s")):
        if found := [n for n, column in enumerate(table.columns) if key(column) == key(name)]:
            return found
    return [int(name) - 1] if name.isdecimal() and 0 < int(name) <= len(table.columns) else []


def _free_columns(table: Table, taken: Sequence[str]) -> list[str]:
    used = {n for name in taken for n in _matches(table, name)}
    return [
        name
        for n, name in enumerate(table.columns)
        if n not in used and not IDENTIFIER.fullmatch(name) and any(table.strings(n))
    ]


def _holds_words(table: Table, name: str) -> bool:
    cells = table.strings(table.columns.index(name))
    return any(cell.strip() and not NUMBER.fullmatch(cell.strip()) for cell in cells)


def _refusal(table: Table, problem: str, flag: str) -> UserError:
    if table.has_header:
        present = f"Its columns are {', '.join(map(repr, table.columns))}."
    else:
        first = ", ".join(f"{n} ({str(cell)[:30]!r})" for n, cell in enumerate(table.rows[0], 1))
        present = f"It seems to have no header, so its columns go by number: {first}."
    return UserError(f"{table.path} {problem}. {present} Choose with {flag}.")
