"""Training in float16, as on a T4."""

import shutil
from functools import partial
from types import SimpleNamespace

import chex
import jax
import numpy as np
import optax
import pytest

import gpt1_jax
from gpt1_jax import GPT, Batch, ModelConfig, Objective
from gpt1_jax.model.fast.backend import Backend
from gpt1_jax.storage.run_folder import RunFolder
from gpt1_jax.training import loss_scale
from gpt1_jax.training.loss_scale import LossScale
from gpt1_jax.training.placement import _resumed_precision


def losses(folder):
    return [record["loss"] for record in folder.records()]


def test_it_tracks_float32_and_resumes_exactly_or_in_float32(tiny, trained, tmp_path):
    settings = tiny | {"train.precision": "float16"}
    whole, resumed = RunFolder(tmp_path / "whole"), RunFolder(tmp_path / "resumed")
    gpt1_jax.train(settings | {"out": whole.path})
    plain = RunFolder(shutil.copytree(trained.name, tmp_path / "plain"))
    assert losses(whole) != losses(plain)
    np.testing.assert_allclose(losses(whole), losses(plain), rtol=0.01)

    shutil.copytree(whole.path, resumed.path)
    shutil.rmtree(resumed.checkpoints.folder / "20")
    resumed.weights_file.unlink()
    gpt1_jax.train(settings | {"out": resumed.path})
    chex.assert_trees_all_equal(whole.checkpoints.read(20), resumed.checkpoints.read(20))
    assert whole.checkpoints.read(20)["loss_scale.good_steps"] == 20

    for folder, precision in (resumed, "float32"), (plain, "float16"):
        gpt1_jax.train(tiny | {"out": folder.path, "train.steps": 22, "train.precision": precision})
        assert ("loss_scale.factor" in folder.checkpoints.read(22)) == (precision == "float16")


def test_small_gradients_survive_and_an_overflow_is_skipped():
    config = ModelConfig(layers=1, width=32, heads=2, context=8, vocab_size=50, dropout=0)
    ids, optimizer = np.arange(16, dtype=np.int32).reshape(1, 2, 8), optax.sgd(1, momentum=0.9)
    state = gpt1_jax.init_state(gpt1_jax.init(config), optimizer)

    def stepper(dtype):
        def faint(*arguments):  # as in a batch of millions of tokens
            return 1e-5 * Objective(GPT(config, Backend(dtype)))(*arguments)

        step = jax.jit(partial(gpt1_jax.train_step, objective=faint, optimizer=optimizer))
        return lambda factor: step(
            state._replace(loss_scale=LossScale(np.float32(factor), np.int32(5))),
            Batch(ids, ids, np.ones(ids.shape, "f")),
        )

    exact, narrow = stepper("float32")(1)[0].opt_state, stepper("float16")

    def error(factor):
        difference = optax.tree.sub(narrow(factor)[0].opt_state, exact)
        return optax.tree.norm(difference) / optax.tree.norm(exact)

    assert error(2**15) < 0.01 and error(1) > 0.1
    after, metrics = narrow(2.0**60)
    chex.assert_trees_all_equal((after.params, after.opt_state), (state.params, state.opt_state))
    assert (after.step, *after.loss_scale) == (1, loss_scale.LARGEST_FACTOR, 0)
    assert np.isfinite(metrics.loss) and not np.isfinite(metrics.grad_norm)
    assert tuple(LossScale(8.0, 999).after_step(False)) == (4, 0)
    assert tuple(LossScale(8.0, 999).after_step(True)) == (16, 0)


def test_a_run_logs_its_skipped_steps_and_goes_on(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scale, "FIRST_FACTOR", 2.0**24)
    gpt1_jax.train(tiny | {"train.precision": "float16", "out": tmp_path})
    first, *_, last = RunFolder(tmp_path).records()
    assert first["skipped"] and "grad_norm" in last and last["loss"] < first["loss"]


@pytest.mark.parametrize(
    "earlier, expected",
    [
        ({}, "auto"),
        ({"cpu": "float32"}, "float32"),
        ({"T4": "float16"}, "float16"),
        ({"V100": "float16"}, "auto"),
    ],
)
def test_only_a_new_run_moves_to_float16(earlier, expected):
    card = SimpleNamespace(platform="gpu", compute_capability="7.5", device_kind="T4")
    assert _resumed_precision(ModelConfig(), card, earlier) == expected
