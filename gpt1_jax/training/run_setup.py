"""Everything that a run needs before a framework is involved: its data and its settings."""

import hashlib
import itertools
import json
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt1_jax.config import DROPOUT_KEYS, Config, DataConfig, ModelConfig, Task
from gpt1_jax.data.batching import Order
from gpt1_jax.data.datasets import Dataset, Examples
from gpt1_jax.data.tokenizer import Tokenizer
from gpt1_jax.errors import require
from gpt1_jax.storage.run_folder import RunFolder, identity, run_settings
from gpt1_jax.storage.stored_model import StoredModel

RUNS = Path("runs")


@dataclass(frozen=True)
class OwnCode:
    """What the user supplies in place of ours. We cannot tell when its insides have changed."""

    network: Any = None  # a class like GPT
    optimizer: Any = None  # an optax transformation

    def __bool__(self) -> bool:
        return self.network is not None or self.optimizer is not None


@dataclass(frozen=True)
class TextCounts:
    """What a language model starts from and is judged against."""

    shares: NDArray  # of each token in the training text; none is 0
    counting_loss: float  # of predicting by those alone, on held-out text if there is any
    val_bytes: int


@dataclass(frozen=True)
class RunSetup:
    config: Config  # with the model's true shape
    tokenizer: Tokenizer
    train: Dataset
    val: Dataset | None
    fingerprints: dict[str, str]
    # The pretrained model is read again when it is needed, so that it is not held all the while.
    read_base: Callable[[], StoredModel] | None = None
    task: Task | None = None
    counts: TextCounts | None = None  # None in fine-tuning
    positions: int | None = None  # how many this or earlier training reaches; None is all
    request: dict[str, Any] | None = None  # what was asked for, to find the run again by
    is_timed: bool = False  # whether timing some steps has yet to settle their number
    is_resumed: bool = False  # whether its settings came from a stored run
    held_out: str | None = None  # a digest of the validation text, the same for any tokenizer
    even_steps: bool = False  # as `Order` explains
    own: OwnCode = OwnCode()

    @property
    def steps(self) -> int:
        train = self.config.train
        return train.steps or math.ceil((train.epochs or 1) * len(self.train) / train.batch_size)

    @property
    def eval_every(self) -> int:
        train = self.config.train
        # Validating a sequence costs about a third of training on it.
        cost_in_steps = len(self.val or ()) / 3 / train.batch_size
        return train.eval_every or max(
            1, min(self.steps // 10, 1000), math.ceil(10 * cost_in_steps)
        )

    @property
    def passes(self) -> float:
        return self.steps * self.config.train.batch_size / len(self.train)

    def order(self) -> Order:
        return Order(
            self.train, self.config.train.batch_size, self.config.train.seed, self.even_steps
        )

    def show_examples(self, count: int) -> Iterator[str]:
        """Training examples as the model gets them: a line of tokens for each sequence."""
        assert isinstance(self.train, Examples) and self.task
        for index in range(min(count, len(self.train))):
            example = self.train.examples[index]
            label = example.label or 0
            if self.task.shape == "multiple_choice":
                yield f"label: sequence {int(label) + 1} of {len(example.branches)}"
            elif self.task.has_head:
                yield f"label: {self.task.classes[int(label)] if self.task.classes else label}"
            for ids in example.sequences():
                yield f"  {[self.tokenizer.pipeline.id_to_token(id_) for id_ in ids]}"

    def settings(self, framework: str) -> dict[str, Any]:
        return run_settings(
            self.config,
            framework=framework,
            fingerprints=self.fingerprints | {"tokenizer": self.tokenizer.fingerprint},
            task=asdict(self.task) if self.task else None,
            positions=self.positions,
            request=self.request,
            held_out=self.held_out,
            network=self.own.network.__name__ if self.own.network else None,
            own_optimizer=self.own.optimizer is not None,
        )

    def folder(self, framework: str) -> RunFolder:
        if self.config.out:
            return RunFolder(Path(self.config.out).expanduser())
        # Without the defaults, a setting that a later release adds renames no run.
        defaults = identity(run_settings(Config())).items()
        chosen = [
            item for item in identity(self.settings(framework)).items() if item not in defaults
        ]
        return RunFolder(RUNS / f"{run_name(self.config)}-{digest(dict(chosen))[:10]}")


def with_own_code(setup: RunSetup, own: OwnCode) -> RunSetup:
    """A run of the user's own code gets a new folder, unless `out` names one."""
    setup = replace(setup, own=own)
    if not own or setup.config.out:
        return setup
    stem = setup.folder("jax").path
    folders = (stem.with_name(f"{stem.name}-{number}") for number in itertools.count(1))
    out = next(folder for folder in folders if not folder.exists())
    return replace(setup, config=replace(setup.config, out=str(out)))


def run_name(config: Config) -> str:
    """How the name of a run's folder starts."""
    source = config.task.name if config.task.train else Path(config.data.path or "").stem
    return "".join(char for char in source or "" if char.isalnum() or char in "-_")[:30] or "text"


def model_config(asked: ModelConfig, base: StoredModel | None, tokens: Tokenizer) -> ModelConfig:
    """A pretrained model brings its architecture, and the run chooses only the dropout."""
    if base is None:
        return replace(asked, vocab_size=tokens.vocab_size)
    dropout = {key: getattr(asked, key) for key in DROPOUT_KEYS}
    return replace(
        base.config, vocab_size=max(base.config.vocab_size, tokens.vocab_size), **dropout
    )


def checked_window(data: DataConfig, model: ModelConfig) -> int:
    window = data.window or model.context
    require(window <= model.context, f"data.window cannot exceed the context, {model.context}.")
    return window


def weights_fingerprint(base: StoredModel | None, sampled: bool = False) -> dict[str, str]:
    """Format 1 `sampled` some rows of each table."""
    sums = {}
    for name, weight in base.weights.items() if base else ():
        if sampled:
            weight = np.atleast_1d(weight)[:: len(np.atleast_1d(weight)) // 64 + 1]
        # A transposed view is summed as it lies in memory, which saves copying it.
        sums[name] = zlib.crc32(np.ravel(weight, "C" if sampled else "K").data)
    return {"initial_weights": digest(sums) if base else "random"}


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
