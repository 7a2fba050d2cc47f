"""A network with its weights and its tokenizer, and all that can be done with it."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike, NDArray

from gpt1_jax import runtime
from gpt1_jax.config import DataConfig, ModelConfig, Task, as_tuple, dotted
from gpt1_jax.config.inference import Sampling, TableOptions
from gpt1_jax.config.schema import is_completion
from gpt1_jax.config.wording import gigabytes
from gpt1_jax.data.batching import padded_length
from gpt1_jax.data.corpus.passing import passing_corpus
from gpt1_jax.data.tables.opening import Data
from gpt1_jax.data.tokenizer import Tokenizer
from gpt1_jax.errors import UserError, require
from gpt1_jax.inference.evaluator import Evaluator
from gpt1_jax.inference.generation import generate_pieces
from gpt1_jax.inference.inspection import Inspection, embed_texts, inspect_text
from gpt1_jax.inference.prediction import (
    OnRows,
    Prediction,
    Predictions,
    evaluate_table,
    require_other_file,
)
from gpt1_jax.inference.prompts import Framing
from gpt1_jax.inference.scoring import evaluate_corpus, score_texts
from gpt1_jax.inference.self_check import sound_backend
from gpt1_jax.inference.table_scorer import TableScorer
from gpt1_jax.model.functions import (
    apply,
)
from gpt1_jax.model.gpt import GPT, Operations
from gpt1_jax.model.modern import network_for
from gpt1_jax.storage.export import write_folder
from gpt1_jax.storage.stored_model import StoredModel

LOGIT_TOKENS_AT_ONCE = 4096

PathLike = str | os.PathLike


@dataclass(frozen=True, eq=False)
class Model:
    network: GPT = field(repr=False)
    params: dict = field(repr=False)
    tokenizer: Tokenizer = field(repr=False)
    lines: bool = False  # trained on one example a line
    task: Task | None = None
    name: str | None = None  # the MODEL that it was loaded from
    positions: int | None = None  # how many of them training reached; None is all

    @property
    def config(self) -> ModelConfig:
        return self.network.config

    @property
    def responds(self) -> bool:
        """Whether it was fine-tuned for completion, and so answers a prompt."""
        return is_completion(self.task)

    @property
    def has_own_network(self) -> bool:
        return type(self.network) is not network_for(self.config)

    def logits(self, ids: ArrayLike) -> Float[Array, "B T V"]:
        try:
            ids, config = np.asarray(ids), self.config
        except ValueError:
            raise UserError("The rows of ids differ in length. Pad them on the right.") from None
        require(ids.ndim == 2 and ids.size and ids.dtype.kind in "iu", "ids must be (B, T) ints.")
        size, most = 4 * ids.size * config.vocab_size, runtime.host_memory() // 3
        require(
            size <= most,
            f"These logits would take {gigabytes(size)}, and the limit is a third of the memory, "
            f"{gigabytes(most)}. Pass fewer rows at a time, or use model.score.",
        )
        length = ids.shape[1]
        require(length <= config.context, f"{length} ids exceed the context of {config.context}.")
        require(
            0 <= ids.min() <= ids.max() < config.vocab_size,
            f"Token ids must be from 0 to {config.vocab_size - 1}; got {ids.min()} to {ids.max()}.",
        )
        padding = padded_length(length, config.context) - length
        padded = np.pad(ids.astype(np.int32), [(0, 0), (0, padding)])
        rows = max(1, LOGIT_TOKENS_AT_ONCE // padded.shape[1])
        parts = np.split(padded, range(rows, len(padded), rows))
        network = self._fast_network
        return jnp.concatenate([apply(network, self.params, part)[:, :length] for part in parts])

    def generate(self, prompts: str | Sequence[str] = "", **options: Any) -> list[str]:
        """`num_samples` continuations of each prompt, in order. Options are `Sampling`'s."""
        prompts, sampling = _as_texts(prompts), Sampling(**options)
        pieces: list[list[str]] = [[] for _ in range(len(prompts) * sampling.num_samples)]
        for row, text in generate_pieces(
            self._fast_network, self.params, self._framing, prompts, sampling
        ):
            pieces[row].append(text)
        return ["".join(row) for row in pieces]

    def stream(self, prompt: str = "", **options: Any) -> Iterator[str]:
        """One continuation, a piece at a time as it is made."""
        sampling, framing = Sampling(**options), self._framing
        require(sampling.num_samples == 1, "stream() gives one sample. Use generate() for more.")
        framing.encode_prompt(prompt)  # to fail now, not at the first piece
        pieces = generate_pieces(
            self._fast_network, self.params, framing, [prompt], sampling, eager=True
        )
        return (text for _, text in pieces if text)

    def score(
        self, texts: str | Sequence[str], contexts: str | Sequence[str] = ""
    ) -> NDArray[np.float64]:
        """Each text's log-probability, after one context for all or one for each."""
        texts = _as_texts(texts)
        contexts = [contexts] * len(texts) if isinstance(contexts, str) else _as_texts(contexts)
        require(len(contexts) == len(texts), "Give one context, or one for each text.")
        return score_texts(self._evaluator, self._framing, texts, contexts)

    def evaluate(
        self, data: Data, stride: int | None = None, on_rows: OnRows | None = None, **options: Any
    ) -> dict[str, Any]:
        """Loss on text, or a task's metrics on a table. Options are `TableOptions`'."""
        table = TableOptions(**options)
        if self.task or table.task:
            require(stride is None, "stride is for running text. A table's rows are scored whole.")
            return evaluate_table(self._scorer(table), data, on_rows)
        require(
            not (table.label or table.choices or table.label_words or table.suffix),
            "This model is not fine-tuned. To score a table zero-shot, give --task.",
        )
        require(len(table.text) < 2, "Text is read from one column. To score a table, give --task.")
        text = DataConfig(
            format="lines" if self.lines else "text",
            encoding=table.encoding,
            column=table.text[0] if table.text else DataConfig.column,
        )
        corpus = passing_corpus(data, text, self.tokenizer)
        return evaluate_corpus(self._evaluator, corpus, self._framing.config.context, stride)

    def predict(self, data: Data, **options: Any) -> list[Prediction]:
        """The line, the prediction and the probabilities of each row of a table, in order."""
        return list(self.iter_predictions(data, **options))

    def iter_predictions(
        self, data: Data, on_rows: OnRows | None = None, **options: Any
    ) -> Iterator[Prediction]:
        """As `predict`, in memory that does not grow with the number of rows."""
        return iter(Predictions(self._scorer(TableOptions(**options)), data, on_rows))

    def write_predictions(
        self, data: Data, out: PathLike, on_rows: OnRows | None = None, **options: Any
    ) -> None:
        """Writes the table's own rows to `out`, with the prediction and its probability added."""
        path = Path(out).expanduser()
        require_other_file(data, path)
        Predictions(self._scorer(TableOptions(**options)), data, on_rows).write(path)

    def inspect(self, text: str) -> Inspection:
        """The text's tokens, with every hidden state, attention map and log-probability."""
        self._require_unrounded()
        [text] = _as_texts([text])
        return inspect_text(self.network, self.params, self._framing, text)

    def embed(self, texts: str | Sequence[str]) -> Float[NDArray, "N D"]:
        """The mean of each text's last hidden states."""
        return embed_texts(self._evaluator, self._framing, _as_texts(texts))

    def export(self, folder: PathLike) -> None:
        """Write a folder that transformers loads."""
        write_folder(self.stored(), Path(folder).expanduser())

    def stored(self) -> StoredModel:
        self._require_unrounded()
        weights = {name: np.asarray(leaf) for name, leaf in dotted(self.params).items()}
        network = type(self.network).__name__ if self.has_own_network else None
        return StoredModel(
            self.config, weights, self.tokenizer, self.lines, self.task, self.positions, network
        )

    def _require_unrounded(self) -> None:
        require(
            all(leaf.dtype == np.float32 for leaf in jax.tree.leaves(self.params)),
            'This model was rounded as it was loaded. Load it with precision="float32".',
        )

    @property
    def _fast_network(self) -> GPT:
        """A network that was built by hand has the plain operations, which are slower."""
        if type(self.network.ops) is not Operations:
            return self.network
        backend = sound_backend(self.config, jax.local_devices()[0], self.network.ops.dtype)
        return self.network.clone(ops=backend)

    def _scorer(self, options: TableOptions) -> TableScorer:
        return TableScorer(self._evaluator, self._framing, self.task, options)

    @property
    def _framing(self) -> Framing:
        reached = replace(self.config, context=self.positions or self.config.context)
        return Framing(reached, self.tokenizer, self.lines, self.responds)

    @property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self._fast_network, self.params)


def _as_texts(texts: str | Sequence[str]) -> tuple[str, ...]:
    texts = as_tuple(texts)
    require(
        all(isinstance(text, str) for text in texts),
        "Give a string or a list of strings. For token ids, call tokenizer.decode first.",
    )
    return texts
