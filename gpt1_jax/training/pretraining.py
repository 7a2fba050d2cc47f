"""From text and settings to a pretraining job, or back to the job of a run that is under way."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from gpt1_jax.config import Config, require
from gpt1_jax.data.corpus import Corpus, is_tokenized, open_corpus
from gpt1_jax.data.datasets import text_dataset
from gpt1_jax.data.prepare import whole_text
from gpt1_jax.data.sources import Sources, find_sources
from gpt1_jax.data.splits import Split
from gpt1_jax.data.tokenizer import Tokenizer
from gpt1_jax.errors import UserError
from gpt1_jax.storage.models import read_model, read_tokenizer
from gpt1_jax.storage.run_folder import RunFolder, differences
from gpt1_jax.storage.stored_model import StoredModel
from gpt1_jax.training import auto, format_1, resuming
from gpt1_jax.training.job import Job, TextCounts, checked_window, model_config, weights_fingerprint
from gpt1_jax.wording import counted

log = logging.getLogger(__name__)

COUNTED_TOKENS = 1 << 22  # enough to know their frequencies


def pretraining_job(
    config: Config, hardware: auto.Hardware = auto.CPU, framework: str = "jax"
) -> Job:
    require(not config.task.train, "These settings name a labelled table. Give them to finetune.")
    base = read_model(config.init) if config.init else None
    sources = cache(lambda: None if is_tokenized(config.data) else find_sources(config.data))

    for folder, stored in resuming.stored_runs(config):
        job = None
        if stored["run"]["format"] == 1:
            job = _format_1_job(config, base, folder, stored)
        elif started := resuming.as_started(config, stored):
            job = _job(started, base, _open(started, base, sources()))
        if job and not differences(stored, job.settings(framework)):
            config = replace(job.config, out=str(folder.path))
            return replace(job, config=config, request=stored["run"].get("request"))

    request, train = resuming.request_of(config), config.train
    is_timed = bool(train.minutes) and not {"train.steps", "train.epochs"} & config.given().keys()
    is_auto = config.preset == "auto"
    require(
        not (is_auto and base), "The auto preset makes a new model. Leave out init or --config."
    )
    budget = hardware.budget(train.minutes) if is_auto else 0
    sized = auto.choose_reading(config, sources(), budget) if is_auto else config
    corpus = _open(sized, base, sources())
    require(
        config.data.val_path or not corpus.val or config.data.val_fraction is None,
        f"{config.data.path} has its own validation text. Leave out data.val_fraction.",
    )
    if is_auto:
        sized = auto.choose_training(sized, config.given(), corpus, budget, hardware)
    job = replace(_job(sized, base, corpus), request=request, is_timed=is_timed)
    if is_auto:
        auto.explain(job, hardware)
    return job


def _format_1_job(
    config: Config, base: StoredModel | None, folder: RunFolder, stored: dict[str, Any]
) -> Job | None:
    if not (started := format_1.as_started(config, stored)):
        return None
    data, tokenizer = started.data, None
    if base or all(getattr(data, k) == stored["data"][k] for k in ("tokenizer", "vocab_size")):
        tokenizer = Tokenizer.from_file(folder.path / "tokenizer.json")
    with suppress(UserError):  # the text may have changed, and then this is not its run
        sources = None if is_tokenized(data) else format_1.sources(data)
        job = _job(started, base, _open(started, base, sources, tokenizer))
        if job.fingerprints["corpus"] == stored["run"]["fingerprints"]["corpus"]:
            if started.preset != config.preset:
                log.info(
                    "%s began when quickstart was the default, and keeps it. For a new run, "
                    "add --config %s.",
                    folder.path,
                    config.preset,
                )
            return replace(job, format=1)
    return None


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


def _job(config: Config, base: StoredModel | None, corpus: Corpus) -> Job:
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
    return Job(
        replace(config, model=model, data=data),
        corpus.tokenizer,
        train,
        text_dataset(corpus.val, window) if corpus.val else None,
        {"corpus": corpus.fingerprint} | weights_fingerprint(base),
        dict(base.weights) if base else {},
        counts=_count(corpus, model.vocab_size),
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
