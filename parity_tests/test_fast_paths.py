"""The paths that the device at hand would take, against plain float32."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gpt1_jax
from gpt1_jax.config import dotted
from gpt1_jax.data.batch import Batch
from gpt1_jax.data.batching import Order, Slicing, StepBatches
from gpt1_jax.data.corpus.splits import Split
from gpt1_jax.data.datasets import text_dataset
from gpt1_jax.inference.sampling import Sampler
from gpt1_jax.model.fast.backend import Backend, choose_backend
from gpt1_jax.model.gpt import GPT, Operations
from gpt1_jax.model.losses import Objective
from gpt1_jax.storage.run_folder import RunFolder
from parity_tests.shared import SMALL, assert_close, both

CONFIG = replace(SMALL, width=128, heads=2, context=256)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "precision, remat, tolerance", [("bfloat16", False, 5e-2), ("float32", True, 2e-5)]
)
def test_loss_and_gradients(packed, precision, remat, tolerance):
    rng = np.random.default_rng(0)
    ends = np.cumsum(rng.integers(2, 150, 30))
    split = Split(rng.integers(CONFIG.vocab_size, size=ends[-1]), ends, packed)
    dataset = text_dataset(split, CONFIG.context)
    batch = StepBatches(dataset, Order(dataset, 5, 0), Slicing(4, slices=1))(0).map(lambda x: x[0])
    params, _ = both(CONFIG)
    fast = replace(choose_backend(CONFIG, jax.devices()[0], precision, remat), logits_at_once=9999)
    (loss, grads), (plain_loss, plain_grads) = (
        jax.jit(jax.value_and_grad(Objective(GPT(CONFIG, backend))))(params, batch)
        for backend in (fast, Operations())
    )
    assert_close(loss, plain_loss, tolerance / 10)
    assert_close(grads, dotted(plain_grads), tolerance)


def test_a_bfloat16_loss_curve_tracks_float32(tiny, tmp_path):
    curves = []
    for precision in "float32", "bfloat16":
        out = tmp_path / precision
        gpt1_jax.train(tiny | {"train.precision": precision, "train.steps": 60, "out": out})
        curves.append([record["loss"] for record in RunFolder(out).records()])
    assert curves[0] != curves[1]
    np.testing.assert_allclose(*curves, rtol=0.02)


@pytest.mark.parametrize("bias", [0, 30])
def test_the_bfloat16_layer_norm(bias):
    """Its variance is taken in one pass, which a large mean would show up."""
    x, d_out = np.random.default_rng(0).normal(size=(2, 3, 20, 64))
    x, d_out, results = (x + bias).astype("bfloat16"), d_out.astype("bfloat16"), []
    for dtype in "bfloat16", "float32":
        operands = x.astype(dtype), *np.linspace(-1, 2, 128, dtype="f").reshape(2, 64)
        out, pull = jax.vjp(
            lambda *each: Backend().normalize(*each, 1e-5), *map(jnp.asarray, operands)
        )
        results.append([np.float32(each) for each in (out, *pull(d_out.astype(dtype)))])
    for ours, plain in zip(*results):
        assert_close(ours, plain, 5e-3)


def test_the_forms_that_a_gpu_takes(monkeypatch):
    """A padded head, a one-pass normaliser and a wider search for top-k, here on any device."""
    config, ids = replace(SMALL, layers=1), np.arange(48, dtype=np.int32).reshape(2, 24)
    params, batch = both(config)[0], Batch(ids, ids[::-1], np.ones(ids.shape, "f"))
    logits = np.random.default_rng(0).normal(size=(4, 500)).astype("f")

    def run(backend):
        loss, grads = jax.jit(jax.value_and_grad(Objective(GPT(config, backend))))(params, batch)
        odds = jax.jit(lambda: Sampler(1.0, 40, 0.9, 0.0, 1.0).odds(jnp.asarray(logits)))()
        return dotted({"loss": loss, "odds": odds} | grads)

    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, cpu, default: cpu(*x))
    plain = run(Operations())
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, cpu, default: default(*x))
    assert_close(run(Backend(logits_at_once=900, vocab_multiple=128)), plain, 2e-5)
