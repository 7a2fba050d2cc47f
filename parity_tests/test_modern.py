"""The modern network against its twin: plain, packed with shared contexts, and from a cache."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import gpt1_jax
import gpt1_torch
from gpt1_jax import Model, Modern, Objective, Task, Tokenizer
from gpt1_jax.config import dotted, nested
from gpt1_jax.data.batching import Order, Slicing, StepBatches
from gpt1_jax.data.datasets import Example, Examples
from gpt1_jax.model.fast.backend import Backend
from gpt1_torch.losses import task_loss
from gpt1_torch.parity import compare_model, telling_weights
from parity_tests.shared import SMALL, assert_close, gradients

CONFIG = replace(SMALL, arch="modern", norm="pre")


def both(config, task=None):
    weights = {n: w.astype("f") for n, w in telling_weights(Modern(config), task).items()}
    return nested(weights), gpt1_torch.from_weights(config, weights, task)


def test_a_run_resumes_and_agrees_in_every_layer_gradient_and_update(tiny, tmp_path):
    settings = tiny | {"model.norm": "pre", "out": tmp_path / "run"}
    for steps in 10, 20:
        model = gpt1_jax.train(gpt1_jax.load_config("modern", settings | {"train.steps": steps}))
    rows = compare_model(model.name, None, tiny["data.path"])
    assert "blocks_0.mlp_shift" in [row.name for row in rows]
    assert [row for row in rows if not row.agrees] == []
    with pytest.raises(gpt1_jax.UserError, match="model.arch modern"):
        model.export(tmp_path / "export")
    table = [{"text": text, "label": text} for text in ("cat", "dog")]
    task = {"task.name": "classification", "task.train": table, "out": tmp_path / "tuned"}
    assert type(gpt1_jax.finetune(model, task).network) is Modern


def test_packed_choices_follow_their_shared_context():
    task, rng = Task("multiple_choice", (), (), "", (), "accuracy"), np.random.default_rng(0)
    texts = [[rng.integers(53, size=rng.integers(1, 9)) for _ in range(4)] for _ in range(9)]
    examples = [Example(context, tuple(choices), 1.0) for context, *choices in texts]
    dataset = Examples(examples, is_task=True)
    batch = StepBatches(dataset, Order(dataset, 9, 0), Slicing(slices=1))(0).map(lambda x: x[0])
    assert batch.example.max() > 1, "nothing was packed"
    params, reference = both(CONFIG, task)
    objective = Objective(Modern(CONFIG, Backend()), task)
    loss, grads = jax.jit(jax.value_and_grad(objective))(params, batch)
    expected = task_loss(reference, examples)[0]
    expected.backward()
    assert_close(loss, expected, 2e-5)
    grads, theirs = dotted(grads), gradients(reference)
    del grads["task_head.bias"], theirs["task_head.bias"]  # it cancels in the softmax
    assert_close(grads, theirs, 5e-5)


def test_cached_generation_past_the_context():
    tokenizer = Tokenizer.of_characters(["abcdefghijklmnopqrstuvwxyz "])
    config = replace(CONFIG, vocab_size=tokenizer.vocab_size)
    params, reference = both(config)
    model, prompts = Model(Modern(config), params, tokenizer), ["a", "the cat sat on"]
    options = {"max_new_tokens": 40, "min_new_tokens": 30, "seed": 3}
    ours = model.generate(prompts, **options)
    assert ours == [gpt1_torch.generate(reference, tokenizer, x, **options) for x in prompts]
    assert max(map(len, ours)) > config.context
