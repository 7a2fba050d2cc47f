"""load(), train() and finetune(), and the model that each returns."""

import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float
from numpy.typing import ArrayLike, NDArray

from gpt1_jax import runtime
from gpt1_jax.config import Config, DataConfig, ModelConfig, Task, as_tuple, dotted, nested
from gpt1_jax.config.inference import Sampling, TableOptions
from gpt1_jax.config.loading import load_config, load_config_for
from gpt1_jax.config.wording import gigabytes
from gpt1_jax.data.batching import padded_length
from gpt1_jax.data.corpus.passing import passing_corpus
from gpt1_jax.data.tables.opening import IN_MEMORY, Data, is_path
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
from gpt1_jax.inference.table_scorer import TableScorer
from gpt1_jax.model.fast.backend import choose_backend
from gpt1_jax.model.fast.matmul import quantize
from gpt1_jax.model.functions import (
    apply,
    check_shapes,
    initial_weights,
    parameter_shapes,
    report_unused,
)
from gpt1_jax.model.gpt import GPT, Operations
from gpt1_jax.model.modern import Modern, network_for
from gpt1_jax.storage import huggingface
from gpt1_jax.storage.cache import cache_compilations
from gpt1_jax.storage.export import write_folder
from gpt1_jax.storage.models import read_model, read_tokenizer
from gpt1_jax.storage.stored_model import StoredModel
from gpt1_jax.training.finetuning import set_up_finetuning
from gpt1_jax.training.loop import OnStep, run_training, started_afresh
from gpt1_jax.training.placement import place_run, this_hardware
from gpt1_jax.training.pretraining import set_up_pretraining
from gpt1_jax.training.progress import displayed
from gpt1_jax.training.run_setup import OwnCode, RunSetup

log = logging.getLogger(__name__)

LOGIT_TOKENS_AT_ONCE = 4096

PathLike = str | os.PathLike
Precision = Literal["float32", "bfloat16", "int8"]
ConfigLike = Config | PathLike | Mapping[str, Any]  # a preset, a YAML file, or dotted keys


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
        return bool(self.task and not self.task.has_head)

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
        backend = choose_backend(self.config, jax.local_devices()[0], self.network.ops.dtype)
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


def load(
    name: PathLike,
    precision: Precision = "float32",
    splitting: huggingface.Splitting = "openai",
    network: type[GPT] | None = None,
) -> Model:
    """Open a run folder, a Hugging Face format folder or a model on the hub."""
    require(precision in ("float32", "bfloat16", "int8"), f"Unknown precision {precision!r}.")
    require(splitting in ("openai", "huggingface"), f"Unknown splitting {splitting!r}.")
    cache_compilations()
    network, stored = _own_code(network).network, read_model(name, splitting, lazily=True)
    stored.require_network(network, name)
    require(not (network and precision == "int8"), "int8 is for GPT alone. Try bfloat16.")
    dtype = "float32" if precision == "int8" else precision
    backend = choose_backend(stored.config, jax.local_devices()[0], dtype)
    module = (network or network_for(stored.config))(stored.config, backend)
    weights, stored = dict(stored.weights), replace(stored, weights={})
    shapes = parameter_shapes(module, stored.task)
    check_shapes(weights, shapes, name)
    report_unused(weights, shapes, name)
    # Only GPT's own matrices are rounded, as other layers may need their precision.
    ours = network_for(stored.config)(stored.config)
    rounded = parameter_shapes(ours) if precision != "float32" else {}
    params = {}
    for key in shapes:  # one at a time, so that two copies of the model are never held
        weight: Any = jax.device_put(np.asarray(weights.pop(key)))
        if len(rounded.get(key, ())) == 2 and not key.startswith("position_embedding"):
            weight = jax.jit(quantize)(weight) if precision == "int8" else weight.astype(dtype)
        params[key] = jax.block_until_ready(weight)
    runtime.return_freed_memory()
    facts = stored.tokenizer, stored.lines, stored.task, str(name), stored.positions
    return Model(module, nested(params), *facts)


def init(config: ModelConfig | GPT, seed: int = 0, task: Task | None = None) -> dict:
    """Fresh parameters for a network, or for `GPT(config)`."""
    network = network_for(config)(config) if isinstance(config, ModelConfig) else config
    return jax.device_put(nested(initial_weights(network, seed, task)))


def train(
    config: ConfigLike = "demo",
    on_step: OnStep | None = None,
    progress: bool | None = None,
    *,
    network: type[GPT] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    fresh: bool = False,
) -> Model:
    """Pretrain, or resume, and return the best checkpoint. Its `name` is the run folder.

    Notices and progress are shown if `progress` is true, which it is unless `on_step` is given.
    An `optimizer` is used as it is, with its own rate and clipping. With `fresh`, an earlier
    run is moved aside and not resumed.
    """
    started, config = time.monotonic(), _as_config(config, "train", optimizer)
    with _reporting(on_step, progress) as report:
        model, verdict = pretrain(config, report, started, network, optimizer, fresh)
        log.info("%s", verdict)
    return model


def pretrain(
    config: Config,
    on_step: OnStep,
    started: float,
    network: Any = None,
    optimizer: Any = None,
    fresh: bool = False,
) -> tuple[Model, str]:
    """The best checkpoint, and the verdict on it."""
    _tune_process()
    set_up = partial(set_up_pretraining, config, this_hardware(), own=_own_code(network, optimizer))
    folder, verdict = run_training(started_afresh(set_up) if fresh else set_up(), on_step, started)
    return load(folder, network=network), verdict


def finetune(
    model: Model | PathLike,
    config: ConfigLike,
    on_step: OnStep | None = None,
    progress: bool | None = None,
    *,
    network: type[GPT] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    fresh: bool = False,
) -> Model:
    """Fine-tune on a labelled table. Dotted keys change the paper's recipe.

    In a dict, "task.train" and "task.val" may be tables in memory.
    """
    config, in_memory = _take_tables(config)
    config = _as_config(config, "finetune", optimizer)
    _tune_process()
    with _reporting(on_step, progress) as report:
        set_up = partial(finetuning_setup, model, config, network, optimizer, in_memory)
        setup = started_afresh(set_up) if fresh else set_up()
        folder, verdict = run_training(setup, report)
        if verdict:
            log.info("%s", verdict)
    return load(folder, network=setup.own.network)


def finetuning_setup(
    model: Model | PathLike,
    config: Config,
    network: Any = None,
    optimizer: Any = None,
    in_memory: dict[str, Data] | None = None,
) -> RunSetup:
    if isinstance(model, Model):
        read_base, name = model.stored, model.name
        network = network or (type(model.network) if model.has_own_network else None)
    else:
        read_base, name = partial(read_model, model), str(model)
    own = _own_code(network, optimizer)
    return set_up_finetuning(read_base, replace(config, init=name), own, in_memory)


def estimate(config: ConfigLike, network: type[GPT] | None = None) -> dict[str, str]:
    """What a run would cost. Without data, what one step of full rows would."""
    config = _as_config(config, "train")
    if config.task.train and config.init:
        setup = finetuning_setup(config.init, config, network)
    elif config.data.path:
        setup = set_up_pretraining(config, this_hardware(), own=_own_code(network))
    else:
        require(not config.is_auto, "This preset is sized to its text. Give --data.path.")
        model = read_model(config.init).config if config.init else config.model
        if not config.init:
            kind = config.data.tokenizer
            require(
                kind != "char", "A character model's size depends on its text. Give --data.path."
            )
            model = replace(model, vocab_size=(read_tokenizer(kind) or config.data).vocab_size)
        length = config.data.window or model.context
        placement = place_run(replace(config, model=model), length, network)
        return placement.estimates(config.train.steps, length)
    placement = place_run(setup.config, setup.train.length, network, setup.task)
    return placement.estimates(setup.steps, setup.train.target_count / len(setup.train))


def _own_code(network: Any = None, optimizer: Any = None) -> OwnCode:
    is_module = isinstance(network, type) and issubclass(network, nn.Module)
    require(
        network is None or (is_module and hasattr(network, "logits")),
        "A network is a class, not an instance: a subclass of gpt1_jax.GPT, or of gpt1_jax.Layer "
        "with GPT's __call__ and logits.",
    )
    require(
        optimizer is None or isinstance(optimizer, optax.GradientTransformation),
        "An optimizer is an optax transformation, such as optax.lion(1e-4).",
    )
    require(
        network is not Modern, "Modern is one of our networks. Set model.arch to modern instead."
    )
    return OwnCode(None if network is GPT else network, optimizer)


def _as_texts(texts: str | Sequence[str]) -> tuple[str, ...]:
    texts = as_tuple(texts)
    require(
        all(isinstance(text, str) for text in texts),
        "Give a string or a list of strings. For token ids, call tokenizer.decode first.",
    )
    return texts


def _take_tables(config: ConfigLike) -> tuple[ConfigLike, dict[str, Data]]:
    """Takes the tables that are in memory out of the settings, which are stored as YAML."""
    if not isinstance(config, Mapping):
        return config, {}
    settings = {key: value for key, value in config.items() if key != "task"}
    settings |= {f"task.{key}": value for key, value in config.get("task", {}).items()}
    tables = {key: settings.get(key) for key in ("task.train", "task.val")}
    tables = {key: data for key, data in tables.items() if not (data is None or is_path(data))}
    return settings | dict.fromkeys(tables, IN_MEMORY), tables


def _as_config(config: ConfigLike, command: str, optimizer: Any = None) -> Config:
    if isinstance(config, Mapping):
        unused = [key for key in dotted(dict(config)) if optimizer and key.startswith("optim.")]
        require(not unused, f"Your optimizer is used as it is. Leave out {', '.join(unused)}.")
        return load_config_for(command, None, config)
    return config if isinstance(config, Config) else load_config(config)


@contextmanager
def _reporting(on_step: OnStep | None, progress: bool | None) -> Iterator[OnStep]:
    is_shown = on_step is None if progress is None else progress
    with displayed() if is_shown else nullcontext() as display:

        def report(record: dict[str, Any], steps: int) -> None:
            for listener in filter(None, [display, on_step]):
                listener(record, steps)

        yield report


def _tune_process() -> None:
    runtime.keep_freed_memory()
    cache_compilations()
    runtime.report_unused_gpu()
