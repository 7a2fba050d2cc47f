"""What a label column means: classes, scores, or the answers to multiple-choice questions."""

import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from string import ascii_uppercase

from gpt1_jax.config import Task, TaskConfig
from gpt1_jax.config.wording import counted
from gpt1_jax.data.header import NUMBER
from gpt1_jax.data.tables.columns import column_index
from gpt1_jax.data.tables.known_tasks import KnownTask
from gpt1_jax.data.tables.table import Table
from gpt1_jax.errors import UserError, require

log = logging.getLogger(__name__)

MISSING_LABELS = {"", "na", "<na>", "nan", "null", "n/a", "#n/a", "#value!", "#ref!", "#div/0!"}
ANSWER_STYLES = {"0": "counted from 0", "1": "counted from 1", "A": "letters", "text": "texts"}
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # or three decimals; there is no telling
MOST_CLASSES = 1000

Names = tuple[str, ...]


@lru_cache(maxsize=4096)
def label_key(label: str) -> str:
    """What two spellings of one label share: "Yes" and "yes ", 1 and 1.0, 0,5 and 0.5."""
    key = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    if not NUMBER.fullmatch(key) or THOUSANDS.fullmatch(key):
        return key.removesuffix(".")
    key = key.replace(",", ".")
    # Not through float() as a rule: the codes "01" and "1", or "2.1" and "2.10", are distinct.
    return re.sub(r"\.0*$", "", str(float(key)) if re.search("e[-+]", key) else key)


def read_labels(table: Table, task: Task) -> list[str]:
    index = column_index(table, task.label, "--label")
    require(
        all(index != column_index(table, name, "--text") for name in task.text),
        f"{task.label!r} cannot be both --text and --label.",
    )
    labels = [label.strip() for label in table.strings(index)]
    missing = MISSING_LABELS - set(map(label_key, task.classes))
    for n, label in enumerate(labels):
        if label.casefold() in missing or isinstance(table.rows[n][index], list):
            raise UserError(
                f"{table.where(n)} has no label: {task.label!r} holds {label[:40]!r}. A row takes "
                "one label. Give it one, or remove it; if that is a class, spell it another way."
            )
    return labels


def is_regression(table: Table, labels: list[str], config: TaskConfig, known: KnownTask) -> bool:
    if config.regression is not None:
        return config.regression
    keys, is_similarity = set(map(label_key, set(labels))), known.shape == "similarity"
    fractions = sorted(
        k for k in keys if NUMBER.fullmatch(k) and ("." in k or is_similarity and "," in k)
    )
    if fractions and not is_similarity and all(map(NUMBER.fullmatch, keys)):
        example = next(label for label in labels if label_key(label) == fractions[0])
        raise UserError(
            f"{table.name} has labels such as {example}. Give --task.regression true if they "
            "are scores, or false if they name classes."
        )
    return is_similarity and (bool(fractions) or known.metric == "pearson")


def read_scores(table: Table, labels: list[str]) -> list[float]:
    commas = [label for label in labels if "," in label]
    if commas and all(map(THOUSANDS.fullmatch, commas)):
        raise UserError(
            f"{table.where(labels.index(commas[0]))}: the comma in {commas[0]} may mark decimals "
            "or thousands. Write scores with a decimal point and no thousands mark."
        )
    scores = [float(x.replace(",", ".")) if NUMBER.fullmatch(x) else math.nan for x in labels]
    for n, score in enumerate(scores):
        if not math.isfinite(score):
            raise UserError(f"{table.where(n)}: the score {labels[n]!r} is not a number like 3.5.")
    return scores


def find_classes(table: Table, task: Task, labels: list[str]) -> Names:
    """Each class in its commonest spelling. Sorted, so that the rows' order does not matter."""
    keys = set(map(label_key, set(labels)))
    spellings = Counter(tuple(_parts(key)) for key in keys)
    combined = {
        key
        for key in keys
        if len(parts := tuple(_parts(key))) > 1
        and not NUMBER.fullmatch(key)
        and (spellings[parts] > 1 or any((part,) in spellings for part in parts))
    }
    if combined:
        log.warning(
            "%s has labels such as %r. A row takes one label, so each combination is a class.",
            table.name,
            min(combined),
        )

    def class_of(label: str) -> str:
        key = label_key(label)
        return ",".join(_parts(key)) if key in combined else key

    names: dict[str, str] = {}
    for label, _ in sorted(Counter(labels).items(), key=lambda item: (-item[1], item[0])):
        key = class_of(label)
        names.setdefault(key, key if NUMBER.fullmatch(key) else label)
    require(
        len(names) > 1,
        f"Every row of {table.name} has the label {labels[0]!r} in {task.label!r}. "
        "Add rows of another class, or choose another column with --label.",
    )
    counts = Counter(map(class_of, labels))
    lone = [n for n, label in enumerate(labels) if counts[class_of(label)] == 1]
    require(
        len(names) <= MOST_CLASSES and (len(labels) < 100 or 2 * len(lone) <= len(labels)),
        f"{task.label!r} has {len(names):,} different values in {len(labels):,} rows, which are "
        f"too many for classes (the limit is {MOST_CLASSES:,}, and most must repeat). Choose "
        "another column with --label, or give --task.regression true for scores.",
    )
    if lone and len(labels) >= 10:
        classes = counted(len(lone), "class has", "classes have")
        first = f"{labels[lone[0]][:40]!r} at {table.where(lone[0])}"
        log.warning("%s one row only, such as %s. A slip?", classes, first)

    def size(key: str) -> float:
        return float(key.replace(",", "")) if NUMBER.fullmatch(key) else math.inf

    return tuple(names[key] for key in sorted(names, key=lambda key: (size(key), key)))


def answer_names(style: str, choices: Names) -> Names:
    if style == "text":
        return choices
    if style == "A":
        return tuple(ascii_uppercase[n] if n < 26 else str(n + 1) for n in range(len(choices)))
    return tuple(str(n + int(style)) for n in range(len(choices)))


def answer_style(
    table: Table, task: Task, labels: list[str], choices: list[Names], usual: str | None
) -> str:
    """The one way of reading the answers that fits every row."""
    readings = {
        style: [_index(label, answer_names(style, row)) for label, row in zip(labels, choices)]
        for style in sorted(ANSWER_STYLES, key=lambda style: style != usual)
    }
    # If none fits, the nearest is the one whose error names the row at fault.
    best = min(readings, key=lambda style: readings[style].count(None))
    for style, reading in readings.items():
        require(
            best == usual or None in reading or reading == readings[best],
            f"The answers in {table.name} may be {ANSWER_STYLES[best]} or {ANSWER_STYLES[style]}: "
            f"every row fits both. Write {task.label!r} as letters (A, B, ...).",
        )
    return best


def label_indices(table: Table, labels: list[str], names: Sequence[Names]) -> list[int]:
    """Where each label stands among its row's `names`, which are the classes or the answers."""
    indices = []
    for n, (label, known) in enumerate(zip(labels, names)):
        index = _index(label, known)
        if index is None:
            raise UserError(
                f"{table.where(n)}: the label {label!r} is none of "
                f"{', '.join(map(repr, known[:20]))}. Correct it, or remove the row."
            )
        indices.append(index)
    return indices


@lru_cache(maxsize=4096)
def _index(label: str, names: Names) -> int | None:
    """The strictest match wins, since choices may differ in letter case alone."""

    def as_decimal(label: str) -> str:
        return re.sub(r"^(\d+)\.000$", r"\1", label_key(label))

    for key in str, label_key, lambda label: _parts(label_key(label)), as_decimal:
        keys = [key(name) for name in names]
        if key(label) in keys:
            return keys.index(key(label))
    return None


def _parts(key: str) -> list[str]:
    return sorted(part.strip(" '\"") for part in re.split(r"[,;|]", key.strip("[]")))
