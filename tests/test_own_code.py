"""A user's own network and optimizer, and frozen parameters."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gpt1_jax
from examples.rotary import Rotary
from gpt1_jax import GPT, Batch, ModelConfig, Objective, UserError
from gpt1_jax.config import dotted
from gpt1_jax.model.fast.backend import Backend
from gpt1_jax.storage.run_folder import RunFolder

ROTARY = f"{Path(__file__).parents[1]}/examples/rotary.py:Rotary"


class Capped(GPT):
    """It changes the logits, and has a parameter that GPT lacks."""

    def setup(self):
        super().setup()
        self.cap = self.param("cap", lambda key: jnp.float32(2))

    def logits(self, hidden):
        return self.cap * jnp.tanh(super().logits(hidden) / self.cap)


class Bigrams(gpt1_jax.Layer):
    """No subclass of GPT, but it has the same interface."""

    def setup(self):
        self.table = nn.Embed(self.config.vocab_size, self.config.width)
        self.out = nn.Dense(self.config.vocab_size)

    def __call__(self, ids, visible=None, cache=None, seed=None):
        return self.table(jnp.asarray(ids)), cache

    def logits(self, hidden):
        return self.out(hidden)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_optim(tiny):
    return {key: value for key, value in tiny.items() if not key.startswith("optim.")}


def losses(folder):
    return [record["loss"] for record in RunFolder(Path(folder)).records()]


def stop_after_a_checkpoint(record, steps):
    if record["step"] == 12:
        raise ZeroDivisionError


def test_an_overridden_logits_is_honoured_by_the_chunked_loss():
    config = ModelConfig(1, 16, 2, 8, vocab_size=11, init_std=0.7)
    ids = np.arange(16, dtype=np.int32).reshape(2, 8) % 11
    params, batch = gpt1_jax.init(Capped(config)), Batch(ids, ids[::-1], np.ones(ids.shape, "f"))

    def by_hand(params):
        logits = gpt1_jax.apply(Capped(config), params, ids)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.target).mean()

    chunked = partial(Objective(Capped(config, Backend(logits_at_once=60))), batch=batch)
    ours, expected = (jax.jit(jax.value_and_grad(loss))(params) for loss in (chunked, by_hand))
    assert abs(expected[1]["cap"]) > 0.01
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), ours, expected)


@pytest.mark.parametrize("network", [Capped, Rotary, Bigrams])
def test_everything_works_as_for_ours(tiny, corpus_file, tmp_path, network):
    (tmp_path / "val.txt").write_text(corpus_file.read_text()[:300])
    model = gpt1_jax.train(tiny | {"data.val_path": "val.txt"}, network=network)
    best = RunFolder(Path(model.name)).published()
    assert model.evaluate("val.txt")["loss"] == pytest.approx(best["val_loss"], rel=1e-5)
    assert losses(model.name)[-1] < losses(model.name)[0] - 0.2

    # Cached decoding and scoring agree with whole forward passes.
    text = "the " + model.generate("the ", max_new_tokens=20, temperature=0)[0]
    ids = np.array(model.tokenizer.encode(text))
    log_probs = jax.nn.log_softmax(model.logits([ids])[0, :-1])
    assert (log_probs.argmax(-1)[3:] == ids[4:]).all()
    assert model.score(text)[0] == pytest.approx(
        float(log_probs[np.arange(23), ids[1:]].sum()), rel=1e-4
    )
    np.testing.assert_allclose(model.inspect(text).log_probs[1:].sum(), model.score(text), 1e-4)

    (tmp_path / "t.csv").write_text("text,label\n" + "the cat,a\nthe dog,b\n" * 10)
    task = {"task.name": "classification", "task.train": "t.csv", "train.steps": 2}
    classifier = gpt1_jax.finetune(model, task)
    assert type(classifier.network) is network and len(classifier.predict("t.csv")) == 20

    name = network.__name__
    for wrong in None, Rotary if network is Capped else Capped:
        with pytest.raises(UserError, match=rf"gpt1_jax.load\('runs/.*', network={name}\)"):
            gpt1_jax.load(model.name, network=wrong)
    with pytest.raises(UserError, match=f"Cannot export the network {name}"):
        model.export("exported")


def test_every_layout_and_a_resumed_run_give_the_same_losses(no_optim):
    settings = no_optim | {"model.dropout": 0.0}
    # This optimizer's state has a random key, and a copy of the parameters.
    optimizer = optax.chain(optax.add_noise(1e-6, 0.5, 0), optax.contrib.schedule_free_sgd(0.1))
    train = partial(gpt1_jax.train, network=Capped, optimizer=optimizer, progress=False)
    expected = losses(train(settings).name)
    with pytest.raises(ZeroDivisionError):
        train(settings | {"out": "run", "train.shard": True}, stop_after_a_checkpoint)
    train(settings | {"out": "run", "train.parallel": "pmap", "train.remat": True})
    assert losses("run") == pytest.approx(expected, rel=1e-4) and expected[-1] < expected[0]


def test_the_optimizer_is_used_as_given(no_optim, tiny):
    first, second = (
        gpt1_jax.train(no_optim | {"train.steps": 1}, optimizer=optax.lion(rate, weight_decay=0))
        for rate in (0.0, 0.25)
    )
    assert first.name != second.name, "the second call returned the first run"
    moved = np.abs(
        second.params["position_embedding"]["weight"] - first.params["position_embedding"]["weight"]
    )
    np.testing.assert_allclose(moved, 0.25, rtol=1e-4)
    with pytest.raises(UserError, match="Leave out optim.name, optim.lr"):
        gpt1_jax.train(tiny, optimizer=optax.sgd(1))


def test_resuming_checks_both_trees(no_optim):
    settings = no_optim | {"out": "run"}
    with pytest.raises(ZeroDivisionError):
        gpt1_jax.train(
            settings, stop_after_a_checkpoint, network=Capped, optimizer=optax.lion(1e-3)
        )
    edited = type("Capped", (GPT,), {})
    for network, optimizer, message in [
        (Capped, optax.adam(1e-3), "differ in opt_state"),
        (edited, optax.lion(1e-3), "differ in params.cap"),
        (None, optax.lion(1e-3), "network: Capped there, None now"),
        (Capped, None, "own_optimizer: True there"),
    ]:
        with pytest.raises(UserError, match=message):
            gpt1_jax.train(settings, network=network, optimizer=optimizer)


def test_the_commands_take_a_network(gpt1, tiny):
    status, _, log = gpt1("train", **tiny, network=ROTARY, out="run")
    assert status == 0 and log.endswith(f"generate run --network {ROTARY}\n")
    for words in ["generate"], ["inspect", "--prompt=the"], ["eval", "--data", tiny["data.path"]]:
        assert gpt1(*words, "run", network=ROTARY)[0] == 0
        status, _, log = gpt1(*words, "run")
        assert status == 2 and "--network FILE.py:Rotary" in log
    assert "Cannot export the network Rotary" in gpt1("export", "run", "exported")[2]
    for name, message in (
        ("a.py", "FILE.py:CLASS"),
        ("a.py:A", "no file"),
        (ROTARY + "x", "no class"),
    ):
        assert message in gpt1("generate", "run", network=name)[2]


def test_frozen_parameters_stay_and_have_no_optimizer_state(gpt1, trained, corpus_file):
    words = "train", "--init", trained.name, "--data.path", corpus_file, "--train.freeze"
    assert "of them frozen" in gpt1(*words, "blocks_0.mlp", "*_embedding", out="run")[2]
    before, after = dotted(trained.params), dotted(gpt1_jax.load("run").params)
    kept = {name for name in before if (before[name] == after[name]).all()}
    assert kept == {name for name in before if ".mlp." in name or "embedding" in name}
    checkpoints = RunFolder(Path("run")).checkpoints
    state = checkpoints.read(checkpoints.steps()[-1], "opt_state")
    assert state and not any(name.endswith(tuple(kept)) for name in state)
    assert "matches no parameter" in gpt1(*words, "block_0")[2]
    assert "no parameter to train" in gpt1(*words, "*")[2]


def test_frozen_parameters_get_no_gradient():
    config, ids = ModelConfig(2, 256, 2, 16, vocab_size=999), np.zeros((1, 4, 16), np.int32)
    params, optimizer = gpt1_jax.init(config), optax.sgd(0.1)

    def flops(freeze):
        objective = Objective(GPT(replace(config, dropout=0.0), Backend()))
        step = partial(gpt1_jax.train_step, objective=objective, optimizer=optimizer, freeze=freeze)
        state = gpt1_jax.init_state(params, optimizer, freeze=freeze)
        program = jax.jit(step).lower(state, Batch(ids, ids, ids + np.float32(1)))
        return program.cost_analysis()["flops"]

    # Of a matrix's three products, the one for its own gradient is gone.
    assert flops(["*.weight"]) < 0.69 * flops([])


def test_a_base_that_lacks_a_weight_is_not_filled_in(trained, tiny, tmp_path):
    broken = replace(trained, params={k: v for k, v in trained.params.items() if k != "blocks_0"})
    broken.export("broken")
    with pytest.raises(UserError, match="lacks the weight blocks_0"):
        gpt1_jax.train({"init": "broken", "data.path": tiny["data.path"]})
