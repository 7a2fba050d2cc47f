"""Which columns of a table hold the text, the choices and the label."""

import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace

from gpt1_jax.config import Task, TaskConfig
from gpt1_jax.config.schema import TaskShape
from gpt1_jax.data.header import NUMBER, name_key
from gpt1_jax.data.tables.known_tasks import KNOWN_TASKS, Columns, KnownTask, layouts_like
from gpt1_jax.data.tables.table import Table, as_text
from gpt1_jax.errors import UserError, require

# Names are compared as `name_key` gives them.
LABEL_NAMES = ["goldlabel", "label", "labels", "answerkey", "标签"]
OTHER_LABEL_NAMES = ["class", "category", "target", "sentiment", "score", "rating", "answer"]
CONTEXT_NAMES = ["article", "passage", "context", "story", "premise", "question", "prompt"]
TEXT_NAMES = ["text", "sentence", "review", "content", "文本"]
CHOICE = re.compile(
    r"(?:choice|option|ending|answer|sol|选项)?(\d{1,2}|[a-j])|(?:.*\.)?(?:choices|options|endings)(?:\.text)?"
)
IDENTIFIER = re.compile(r"(?i:(.*[\W_])?(id|idx|index|uid|guid)|file)|.*[a-z]I[Dd](Anonymized)?")
LAYOUTS = [layout for task in KNOWN_TASKS.values() for layout in task.layouts]


def choose_columns(table: Table, config: TaskConfig, known: KnownTask, labelled: bool) -> Columns:
    """Flags come first, then a known data set's layout, then what is obvious."""
    is_choice = known.shape == "multiple_choice"
    require(is_choice or not config.choices, "--choices needs --task multiple_choice.")
    same_shape = [x for t in KNOWN_TASKS.values() if t.shape == known.shape for x in t.layouts]
    telling = [x for x in same_shape if len(x.text) > 1 or x.choices]
    layouts = known.layouts or [
        x for x in telling if table.has_header and _has_columns(table, x.choices)
    ]
    usual_label = known.layouts[0].label if known.layouts else ""
    layout = _fitting_layout(table, layouts) or Columns((), usual_label)
    text, choices = config.text or layout.text, config.choices
    label = config.label or ""
    if not label and layout.label and _has_columns(table, [layout.label]):
        label = layout.label
    if is_choice and not choices:
        usable = layout.choices and _has_columns(table, layout.choices)
        choices = layout.choices if usable else _find_choices(table, [*text, label])
    if labelled and not label:
        if known.shape == "completion" and not text:
            raise _refusal(table, "has no obvious prompt and response", "--text and --label")
        label = _find_label(table, [*text, *choices])
    if not text:
        label_names = [] if label else LABEL_NAMES + OTHER_LABEL_NAMES
        text = _find_text(table, known.shape, [*choices, label, *label_names])
    if is_choice and not config.text:
        unlabelled = [] if labelled else LABEL_NAMES + OTHER_LABEL_NAMES
        keys = filter(None, [keys_column(table, choices)])
        _require_whole_context(table, text, [*choices, *keys, label, *unlabelled, *layout.unused])

    # Names outlast positions: the next file may order its columns differently.
    def own_name(name: str, flag: str) -> str:
        index = column_index(table, name, flag)
        return table.columns[index] if name.isdecimal() else name

    return Columns(
        tuple(own_name(name, "--text") for name in text),
        own_name(label, "--label") if labelled else label,
        tuple(own_name(name, "--choices") for name in choices),
    )


def adapt_columns(task: Task, table: Table, labelled: bool) -> Task:
    """The task's columns in another file of its data set, which may be laid out differently."""
    if table.columns[:2] == ["file", "text"] and task.shape == "classification":  # a folder
        return replace(task, text=("text",), label="label")
    stale_numbers = table.has_header and task.text[0].isdecimal()
    if _has_columns(table, task.text) and not stale_numbers:
        return task
    if layout := _fitting_layout(table, layouts_like(task.shape, task.text)):
        keep_label = _has_columns(table, [task.label]) and not task.label.isdecimal()
        return replace(task, text=layout.text, label=task.label if keep_label else layout.label)
    if not (labelled or table.has_header) and len(table.columns) == len(task.text):
        return replace(task, text=tuple(table.columns))  # a bare list of texts
    return task


def describe_columns(task: Task, table: Table, labelled: bool) -> str:
    """Every command says this, because we may have chosen the columns and not the user."""
    roles = {"text": task.text, "choices": task.choices, "label": [task.label] * labelled}

    def shown(role: str, name: str) -> str:
        return repr(table.columns[column_index(table, name, f"--{role}")])

    named = {role: [shown(role, name) for name in names] for role, names in roles.items()}
    return "; ".join(f"{role} in {', '.join(names)}" for role, names in named.items() if names)


def require_no_cut_sentences(task: Task, table: Table) -> None:
    """In a CSV with no header, a second column of free text may be the rest of the first."""
    others = _free_columns(table, [*task.text, *task.choices])
    if task.text == ("1",) and others and str(table.name).lower().endswith(".csv"):
        cells = table.strings(table.columns.index(others[0]))
        require(
            not _holds_words(table, others[0])
            or len(set(cells)) < len(cells)
            or set(cells) <= set(task.classes),
            f"{table.name} has no header, and its commas may either separate columns or belong to "
            "its texts. If it is a table, add a first line that names the columns. If each line is "
            "one text, name the file .txt.",
        )


def keys_column(table: Table, choices: Sequence[str]) -> str | None:
    """Where each choice is an object, as in ARC, its `label` is what the answer refers to."""
    keys = f"{choices[0].removesuffix('text')}label" if len(choices) == 1 else ""
    return keys if keys.endswith(".label") and _has_columns(table, [keys]) else None


def likely_names(given: Iterable[str]) -> set[str]:
    """The names that would show a row to be the header. A number is none: it is a position."""
    known = [name for layout in LAYOUTS for name in (*layout.text, layout.label)]
    names = (*given, *known, *LABEL_NAMES, *OTHER_LABEL_NAMES, *TEXT_NAMES, *CONTEXT_NAMES)
    return {name_key(name) for name in names if name and not name.isdecimal()}


def column_index(table: Table, name: str, flag: str) -> int:
    matches = _matches(table, name)
    if len(matches) != 1:
        problem = "more than one column" if matches else "no column"
        raise _refusal(table, f"has {problem} {name!r}", flag)
    return matches[0]


def _require_whole_context(table: Table, text: Sequence[str], others: Sequence[str]) -> None:
    left_out = [
        name for name in _free_columns(table, [*text, *others]) if _holds_words(table, name)
    ]
    used = {n for name in (*text, *left_out) for n in _matches(table, name)}
    require(
        not left_out,
        f"{table.name}: is {', '.join(map(repr, left_out))} part of the context? Its columns are "
        f"{', '.join(map(repr, table.columns))}. If so, give --text "
        f"{shlex.join(table.columns[n] for n in sorted(used))}. If not, give --text "
        f"{shlex.join(text)}.",
    )


def _has_columns(table: Table, names: Iterable[str]) -> bool:
    return all(_matches(table, name) for name in names)


def _fitting_layout(table: Table, layouts: Sequence[Columns]) -> Columns | None:
    """The first layout whose text the table has, preferring one whose label it has too."""
    width = None if table.has_header else len(table.columns)
    fits = [x for x in layouts if x.headerless_width == width and _has_columns(table, x.text)]
    return max(fits, key=lambda layout: _has_columns(table, [layout.label]), default=None)


def _find_label(table: Table, taken: Sequence[str]) -> str:
    free = _free_columns(table, taken)
    named = [name for key in LABEL_NAMES for name in free if name_key(name) == key][:1]
    named = named or [name for name in free if name_key(name) in OTHER_LABEL_NAMES]
    unnamed = [name for name in free if name_key(name) not in TEXT_NAMES]
    if not named and len(unnamed) == 1 and (taken or len(free) == 2):
        named = unnamed  # the text is accounted for, and one column is left
    if len(named) != 1:
        raise _refusal(table, "has no obvious label column", "--label")
    return named[0]


def _find_choices(table: Table, taken: Sequence[str]) -> tuple[str, ...]:
    free = _free_columns(table, taken) if table.has_header else []
    found = {name: match for name in free if (match := CHOICE.fullmatch(name_key(name)))}
    if len({key[0].removesuffix(key[1] or "") for key in found.values()}) != 1:
        raise _refusal(table, "has no obvious choice columns", "--choices")
    # Answers count the choices in the order of their names, wherever the columns stand.
    return tuple(sorted(found, key=lambda name: (found[name][1] or "").zfill(2)))


def _find_text(table: Table, shape: TaskShape, taken: Sequence[str]) -> tuple[str, ...]:
    free = _free_columns(table, taken)
    worded = [name for name in free if _holds_words(table, name)]
    if shape in ("classification", "completion"):
        named = [name for name in free if name_key(name) in TEXT_NAMES]
        found = named or worded
        if len(found) == 1:
            return tuple(found)
    elif shape == "multiple_choice" and (
        context := [name for key in CONTEXT_NAMES for name in free if name_key(name) == key]
    ):
        return tuple(context)
    elif len(worded) == (1 if shape == "multiple_choice" else 2):
        numbered = len({name_key(name)[:-1] for name in worded}) == 1  # text_a and text_b
        return tuple(sorted(worded, key=name_key) if numbered else worded)
    raise _refusal(table, f"has no obvious text columns for {shape}", "--text")


def _matches(table: Table, name: str) -> list[int]:
    """The columns called `name`, else those nearly called so, else the one at that position.

    A nested field may also go by the end of its path: `choices.text` for `question.choices.text`.
    """
    for key in (str, name_key, lambda name: name_key(name).removesuffix("s")):
        if found := [n for n, column in enumerate(table.columns) if key(column) == key(name)]:
            return found
    if name not in ("text", "label") and (
        found := [n for n, column in enumerate(table.columns) if column.endswith(f".{name}")]
    ):
        return found
    return [int(name) - 1] if name.isdecimal() and 0 < int(name) <= len(table.columns) else []


def _free_columns(table: Table, taken: Sequence[str]) -> list[str]:
    used = {n for name in taken for n in _matches(table, name)}
    if table.has_header:  # columns with no name, such as the row numbers that pandas and R save
        used |= {n for n, name in enumerate(table.columns) if name == str(n + 1)}
    unused = [name for n, name in enumerate(table.columns) if n not in used]
    return [name for name in unused if not IDENTIFIER.fullmatch(name)]


def _holds_words(table: Table, name: str) -> bool:
    cells = table.strings(table.columns.index(name))
    return any(cell.strip() and not NUMBER.fullmatch(cell.strip()) for cell in cells)


def _refusal(table: Table, problem: str, flag: str) -> UserError:
    if table.has_header:
        present = f"Its columns are {', '.join(map(repr, table.columns))}."
    else:
        first = ", ".join(
            f"{n} ({as_text(cell)[:30]!r})" for n, cell in enumerate(table.rows[0], 1)
        )
        present = f"It seems to have no header, so its columns go by number: {first}."
    return UserError(f"{table.name} {problem}. {present} Choose with {flag}.")
