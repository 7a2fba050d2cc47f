"""From a model, a labelled table and settings to the setup of a fine-tuning run."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpt1_jax.config import Config, Task
from gpt1_jax.config.wording import counted
from gpt1_jax.data.datasets import Example, Examples
from gpt1_jax.data.tables.task_inputs import task_examples
from gpt1_jax.data.tables.tasks import read_table_for, read_training_table
from gpt1_jax.storage.stored_model import StoredModel
from gpt1_jax.training import format_1
from gpt1_jax.training.run_setup import (
    OwnCode,
    RunSetup,
    checked_window,
    digest,
    model_config,
    weights_fingerprint,
    with_own_code,
)

log = logging.getLogger(__name__)

MOST_HELD_OUT_ROWS = 2000  # unless data.val_fraction says otherwise


def set_up_finetuning(
    read_base: Callable[[], StoredModel],
    config: Config,
    own: OwnCode = OwnCode(),  # noqa: B008 (immutable)
) -> RunSetup:
    base = read_base()
    base.require_network(own.network, config.init)
    encoding, path = config.data.encoding or format_1.table_encoding(config), config.task.train
    task, rows = read_training_table(config.task, encoding)
    val_rows = []
    if config.task.val:
        val_rows = read_table_for(task, config.task.val, labelled=True, encoding=encoding)
    tokenizer = base.tokenizer.for_task("".join((*row.texts, *row.choices)) for row in rows)
    model = model_config(config.model, base, tokenizer)
    window = checked_window(config.data, model)
    train = task_examples(rows, task.shape, tokenizer, window, path)
    if val_rows:
        val = task_examples(val_rows, task.shape, tokenizer, window, config.task.val)
    else:
        train, val = _hold_out(train, config.data.val_fraction)
    log.info("%s", _describe(task, len(train), len(val)))

    contents = [[(row.texts, row.choices, row.label) for row in part] for part in (rows, val_rows)]
    fingerprints = {"table": digest(contents)} | weights_fingerprint(base)
    datasets = Examples(train, is_task=True), Examples(val, is_task=True) if val else None
    # Prediction cuts texts where training did, or would have.
    positions = min(window, max(base.usable_context, datasets[0].length))
    config = replace(config, model=model)
    setup = RunSetup(
        config, tokenizer, *datasets, fingerprints, read_base, task, positions=positions
    )
    return with_own_code(setup, own)


def _describe(task: Task, train: int, val: int) -> str:
    """Names the columns in use, because we may have chosen them and not the user."""
    columns = {"text": task.text, "choices": task.choices, "label": [task.label]}
    found = [f"{role} in {', '.join(map(repr, names))}" for role, names in columns.items() if names]
    classes = f" ({len(task.classes)} classes)" if task.classes else ""
    validation = f" and {val:,} to validate by {task.metric}" if val else ""
    return f"{counted(train, 'row')} to train on{validation}: {'; '.join(found)}{classes}"


def _hold_out(examples: list[Example], share: float | None) -> tuple[list[Example], list[Example]]:
    count = min(len(examples) // 10, MOST_HELD_OUT_ROWS)
    if share is not None:
        count = min(math.ceil(share * len(examples)), len(examples) - 1)
    # Tables are often sorted by label. The split is the same for every train.seed.
    shuffled = [examples[i] for i in np.random.default_rng(0).permutation(len(examples))]
    return shuffled[count:], shuffled[:count]
