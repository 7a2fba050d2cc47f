"""How a model gives a table's rows their logits: by a fine-tuned head, or zero-shot."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from gpt1_jax.config import Task, TaskConfig
from gpt1_jax.config.inference import Sampling, TableOptions
from gpt1_jax.data.datasets import Example, Examples
from gpt1_jax.data.tables.columns import TEXT_NAMES, adapt_columns, require_no_cut_sentences
from gpt1_jax.data.tables.known_tasks import known_task
from gpt1_jax.data.tables.opening import Data
from gpt1_jax.data.tables.table import Entry, Table, TableReader
from gpt1_jax.data.tables.task_inputs import Tally, encode_rows, fit_choices, task_examples
from gpt1_jax.data.tables.tasks import TableRow, as_read_by, describe_table, open_for
from gpt1_jax.errors import require
from gpt1_jax.inference.evaluator import Evaluator
from gpt1_jax.inference.generation import MOST_ROWS, generate_pieces
from gpt1_jax.inference.prompts import Framing

SINGLE_TEXTS = ("classification", "completion")
RESPONSE_TOKENS = 200  # the most that `predict` and `eval` let a response have
SENTIMENT_WORDS, SENTIMENT_SUFFIX = ("0=negative", "1=positive"), "very"  # the paper's, for SST-2


@dataclass(frozen=True)
class TableScorer:
    evaluator: Evaluator
    framing: Framing
    learned: Task | None  # None is zero-shot, as in the paper's section 5
    options: TableOptions

    def open(self, data: Data, labelled: bool) -> TableReader:
        """Checks the options first, so that a slip is named before any file is read."""
        learned, options = self.learned, self.options
        if learned:
            require(
                not (options.label_words or options.suffix)
                and (not options.task or known_task(options.task).shape == learned.shape),
                f"This model is fine-tuned for {learned.shape}. Leave out --task and the zero-shot "
                "options.",
            )
            require(
                learned.choices or not options.choices, f"{learned.shape} has no use for --choices."
            )
            require(
                labelled or not options.label, "This model predicts without --label. Leave it out."
            )
        else:
            require(options.task, "This model is not fine-tuned. To use it zero-shot, give --task.")
        require(
            options.max_new_tokens is None or self.framing.responds,
            "max_new_tokens is for a model that was fine-tuned for completion.",
        )
        named = self._asked_task() if learned else self._config()
        shape = learned.shape if learned else known_task(options.task).shape
        lines_unless = None
        if shape in SINGLE_TEXTS and not labelled and options.text in ((), ("1",)):
            lines_unless = (*learned.text, learned.label) if learned else (*TEXT_NAMES, "label")
        return open_for(data, named, options.encoding, lines_unless)

    def table(self, reader: TableReader, entries: list[Entry], labelled: bool) -> Table:
        table = reader.table(entries)
        return as_read_by(self.learned.shape, table, labelled) if self.learned else table

    def responses(self, rows: Sequence[TableRow], tally: Tally) -> list[str]:
        """The likeliest token each time. A prompt that comes again is answered once."""
        copies = Counter(row.texts[0].strip() for row in rows)
        prompts, context = list(copies), self.framing.config.context
        encoded = encode_rows([[prompt] for prompt in prompts], self.framing.tokenizer, tally)
        tally.cut_rows += sum(
            copies[x] for x, [ids] in zip(prompts, encoded) if len(ids) > context - 2
        )
        options = Sampling(self.options.max_new_tokens or RESPONSE_TOKENS, temperature=0)
        found, evaluator = dict.fromkeys(prompts, ""), self.evaluator
        in_order = sorted(prompts, key=len)
        for first in range(0, len(prompts), MOST_ROWS):
            group = in_order[first : first + MOST_ROWS]
            for row, text in generate_pieces(
                evaluator.network, evaluator.params, self.framing, group, options
            ):
                found[group[row]] += text
            if evaluator.on_items:
                evaluator.on_items(sum(map(copies.__getitem__, group)))
        return [found[row.texts[0].strip()] for row in rows]

    def task_for(self, reader: TableReader, table: Table, labelled: bool) -> Task:
        """The task, with the columns that it has in this table."""
        if not self.learned:
            return self._zero_shot_task(table, labelled)
        if reader.is_lines and self.learned.shape in SINGLE_TEXTS:
            return replace(self.learned, text=("1",))
        task = self._asked_task()
        task = task if self.options.text else adapt_columns(task, table, labelled)
        if not (labelled or table.has_header or self.learned.text[0].isdecimal()):
            require_no_cut_sentences(task, table)
        return task

    def logits(self, task: Task, rows: Sequence[TableRow], tally: Tally) -> NDArray:
        if self.learned:
            examples = task_examples(rows, task.shape, self.framing.tokenizer, tally)
            dataset = Examples(examples, is_task=True, fit_shapes=False)
            return self.evaluator.task_logits(self.learned, dataset)
        # A choice scores its mean log-probability, and a class that of its label word.
        words, suffix = self._label_words()
        words = tuple(word.rpartition("=")[2] for word in words)
        texts = [f"{row.texts[0].strip()}{_spaced(suffix)}" for row in rows]
        cells = [[text, *map(_spaced, row.choices or words)] for text, row in zip(texts, rows)]
        dataset = Examples(_continuations(cells, self.framing, tally), fit_shapes=False)
        logits = np.full((len(rows), dataset.branches), -1e30)
        for index, scores in enumerate(self.evaluator.branch_log_probs(dataset)):
            lengths = [1 if words else len(branch) for branch in dataset.examples[index].branches]
            logits[index, : len(scores)] = np.divide(scores, lengths)
        return logits

    def _asked_task(self) -> Task:
        assert self.learned
        columns = {name: getattr(self.options, name) for name in ("text", "choices", "label")}
        return replace(self.learned, **{name: value for name, value in columns.items() if value})

    def _config(self) -> TaskConfig:
        options = self.options
        return TaskConfig(
            options.task, text=options.text, choices=options.choices, label=options.label
        )

    def _label_words(self) -> tuple[tuple[str, ...], str]:
        words, suffix = self.options.label_words, self.options.suffix
        if not words and known_task(self.options.task) == known_task("sst2"):
            return SENTIMENT_WORDS, suffix or SENTIMENT_SUFFIX
        return words, suffix

    def _zero_shot_task(self, table: Table, labelled: bool) -> Task:
        shape, (words, _) = known_task(self.options.task).shape, self._label_words()
        if shape == "multiple_choice":
            require(not words, "multiple_choice has no use for --label_words.")
        else:
            require(
                shape == "classification",
                f"Zero-shot scoring does not cover {shape}. Run gpt1 finetune first.",
            )
            require(len(words) > 1, "Give each class a word, as in --label_words 0=bad 1=good.")
        task = describe_table(self._config(), table, labelled=labelled)
        return replace(task, classes=tuple(word.partition("=")[0] for word in words))


def _continuations(cells: Sequence[Sequence[str]], framing: Framing, tally: Tally) -> list[Example]:
    examples = []
    for row, parts in zip(cells, encode_rows(cells, framing.tokenizer, tally)):
        require(all(map(len, parts[1:])), f"In {tally.name}, {row[0][:40]!r} has an empty choice.")
        room = framing.config.context - len(framing.prefix)
        kept = text, *choices = fit_choices(parts[0], parts[1:], room)
        tally.cut_rows += sum(map(len, kept)) < sum(map(len, parts))
        context = [*framing.prefix, *text] or framing.encode_prompt("")
        examples.append(Example(np.array(context, np.int32), tuple(choices)))
    return examples


def _spaced(text: str) -> str:
    """Puts a space before a word, but none before a Chinese character."""
    text = text.strip()
    return f" {text}" if text and text[0] < "\u2e80" else text
