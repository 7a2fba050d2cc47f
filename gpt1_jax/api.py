"""load(), train() and finetune(), and the model that each returns."""

import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike, NDArray

from gpt1_jax import runtime
from gpt1_jax.config import Config, DataConfig, ModelConfig, Task, as_tuple, dotted, nested, require
from gpt1_jax.data.batching import round_up
from gpt1_jax.data.corpus import open_corpus
from gpt1_jax.data.tokenizer import Tokenizer
from gpt1_jax.inference.evaluator import Evaluator
from gpt1_jax.inference.generation import generate_pieces
from gpt1_jax.inference.prediction import Judged, judge_table
from gpt1_jax.inference.prompts import TextRules
from gpt1_jax.inference.scoring import evaluate_corpus, score_texts
from gpt1_jax.model.backend import choose_backend
from gpt1_jax.model.gpt import GPT, apply
from gpt1_jax.model.matmul import quantize
from gpt1_jax.options import Sampling, TableOptions
from gpt1_jax.settings import load_config, load_config_for
from gpt1_jax.storage import huggingface
from gpt1_jax.storage.models import read_model, read_tokenizer
from gpt1_jax.storage.stored_model import StoredModel
from gpt1_jax.training.finetuning import finetuning_job
from gpt1_jax.training.loop import OnStep, run_job
from gpt1_jax.training.plan import make_plan, this_hardware
from gpt1_jax.training.pretraining import pretraining_job
from gpt1_jax.training.progress import displayed
from gpt1_jax.weights import initial_weights

log = logging.getLogger(__name__)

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

    def logits(self, ids: ArrayLike) -> Float[Array, "B T V"]:
        ids, config = np.asarray(ids), self.config
        require(ids.ndim == 2 and ids.size and ids.dtype.kind in "iu", "ids must be (B, T) ints.")
        length = ids.shape[1]
        require(length <= config.context, f"{length} ids exceed the context of {config.context}.")
        require(
            0 <= ids.min() <= ids.max() < config.vocab_size,
            f"Token ids must be from 0 to {config.vocab_size - 1}; got {ids.min()} to {ids.max()}.",
        )
        padding = min(config.context, round_up(max(16, length))) - length
        padded = np.pad(ids.astype(np.int32), [(0, 0), (0, padding)])
        return apply(self.network, self.params, padded)[:, :length]

    def generate(self, prompts: str | Sequence[str] = "", **options: Any) -> list[str]:
        """`num_samples` continuations of each prompt, in order. Options are `Sampling`'s."""
        prompts, sampling = _as_texts(prompts), Sampling(**options)
        pieces: list[list[str]] = [[] for _ in range(len(prompts) * sampling.num_samples)]
        for row, text in generate_pieces(self.network, self.params, self._rules, prompts, sampling):
            pieces[row].append(text)
        return ["".join(row) for row in pieces]

    def stream(self, prompt: str = "", **options: Any) -> Iterator[str]:
        """One continuation, a piece at a time as it is made."""
        sampling, rules = Sampling(**options), self._rules
        require(sampling.num_samples == 1, "stream() gives one sample. Use generate() for more.")
        rules.encode_prompt(prompt)  # to fail now, not at the first piece
        pieces = generate_pieces(self.network, self.params, rules, [prompt], sampling, eager=True)
        return (text for _, text in pieces if text)

    def score(
        self, texts: str | Sequence[str], contexts: str | Sequence[str] = ""
    ) -> NDArray[np.float64]:
        """Each text's log-probability, after one context for all or one for each."""
        texts = _as_texts(texts)
        contexts = [contexts] * len(texts) if isinstance(contexts, str) else _as_texts(contexts)
        require(len(contexts) == len(texts), "Give one context, or one for each text.")
        return score_texts(self._evaluator, self._rules, texts, contexts)

    def evaluate(self, data: PathLike, stride: int | None = None, **options: Any) -> dict[str, Any]:
        """Loss on text, or a task's metrics on a table. Options are `TableOptions`'."""
        table = TableOptions(**options)
        if self.task or table.task:
            require(stride is None, "stride is for running text. A table's rows are scored whole.")
            return self._judge(data, table, labelled=True).metrics()
        require(
            not (table.label or table.choices or table.label_words or table.suffix),
            "This model is not fine-tuned. To score a table zero-shot, give --task.",
        )
        require(len(table.text) < 2, "Text is read from one column. To score a table, give --task.")
        text = DataConfig(
            str(data),
            format="lines" if self.lines else "text",
            encoding=table.encoding,
            column=table.text[0] if table.text else DataConfig.column,
        )
        corpus = open_corpus(text, self.tokenizer)
        return evaluate_corpus(self._evaluator, corpus, self._rules.config.context, stride)

    def predict(self, data: PathLike, **options: Any) -> list[dict[str, Any]]:
        """A prediction and its probabilities for each row of a table, in order."""
        return self._judge(data, TableOptions(**options), labelled=False).predictions()

    def export(self, folder: PathLike) -> None:
        """Write a folder that transformers loads."""
        huggingface.write_folder(self.stored(), Path(folder).expanduser())

    def stored(self) -> StoredModel:
        weights = {name: np.asarray(leaf) for name, leaf in dotted(self.params).items()}
        require(
            all(weight.dtype == np.float32 for weight in weights.values()),
            'This model was rounded as it was loaded. Load it with precision="float32".',
        )
        return StoredModel(
            self.config, weights, self.tokenizer, self.lines, self.task, self.positions
        )

    def _judge(self, data: PathLike, options: TableOptions, labelled: bool) -> Judged:
        require(isinstance(data, str | os.PathLike), "data must be the path of a table's file.")
        return judge_table(self._evaluator, self._rules, self.task, str(data), options, labelled)

    @property
    def _rules(self) -> TextRules:
        reached = replace(self.config, context=self.positions or self.config.context)
        return TextRules(reached, self.tokenizer, self.lines)

    @property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self.network, self.params)


def load(
    name: PathLike, precision: Precision = "float32", splitting: huggingface.Splitting = "openai"
) -> Model:
    """Open a run folder, a Hugging Face format folder or a model on the hub."""
    require(precision in ("float32", "bfloat16", "int8"), f"Unknown precision {precision!r}.")
    require(splitting in ("openai", "huggingface"), f"Unknown splitting {splitting!r}.")
    runtime.cache_compilations()
    stored = read_model(name, splitting)
    dtype = "float32" if precision == "int8" else precision
    backend = choose_backend(stored.config, jax.local_devices()[0], dtype)
    params = {}
    for key in list(stored.weights):  # one at a time, so that two copies are never held
        weight = jax.device_put(stored.weights.pop(key))
        if weight.ndim == 2 and not key.startswith(("position_embedding", "task_head")):
            if precision == "int8":
                weight, params[key.removesuffix("weight") + "scale"] = jax.jit(quantize)(weight)
            elif precision == "bfloat16":
                weight = weight.astype(dtype)
        params[key] = weight.block_until_ready()
    network = GPT(stored.config, backend)
    return Model(
        network,
        nested(params),
        stored.tokenizer,
        stored.lines,
        stored.task,
        str(name),
        stored.positions,
    )


def init(config: ModelConfig, seed: int = 0, task: Task | None = None) -> dict:
    """Fresh parameters for `GPT(config)`."""
    return jax.device_put(nested(initial_weights(config, seed, task)))


def train(
    config: ConfigLike = "demo", on_step: OnStep | None = None, progress: bool | None = None
) -> Model:
    """Pretrain, or resume, and return the best checkpoint. Its `name` is the run folder.

    Notices and progress are shown if `progress` is true, which it is unless `on_step` is given.
    """
    started = time.monotonic()
    with _reporting(on_step, progress) as report:
        model, verdict = pretrain(_as_config(config, "train"), report, started)
        log.info("%s", verdict)
    return model


def pretrain(config: Config, on_step: OnStep, started: float) -> tuple[Model, str]:
    """The best checkpoint, and the verdict on it."""
    _tune_process()
    folder, verdict = run_job(pretraining_job(config, this_hardware()), on_step, started)
    return load(folder), verdict


def finetune(
    model: Model | PathLike,
    config: ConfigLike,
    on_step: OnStep | None = None,
    progress: bool | None = None,
) -> Model:
    """Fine-tune on a labelled table. Dotted keys change the paper's recipe."""
    name = model.name if isinstance(model, Model) else str(model)
    config = replace(_as_config(config, "finetune"), init=name)
    _tune_process()
    with _reporting(on_step, progress) as report:
        base = model.stored() if isinstance(model, Model) else read_model(model)
        job = finetuning_job(base, config)
        del base  # so that its weights are freed once they are on the device
        folder, verdict = run_job(job, report)
        if verdict:
            log.info("%s", verdict)
    return load(folder)


def estimate(config: ConfigLike) -> dict[str, str]:
    """What a run would cost. Without data, what one step of full rows would."""
    config = _as_config(config, "train")
    if config.task.train and config.init:
        job = finetuning_job(read_model(config.init), config)
    elif config.data.path:
        job = pretraining_job(config, this_hardware())
    else:
        model = read_model(config.init).config if config.init else config.model
        require(config.preset != "auto", "The auto preset is sized to its text. Give --data.path.")
        if not config.init:
            kind = config.data.tokenizer
            require(
                kind != "char", "A character model's size depends on its text. Give --data.path."
            )
            model = replace(model, vocab_size=(read_tokenizer(kind) or config.data).vocab_size)
        length = config.data.window or model.context
        return make_plan(replace(config, model=model), length).estimates(config.train.steps, length)
    plan = make_plan(job.config, job.train.length)
    return plan.estimates(job.steps, job.train.target_count / len(job.train))


def _as_texts(texts: str | Sequence[str]) -> tuple[str, ...]:
    texts = as_tuple(texts)
    require(
        all(isinstance(text, str) for text in texts),
        "Give a string or a list of strings. For token ids, call tokenizer.decode first.",
    )
    return texts


def _as_config(config: ConfigLike, command: str) -> Config:
    if isinstance(config, Config):
        return config
    if isinstance(config, Mapping):
        return load_config_for(command, None, config)
    return load_config(config)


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
    runtime.cache_compilations()
    runtime.report_unused_gpu()
