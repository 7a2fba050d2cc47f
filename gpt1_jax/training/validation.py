"""A look at the model as it trains: its scores on held-out data, and a sample of its text."""

import json
import logging
from dataclasses import replace

import jax
import numpy as np

from gpt1_jax.data.datasets import Examples
from gpt1_jax.inference.evaluator import Evaluator
from gpt1_jax.inference.generation import generate_pieces
from gpt1_jax.inference.metrics import task_metrics
from gpt1_jax.inference.prompts import TextRules
from gpt1_jax.inference.scoring import perplexity
from gpt1_jax.model.backend import choose_backend
from gpt1_jax.model.gpt import GPT
from gpt1_jax.options import Sampling
from gpt1_jax.storage.run_folder import Record
from gpt1_jax.training.job import Job
from gpt1_jax.training.parallel import largest_on_any_host
from gpt1_jax.training.stepper import Stepper
from gpt1_jax.training.verdict import bits_per_byte

log = logging.getLogger(__name__)

SAMPLE_COLUMNS = 66  # so that the line fits a terminal of 80


def validate(stepper: Stepper) -> Record:
    job, plan, devices = stepper.job, stepper.plan, stepper.plan.devices
    if job.val is None:
        return {}
    evaluator = Evaluator(
        plan.network, stepper.state.params, plan.layout, devices.place_rows, devices.fetch
    )
    if job.task and isinstance(job.val, Examples):
        labels = np.array([example.label for example in job.val.examples])  # type: ignore
        metrics = task_metrics(job.task, evaluator.task_logits(job.task, job.val), labels)
        return {"val_loss": metrics["loss"], "val_score": metrics[job.task.metric]}
    total, tokens = evaluator.total_loss(job.val)
    loss = total / tokens
    return {
        "val_loss": loss,
        "val_perplexity": perplexity(loss),
        "val_bits_per_byte": bits_per_byte(job, loss),
    }


def weights_to_sample(stepper: Stepper) -> dict | None:
    """A copy on this host, if anyone is there to read a sample. All hosts must call this."""
    if stepper.job.task or not largest_on_any_host(log.isEnabledFor(logging.INFO))[0]:
        return None
    return jax.device_put(jax.tree.map(stepper.plan.devices.fetch, stepper.state.params))


def short_sample(job: Job, params: dict | None, seed: int = 0) -> str:
    """One line of the model's text."""
    if params is None:
        return ""
    config = job.config.model
    # The network and weights as `load` makes them, so that the closing sample compiles nothing.
    network = GPT(config, choose_backend(config, jax.local_devices()[0], "float32"))
    reached = replace(config, context=job.positions or config.context)
    rules = TextRules(reached, job.tokenizer, job.config.data.format == "lines")
    options = Sampling(max_new_tokens=SAMPLE_COLUMNS, seed=seed)
    text = "".join(piece for _, piece in generate_pieces(network, params, rules, [""], options))
    quoted = json.dumps(" ".join(text.split()), ensure_ascii=False)[1:-1].replace('\\"', '"')
    widths = np.cumsum([1 + (char >= "\u2e80") for char in quoted])  # Chinese is twice as wide
    return quoted[: int(np.searchsorted(widths, SAMPLE_COLUMNS, "right"))]
