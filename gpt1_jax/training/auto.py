"""The `auto` preset: every setting from the corpus and the kind of device.

The one dial is the model's width. It is turned up for as long as the work that we allow gives each
parameter enough tokens, and the corpus is large enough not to be learned by heart. All else
follows from the width. docs/training.md lists the rules. A setting that the user gave is kept.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpt1_jax.config import Config, ModelConfig
from gpt1_jax.config.wording import counted, duration
from gpt1_jax.data.corpus.opening import Corpus
from gpt1_jax.data.corpus.sources import Sources
from gpt1_jax.data.corpus.survey import survey_text
from gpt1_jax.training.cost import training_flops
from gpt1_jax.training.run_setup import RunSetup

log = logging.getLogger(__name__)

WIDTHS = (32, 48, 64, 96, 128, 192, 256, 384, 512, 768)
PARAMETERS_A_TOKEN = 4  # the most that the blocks may have, for each token of the corpus
# A parameter needs width / this many tokens, which is 21 for GPT-1. The modern network needs fewer.
WIDTH_A_TOKEN = {"gpt1": 36, "modern": 160}
BATCH_TOKENS_A_WIDTH = {"gpt1": 21, "modern": 16}
BYTES_A_VOCABULARY_ENTRY = 64
BYTES_A_TOKEN = 3  # of a BPE, roughly, before there is one to ask
MOST_PASSES = 24
FEWEST_STEPS = 300  # a smaller corpus gets a smaller batch
VALIDATIONS = 5
MOST_DECAY_A_STEP = 0.04


@dataclass(frozen=True)
class Hardware:
    """A kind of device. Work is counted in FLOPs, with an allowance for what is no matmul."""

    description: str
    usual_work: float  # of a run with no train.minutes
    usual_rate: float  # work a second, only to say how long that should take
    start_up_seconds: float  # most of which is compiling
    fewest_batch_tokens: int = 1  # with fewer, the device would wait for the host
    most_timed_passes: float = math.inf  # that train.minutes may fill its time with
    measure_rate: Callable[[], float] | None = None

    def budget(self, minutes: float | None) -> float:
        if not minutes:
            return self.usual_work
        rate = self.measure_rate() if self.measure_rate else self.usual_rate
        return rate * max(60 * minutes - self.start_up_seconds, 15 * minutes)


CPU = Hardware("2 fast CPU cores", 1.3e13, 2.8e11, 9)
# In ten minutes a GPU could pass over a book a thousand times, and would only learn it by heart.
GPU = Hardware("a small GPU", 1e15, 8e12, 45, 8192, 2 * MOST_PASSES)


def choose_reading(config: Config, sources: Sources | None, budget: float) -> Config:
    """Running text or lines, and the tokenizer. A corpus with no `sources` is tokenized already."""
    if sources is None:
        return config
    text, given = survey_text(sources["train"]), config.given()
    wants_characters = text.is_unspaced and "data.vocab_size" not in given
    chosen: dict[str, Any] = {
        "data.format": "lines" if text.is_lines else "text",
        "data.tokenizer": "char" if wants_characters else "bpe",
    }

    def vocab_size(width: int) -> int:
        size = min(48 * width, text.size / BYTES_A_VOCABULARY_ENTRY)
        return given.get("data.vocab_size") or max(512, 2 ** int(math.log2(max(size, 1))))

    if (chosen | given)["data.tokenizer"] == "bpe":
        width = _width(config, given, vocab_size, text.size / BYTES_A_TOKEN, budget)
        chosen["data.vocab_size"] = vocab_size(width)
    return config.changed(chosen | given)


def choose_training(
    config: Config, given: dict[str, Any], corpus: Corpus, budget: float, hardware: Hardware
) -> Config:
    """The model, the batch, the rates, the regularisation and the length."""
    tokens, vocab_size = len(corpus.train.tokens), corpus.tokenizer.vocab_size
    chosen: dict[str, Any] = {}

    def choose(key: str, value: Any) -> Any:
        chosen[key] = given.get(key) if given.get(key) is not None else value
        return chosen[key]

    width = _width(config, given, lambda _: vocab_size, tokens, budget)
    shape = _shape(width, vocab_size, given)
    context = min(shape.context, max(1, tokens // 4))
    if corpus.is_lines and corpus.train.ends is not None:  # nearly every line fits whole
        sizes = np.diff(corpus.train.ends, prepend=0)
        usual = np.quantile(sizes, 0.999, method="higher")
        context = min(1024, 8 * math.ceil(min(sizes.max(), 2 * usual) / 8))
    for name in "width", "layers", "heads", "mlp_width":
        choose(f"model.{name}", getattr(shape, name))
    window = given.get("data.window")
    context = choose("model.context", window or context)
    example_tokens = sizes.mean() if corpus.is_lines else window or context

    seen = min(budget / token_work(shape), MOST_PASSES * tokens)
    if not corpus.val:  # validation is kept to a small part of the work
        share = choose(
            "data.val_fraction",
            _rounded(min(0.1 if tokens < 1e5 else 0.05, seen / 40 / tokens, 1e6 / tokens)),
        )
        tokens = max(1, round(tokens * (1 - share)))
        seen = min(seen, MOST_PASSES * tokens)
    usual_tokens = BATCH_TOKENS_A_WIDTH[config.model.arch] * width
    batch_tokens = min(max(usual_tokens, hardware.fewest_batch_tokens), seen / FEWEST_STEPS)
    fewest = given.get("train.accumulation") or 1
    batch = choose(
        "train.batch_size", max(fewest, 4 * math.ceil(batch_tokens / example_tokens / 4))
    )
    epoch_steps = tokens / (batch * example_tokens)
    if given.get("train.epochs"):
        steps = given["train.epochs"] * epoch_steps
    else:
        steps = choose("train.steps", max(50, round(seen / (batch * example_tokens) / 10) * 10))
    if not config.train.minutes:
        choose("train.eval_every", steps_between_validations(steps))

    # Weight decay makes the weights forget within a pass. Dropout joins in only where a model has
    # both the room and the passes to learn its text by heart.
    is_muon, passes = config.optim.name == "muon", steps / epoch_steps
    scale = min(1, math.sqrt(96 / width))
    rate = choose("optim.lr", _rounded((0.02 if is_muon else 0.004) * scale))
    if is_muon:
        peak = 0.03 / (1 + config.optim.hold)  # so that the mean rate is the same with any hold
        rate = choose("optim.muon_lr", _rounded(peak * math.sqrt(scale)))
    choose("optim.weight_decay", _rounded(min(MOST_DECAY_A_STEP, 1.6 / epoch_steps) / rate))
    choose("model.dropout", 0.1 if passes > 8 and _parameters(shape) > 3 * tokens else 0.0)
    choose("model.tied_head", bool(passes > 4))
    choose("model.init_std", _rounded(0.55 / math.sqrt(width)))
    return config.changed(chosen)


def token_work(model: ModelConfig) -> float:
    """What one token costs to train on. A logit or an activation costs some hundred FLOPs more."""
    overhead = 390 * model.vocab_size + 2000 * model.layers * model.width
    return training_flops(model, model.context) + overhead


def steps_between_validations(steps: float) -> int:
    return min(1000, math.ceil(steps / np.clip(steps // 100, 2, VALIDATIONS)))


def explain(setup: RunSetup, hardware: Hardware) -> None:
    """Says what was chosen and why."""
    model, data, train = setup.config.model, setup.config.data, setup.config.train
    if data.format == "lines":
        form = f"{counted(len(setup.train), 'short line')}, each an example of its own"
    else:
        form = "running text"
    kind = "characters" if setup.tokenizer.is_of_characters else "word pieces"
    tokens = setup.train.target_count
    log.info(
        "Text: %s; %s, from %s %s.", form, counted(tokens, "token"), f"{model.vocab_size:,}", kind
    )

    wider = next((width for width in WIDTHS if width > model.width), None)
    if "model.width" in (setup.request or {}).get("given", {}):
        why = "sized around your width"
    elif wider and _block_parameters(_shape(wider, 1, {})) > PARAMETERS_A_TOKEN * tokens:
        why = "as a larger one would learn this little text by heart"
    else:
        why = "the largest that the time can train well"
    layers = counted(model.layers, "layer")
    log.info(
        "Model: %s of width %d and a context of %d, %s.", layers, model.width, model.context, why
    )
    if setup.is_timed:
        log.info(
            "Length: %s. Timing some steps, to see how many fit.",
            duration(60 * (train.minutes or 0)),
        )
    else:
        work = setup.passes * tokens * token_work(model)
        seconds = hardware.start_up_seconds + work / hardware.usual_rate
        log.info(
            "Length: %.1f passes over the text, with dropout %g; about %s on %s.",
            setup.passes,
            model.dropout,
            duration(seconds),
            hardware.description,
        )


def _width(
    config: Config,
    given: dict[str, Any],
    vocab_size: Callable[[int], int],
    tokens: float,
    budget: float,
) -> int:
    def fits(width: int) -> bool:
        shape = _shape(width, vocab_size(width), given)
        tokens_a_parameter = max(96, width) / WIDTH_A_TOKEN[config.model.arch]
        needed = tokens_a_parameter * _parameters(shape) * token_work(shape)
        return needed <= budget and _block_parameters(shape) <= PARAMETERS_A_TOKEN * tokens

    heads = given.get("model.heads", 1)
    widths = [heads * math.ceil(width / heads) for width in WIDTHS]
    return given.get("model.width") or max(filter(fits, widths), default=widths[0])


def _shape(width: int, vocab_size: int, given: dict[str, Any]) -> ModelConfig:
    head_size = 32 if width < 256 else 64
    shape = {
        "layers": 1 if width < 64 else max(2, width // 64),
        "heads": max(n for n in range(1, max(1, width // head_size) + 1) if width % n == 0),
        "context": 2 ** round(math.log2(max(32, 0.72 * width))),
        # GPT-1's class in transformers, which a post-LN model is exported to, has no other.
        "mlp_width": (4 if width >= 256 or given.get("model.norm") == "post" else 2) * width,
    }
    shape = {name: given.get(f"model.{name}") or value for name, value in shape.items()}
    return ModelConfig(width=width, vocab_size=vocab_size, **shape)  # type: ignore[arg-type]


def _parameters(model: ModelConfig) -> int:
    """The parameters that every token is multiplied by: the blocks' and the head's."""
    return _block_parameters(model) + model.vocab_size * model.width


def _block_parameters(model: ModelConfig) -> int:
    return model.layers * model.width * (4 * model.width + 2 * model.hidden_width)


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
