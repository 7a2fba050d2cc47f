"""Every setting of a run, as frozen dataclasses that check themselves.

Defaults are the paper's.
"""

import io
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from gpt1_jax.errors import UserError, require

TaskShape = Literal["classification", "entailment", "similarity", "multiple_choice", "completion"]
Metric = Literal["accuracy", "f1", "macro_f1", "matthews", "pearson", "spearman", "loss"]

AUTO_PRESETS = ("auto", "modern")
# A Newton-Schulz step in Muon maps each singular value s to as + bs³ + cs⁵.
MUON_COEFFICIENTS = 3.4445, -4.7750, 2.0315


def check_range(
    section: object, prefix: str, names: str, low: float, below: float = math.inf
) -> None:
    """Refuse any of the space-separated `names` that is set and outside [low, below)."""
    for name in names.split():
        value = getattr(section, name)
        bounds = f"at least {low:g}" + (f" and less than {below:g}" if below < math.inf else "")
        require(
            value is None or low <= value < below, f"{prefix}{name} must be {bounds}, not {value}."
        )


@dataclass(frozen=True)
class ModelConfig:
    """The network."""

    layers: int = 12
    """Transformer blocks."""
    width: int = 768
    """Size of a token's hidden state."""
    heads: int = 12
    """Attention heads; must divide the width."""
    context: int = 512
    """The most tokens that the model sees at once."""
    mlp_width: int | None = None
    """Size of the MLP's hidden layer; null is 4 x width."""
    vocab_size: int = 40478
    """Tokens in the vocabulary. Training sets it from the tokenizer."""
    norm: Literal["post", "pre"] = "post"
    """LayerNorm after each residual sum (GPT-1), or before each sublayer and at the end (GPT-2)."""
    norm_eps: float = 1e-5
    """Added to LayerNorm's variance."""
    gelu: Literal["tanh", "erf"] = "tanh"
    """The tanh approximation of GELU, or the exact form."""
    tied_head: bool = True
    """Use the token embedding as the output layer."""
    init_std: float = 0.02
    """Standard deviation of the initial weights."""
    dropout: float = 0.1
    """Dropout rate wherever none of the next three is given."""
    embedding_dropout: float | None = None
    """Dropout rate on the summed embeddings."""
    attention_dropout: float | None = None
    """Dropout rate on attention weights."""
    residual_dropout: float | None = None
    """Dropout rate on each sublayer's output."""
    arch: Literal["gpt1", "modern"] = "gpt1"
    """The paper's network, or one with rotary positions and other changes made since."""

    def __post_init__(self) -> None:
        check_range(self, "model.", "width heads context mlp_width vocab_size", 1)
        check_range(self, "model.", "layers", 1, 1000)
        check_range(self, "model.", "norm_eps init_std", 1e-30)
        check_range(self, "model.", " ".join(DROPOUT_KEYS), 0, 1)
        require(
            self.width % self.heads == 0,
            f"model.heads ({self.heads}) must divide model.width ({self.width}).",
        )
        require(
            self.arch == "gpt1" or self.norm == "pre", "model.arch modern needs model.norm pre."
        )
        require(
            self.arch == "gpt1" or self.head_size % 2 == 0,
            "model.arch modern turns a head's features in pairs, so width / heads must be even.",
        )

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def hidden_width(self) -> int:
        return self.mlp_width or 4 * self.width

    def dropout_rate(self, site: Literal["embedding", "attention", "residual"]) -> float:
        rate = getattr(self, f"{site}_dropout")
        return self.dropout if rate is None else rate


DROPOUT_KEYS = ("dropout", "embedding_dropout", "attention_dropout", "residual_dropout")


@dataclass(frozen=True)
class DataConfig:
    """The text to pretrain on."""

    path: str | None = None
    """A file, folder, glob, URL or prepared corpus; "pydoc" is Python's own reference manual."""
    val_path: str | None = None
    """Validation text; null holds out a part of data.path."""
    val_fraction: float | None = None
    """The share held out; null is a tenth, up to 1M tokens or 2,000 rows. 0 is no validation."""
    split: Literal["spread", "end"] = "spread"
    """Hold text out from all over the corpus, or from its end as nanoGPT does."""
    format: Literal["text", "lines"] = "text"
    """Running text, or one example a line."""
    tokenizer: str = "bpe"
    """char, bpe (trained on the corpus), or a MODEL whose tokenizer to use."""
    vocab_size: int = 40478
    """The most tokens that a trained BPE may have."""
    window: int | None = None
    """The most tokens in a training sequence; null is model.context."""
    encoding: str | None = None
    """The encoding of the files that are not UTF-8; null guesses it for each."""
    column: str | None = "text"
    """The column that holds the text in a table; null reads files as they are."""

    def __post_init__(self) -> None:
        check_range(self, "data.", "val_fraction", 0, 1)
        check_range(self, "data.", "vocab_size", 257, 2**24)
        check_range(self, "data.", "window", 1)
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise UserError(
                f"data.encoding {self.encoding!r} is unknown as an encoding of text. "
                "Try utf-8, cp1250, big5, ..."
            ) from None


@dataclass(frozen=True)
class TaskConfig:
    """The labelled table to fine-tune on."""

    name: str | None = None
    """Or --task: classification, entailment, similarity, multiple_choice, completion, ..."""
    train: str | None = None
    """Or --train: the training table, in CSV, Excel, JSON or Parquet, or a folder."""
    val: str | None = None
    """The validation table; null holds out data.val_fraction of the training rows."""
    text: tuple[str, ...] = ()
    """The text column(s); empty finds them."""
    choices: tuple[str, ...] = ()
    """The choice columns of a multiple-choice table, or one column of lists; empty finds them."""
    label: str | None = None
    """The label column; null finds it."""
    regression: bool | None = None
    """Predict a real-valued score; null does so when a similarity label has a fraction."""
    metric: Metric | None = None
    """What picks the best checkpoint; null is the data set's own, or suits the labels."""
    balance: bool | None = None
    """Weigh rare classes up in the loss; null does so if one is 3 times as common as another."""
    lm_weight: float = 0.5
    """Weight of the auxiliary language-model loss."""
    head_dropout: float = 0.1
    """Dropout rate on the task head's input."""
    transfer_layers: int | None = None
    """Take only the embeddings and this many layers from MODEL; null is all, -1 nothing."""

    def __post_init__(self) -> None:
        check_range(self, "task.", "lm_weight", 0)
        check_range(self, "task.", "transfer_layers", -1)
        check_range(self, "task.", "head_dropout", 0, 1)
        freeze_strings(self, "text", "choices")


@dataclass(frozen=True)
class Task:
    """What fine-tuning learns about its table, and stores with the run."""

    shape: TaskShape
    text: tuple[str, ...]
    choices: tuple[str, ...]
    label: str
    classes: tuple[str, ...]  # label names by class index; empty for scores and multiple choice
    metric: Metric
    # How a multiple-choice table names its answers: "0" (0, 1, ...), "1", "A" or "text".
    answers: str = "0"

    def __post_init__(self) -> None:
        freeze_strings(self, "text", "choices", "classes")

    @property
    def is_regression(self) -> bool:
        return self.has_head and self.shape != "multiple_choice" and not self.classes

    @property
    def has_head(self) -> bool:
        """Completion has none: it trains the language model itself, on the responses."""
        return self.shape != "completion"

    def has_head_of(self, other: "Task") -> bool:
        """Whether a head that was trained for this task means the same in the other."""
        ours, theirs = ([name.casefold() for name in task.classes] for task in (self, other))
        return self.shape == other.shape and ours == theirs

    @property
    def outputs(self) -> int:
        return len(self.classes) or 1


def is_completion(task: Task | None) -> bool:
    """Whether a model was fine-tuned to respond to prompts."""
    return task is not None and not task.has_head


@dataclass(frozen=True)
class TrainConfig:
    """The loop."""

    steps: int | None = None
    """Length in optimizer steps. Replaces train.epochs."""
    epochs: float | None = None
    """Length in passes over the data. With no length at all, one pass."""
    minutes: float | None = None
    """Length in time: measures this machine and sets train.steps. The auto preset grows with it."""
    batch_size: int = 64
    """Sequences or examples in one optimizer step, over all devices and slices."""
    accumulation: int | None = None
    """Slices that a step is computed in; null picks enough to fit in memory."""
    seed: int = 0
    """Decides the initial weights, the batch order and the dropout masks."""
    frequency_init: bool = True
    """Start a new model's predictions at the tokens' frequencies, which keeps it from stalling."""
    freeze: tuple[str, ...] = ()
    """Parameters to leave as they are, by name or pattern: token_embedding 'blocks_[0-5]'."""
    eval_every: int | None = None
    """Steps between validations; null keeps them near a tenth of the run's time or less."""
    checkpoint_every: int | None = None
    """Steps between checkpoints; null saves at every validation."""
    patience: int | None = None
    """Stop after this many validations with no new best; null never stops early."""
    parallel: Literal["auto", "jit", "pmap"] = "auto"
    """How a step is spread over devices; auto is jit over a mesh."""
    shard: bool = False
    """Split parameters and optimizer state over the devices (jit only)."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Precision of the arithmetic; auto is the fastest on this device. Weights stay float32."""
    remat: bool = False
    """Recompute each block in the backward pass: less memory, about a third more time."""
    deterministic: bool = False
    """Make GPU runs repeat bit for bit, at some cost in speed. CPU runs always do."""

    def __post_init__(self) -> None:
        check_range(self, "train.", "steps batch_size accumulation", 1, 2**31)
        check_range(self, "train.", "eval_every checkpoint_every patience", 1)
        check_range(self, "train.", "epochs", 1e-9, 1e9)
        freeze_strings(self, "freeze")
        check_range(self, "train.", "minutes", 0.01, 100_000)
        check_range(self, "train.", "seed", 0, 2**31)
        require(not (self.steps and self.epochs), "Give train.steps or train.epochs, not both.")
        require(
            (self.accumulation or 1) <= self.batch_size,
            f"train.accumulation ({self.accumulation}) cannot exceed train.batch_size "
            f"({self.batch_size}), which counts the sequences of all slices together.",
        )
        require(
            not (self.shard and self.parallel == "pmap"), "train.shard needs train.parallel jit."
        )


@dataclass(frozen=True)
class OptimConfig:
    """The optimizer and its schedule."""

    name: Literal["adamw", "muon"] = "adamw"
    """AdamW, or Muon for the blocks' matrices with AdamW for the rest."""
    lr: float = 2.5e-4
    """AdamW's peak learning rate."""
    muon_lr: float = 0.02
    """Muon's peak learning rate."""
    muon_momentum: float = 0.9
    """Muon's Nesterov momentum."""
    muon_steps: int = 5
    """Newton-Schulz steps that orthogonalize each of Muon's updates."""
    schedule: Literal["cosine", "linear"] = "cosine"
    """How the rate falls after warm-up."""
    warmup: float = 2000
    """Warm-up steps, cut to a tenth of a short run; a value below 1 is a share of the run."""
    final_lr_fraction: float = 0.0
    """The rate at the end, as a share of the peak."""
    weight_decay: float = 0.01
    """Decoupled weight decay, on everything but biases and LayerNorm gains."""
    beta1: float = 0.9
    """AdamW's decay of the mean gradient."""
    beta2: float = 0.999
    """AdamW's decay of the mean squared gradient."""
    eps: float = 1e-8
    """Added to AdamW's denominator."""
    clip: float = 1.0
    """The largest global gradient norm; 0 turns clipping off."""
    hold: float = 0.0
    """The share of the steps after warm-up that stay at the peak rate, before it falls."""

    def __post_init__(self) -> None:
        check_range(self, "optim.", "lr muon_lr eps", 1e-30)
        check_range(self, "optim.", "warmup weight_decay clip final_lr_fraction", 0)
        check_range(self, "optim.", "muon_steps", 1, 21)
        check_range(self, "optim.", "beta1 beta2 muon_momentum hold", 0, 1)
        require(self.final_lr_fraction <= 1, "optim.final_lr_fraction cannot exceed 1.")

    def warmup_steps(self, steps: int) -> int:
        return int(self.warmup * steps if self.warmup < 1 else min(self.warmup, steps // 10))


@dataclass(frozen=True)
class ClusterConfig:
    """Several hosts. Under Slurm's srun, all three are found."""

    coordinator: str | None = None
    """HOST:PORT of process 0."""
    processes: int | None = None
    """The number of processes."""
    process_id: int | None = None
    """This process's index, from 0."""

    def __post_init__(self) -> None:
        given = [value is not None for value in vars(self).values()]
        require(
            all(given) or not any(given),
            "Give cluster.coordinator, cluster.processes and cluster.process_id together.",
        )
        check_range(self, "cluster.", "processes", 1)
        check_range(self, "cluster.", "process_id", 0, self.processes or 1)


@dataclass(frozen=True)
class Origin:
    """How a config was made. It tells what its user chose from what was chosen for them."""

    preset: str | None  # None for a file of the user's own
    is_default: bool  # whether the preset was taken because none was named
    given: frozenset[str]  # the keys that the user's file and flags set
    values: dict[str, Any]  # all settings as they were loaded, to notice later changes by


@dataclass(frozen=True)
class Config:
    """Everything that a run needs."""

    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    task: TaskConfig = field(default_factory=TaskConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    init: str | None = None
    """A MODEL to start from; it brings its architecture and tokenizer."""
    out: str | None = None
    """The run folder; null names one under runs/ after the settings and the data."""
    origin: Origin | None = field(default=None, compare=False, repr=False)

    @property
    def preset(self) -> str | None:
        return self.origin.preset if self.origin else None

    @property
    def is_auto(self) -> bool:
        """Whether the model and the recipe are to be chosen from the text."""
        return self.preset in AUTO_PRESETS

    def settings(self) -> dict[str, Any]:
        """Every setting, by its dotted key."""
        settings = dotted(asdict(replace(self, origin=None)))
        del settings["origin"]
        return settings

    def given(self) -> dict[str, Any]:
        """The settings that the user chose, as opposed to a preset."""
        origin = self.origin or Origin(None, False, frozenset(), Config().settings())
        return {
            key: value
            for key, value in self.settings().items()
            if key in origin.given or value != origin.values[key]
        }

    def changed(self, settings: dict[str, Any]) -> "Config":
        """A copy with these dotted keys set. They are checked as in any new config."""
        changes = {
            name: replace(getattr(self, name), **value) if isinstance(value, dict) else value
            for name, value in nested(settings).items()
        }
        return replace(self, **changes)


def as_tuple(strings: str | Iterable[str]) -> tuple[str, ...]:
    return (strings,) if isinstance(strings, str) else tuple(strings)


def freeze_strings(section: object, *names: str) -> None:
    """Callers give a list or one string where a hashable tuple is kept."""
    for name in names:
        object.__setattr__(section, name, as_tuple(getattr(section, name)))


def dotted(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} as {"a.b": 1}."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        name = f"{prefix}{key}"
        flat |= dotted(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat


def nested(flat: dict[str, Any]) -> dict[str, Any]:
    """{"a.b": 1} as {"a": {"b": 1}}."""
    tree: dict[str, Any] = {}
    for name, value in flat.items():
        *parents, leaf = name.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = value
    return tree
