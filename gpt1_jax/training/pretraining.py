"""From text and settings to the setup of a new run, or of one that is under way."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpt1_jax.config import Config
from gpt1_jax.config.wording import counted
from gpt1_jax.data.corpus.opening import Corpus, is_tokenized, open_corpus
from gpt1_jax.data.corpus.prepare import whole_text
from gpt1_jax.data.corpus.sources import Sources, find_sources
from gpt1_jax.data.corpus.splits import Split
from gpt1_jax.data.datasets import text_dataset
from gpt1_jax.data.tokenizer import Tokenizer
from gpt1_jax.errors import UserError, require
from gpt1_jax.storage.models import read_model, read_tokenizer
from gpt1_jax.storage.run_folder import RunFolder, differences
from gpt1_jax.storage.stored_model import StoredModel
from gpt1_jax.training import auto, format_1, resuming
from gpt1_jax.training.run_setup import (
    OwnCode,
    RunSetup,
    TextCounts,
    checked_window,
    digest,
    model_config,
    weights_fingerprint,
    with_own_code,
)

log = logging.getLogger(__name__)

COUNTED_TOKENS = 1 << 22  # enough to know their frequencies
KEEPS_QUICKSTART = "%s began as quickstart, and stays so. For a new run, add --config %s."


def set_up_pretraining(
    config: Config,
    hardware: auto.Hardware = auto.CPU,
    framework: str = "jax",
    own: OwnCode = OwnCode(),  # noqa: B008 (immutable)
) -> RunSetup:
    require(not config.task.train, "These settings name a labelled table. Give them to finetune.")
    base = read_model(config.init) if config.init else None
    if base:
        base.require_network(own.network, config.init)

    def is_stored(setup: RunSetup, stored: dict[str, Any]) -> bool:
        return not differences(stored, replace(setup, own=own).settings(framework))

    def resumed(setup: RunSetup, folder: RunFolder, stored: dict[str, Any]) -> RunSetup:
        config = replace(setup.config, out=str(folder.path))
        return replace(
            setup, config=config, request=stored["run"].get("request"), is_resumed=True, own=own
        )

    runs = [] if own and not config.out else resuming.stored_runs(config)
    for folder, stored in runs:
        if stored["run"]["format"] == 1 and (started := format_1.as_started(config, stored)):
            with suppress(UserError):  # the text may have changed, and then this is not its run
                setup = _format_1_setup(started, base, folder, stored)
                if is_stored(setup, stored):
                    if started.preset != config.preset:
                        log.info(KEEPS_QUICKSTART, folder.path, config.preset)
                    return resumed(setup, folder, stored)

    sources = None if is_tokenized(config.data) else find_sources(config.data)
    request = resuming.request_of(config, sources)
    for folder, stored in runs:
        if started := resuming.as_started(config, request, stored):
            with suppress(UserError):
                setup = _setup(started, base, _open(started, base, sources))
                if is_stored(setup, stored):
                    return resumed(setup, folder, stored)

    setup = replace(_new_setup(config, base, sources, hardware), request=request)
    for folder, stored in runs:  # other words, such as its config.yaml, may ask for the same run
        if is_stored(setup, stored):
            if setup.is_timed:
                length = {f"train.{k}": stored["train"][k] for k in ("steps", "eval_every")}
                setup = replace(setup, config=setup.config.changed(length), is_timed=False)
            if setup.config.train.steps == stored["train"]["steps"]:
                return resumed(setup, folder, stored)
    if config.is_auto:
        auto.explain(setup, hardware)
    return with_own_code(setup, own)


def _new_setup(
    config: Config, base: StoredModel | None, sources: Sources | None, hardware: auto.Hardware
) -> RunSetup:
    given, minutes, is_auto = config.given(), config.train.minutes, config.is_auto
    require(not (is_auto and base), "The auto preset makes a new model. Leave out --config.")
    budget = hardware.budget(minutes) if is_auto else 0
    if is_auto:
        config = auto.choose_reading(config, sources, budget)
    corpus = _open(config, base, sources)
    require(
        config.data.val_path or not corpus.val or config.data.val_fraction is None,
        f"{config.data.path} has its own validation text. Leave out data.val_fraction.",
    )
    if is_auto:
        config = auto.choose_training(config, given, corpus, budget, hardware)
    is_timed = bool(minutes) and not resuming.sets_length(given)
    return replace(_setup(config, base, corpus), is_timed=is_timed)


def _format_1_setup(
    config: Config, base: StoredModel | None, folder: RunFolder, stored: dict[str, Any]
) -> RunSetup:
    """Uses the run's stored tokenizer, since one that was made today might differ from it."""
    data, tokenizer = config.data, None
    if base or all(getattr(data, k) == stored["data"][k] for k in ("tokenizer", "vocab_size")):
        tokenizer = Tokenizer.from_file(folder.path / "tokenizer.json")
    sources = None if is_tokenized(data) else format_1.sources(data)
    setup = _setup(config, base, _open(config, base, sources, tokenizer))
    return replace(setup, fingerprints=setup.fingerprints | weights_fingerprint(base, sampled=True))


def _open(
    config: Config,
    base: StoredModel | None,
    sources: Sources | None,
    tokenizer: Tokenizer | None = None,
) -> Corpus:
    data = replace(config.data, format="lines") if base and base.lines else config.data
    if base and not tokenizer:
        tokenizer = base.tokenizer
        if sources and tokenizer.is_of_characters:
            tokenizer = tokenizer.with_characters(whole_text(sources, data.format == "lines"))
            if added := tokenizer.vocab_size - base.tokenizer.vocab_size:
                log.info("Adding %s to the vocabulary.", counted(added, "new character"))
    return open_corpus(data, tokenizer or read_tokenizer(data.tokenizer), sources)


def _setup(config: Config, base: StoredModel | None, corpus: Corpus) -> RunSetup:
    corpus = corpus.with_validation(config.data)
    model = model_config(config.model, base, corpus.tokenizer)
    window = checked_window(config.data, model)
    require(
        corpus.is_lines or len(corpus.train.tokens) > window,
        f"The corpus is too short: {counted(len(corpus.train.tokens), 'token')} to train on, and "
        f"one sequence takes {window + 1:,}. Add text, or lower model.context.",
    )
    require(
        not corpus.val or len(corpus.val.tokens) > 1,
        "The validation text is too short. Raise data.val_fraction, or set it to 0.",
    )
    data = replace(config.data, format="lines" if corpus.is_lines else "text")
    kind = "char" if corpus.tokenizer.is_of_characters else "bpe"
    if not base and data.tokenizer in ("char", "bpe") and kind != data.tokenizer:
        log.warning("Using the %s tokenizer that %s was prepared with.", kind, data.path)
        data = replace(data, tokenizer=kind)
    train = text_dataset(corpus.train, window, wrap=True)
    if corpus.is_lines and len(train) > len(corpus.train.ends):  # type: ignore[arg-type]
        log.warning("Lines of more than %d tokens are trained on in parts.", window - 1)
    return RunSetup(
        replace(config, model=model, data=data),
        corpus.tokenizer,
        train,
        text_dataset(corpus.val, window) if corpus.val else None,
        {"corpus": corpus.fingerprint} | weights_fingerprint(base),
        partial(read_model, config.init) if config.init else None,
        counts=_count(corpus, model.vocab_size),
        held_out=_text_digest(corpus.val, corpus.tokenizer) if corpus.val else None,
        positions=max(train.length, base.usable_context if base else 0),
    )


def _count(corpus: Corpus, vocab_size: int) -> TextCounts:
    def counts(split: Split) -> np.ndarray:
        step = len(split.tokens) // COUNTED_TOKENS + 1
        return np.bincount(split.tokens[::step], minlength=vocab_size)

    seen = counts(corpus.train)
    shares = (seen + 0.5) / (seen + 0.5).sum()
    loss = -np.average(np.log(shares), weights=counts(corpus.val) if corpus.val else seen)
    val_bytes = sum(map(corpus.tokenizer.count_bytes, corpus.val.chunks())) if corpus.val else 0
    return TextCounts(shares, float(loss), val_bytes)


def _text_digest(split: Split, tokenizer: Tokenizer) -> str:
    """Of the first million tokens' text, less the letter case and spacing that some lose."""
    text = tokenizer.pipeline.decode(split.tokens[: 1 << 20].tolist())
    return digest("".join(text.casefold().split())[:500_000])
