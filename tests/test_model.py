from dataclasses import replace
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gpt1_jax
from gpt1_jax import GPT, Batch, ModelConfig, Objective, UserError
from gpt1_jax.config import OptimConfig, dotted
from gpt1_jax.model.dropout import derive_seed, dropout
from gpt1_jax.model.fast.backend import Backend, choose_backend
from gpt1_jax.model.fast.matmul import project, quantize
from gpt1_jax.model.functions import forward
from gpt1_jax.model.gpt import KeyValues, Visibility

CONFIG = ModelConfig(layers=1, width=16, heads=2, context=8, vocab_size=11, dropout=0.0)
IDS = np.arange(16, dtype=np.int32).reshape(2, 8) % 11
BATCH = Batch(IDS, IDS[::-1], np.ones(IDS.shape, np.float32))


def test_first_values_are_the_papers_and_follow_the_seed():
    config = replace(CONFIG, width=128, vocab_size=200)
    first, again, other = (dotted(gpt1_jax.init(config, seed)) for seed in (1, 1, 2))
    for name, weight in first.items():
        assert (weight == again[name]).all()
        if weight.ndim == 2:
            assert weight.std() == pytest.approx(0.02, rel=0.1) and (weight != other[name]).all()
        else:
            assert (weight == name.endswith("weight")).all()


def test_the_plain_cache_gives_the_whole_passes_states():
    network, params = GPT(CONFIG), gpt1_jax.init(replace(CONFIG, init_std=0.5))
    cache, states = (KeyValues(*jnp.zeros((2, 2, 2, 8, 8))),), []
    for at in np.arange(5), np.arange(5, 8):
        hidden, cache = forward(network, params, IDS[:, at], Visibility(np.stack([at, at])), cache)
        states.append(hidden)
    np.testing.assert_allclose(np.hstack(states), forward(network, params, IDS)[0], atol=1e-5)


def test_no_token_sees_a_later_one():
    params, changed = gpt1_jax.init(CONFIG), IDS.copy()
    changed[:, 5] = 1
    a, b = (gpt1_jax.apply(GPT(CONFIG), params, ids) for ids in (IDS, changed))
    assert (a[:, :5] == b[:, :5]).all() and (a[:, 6:] != b[:, 6:]).any()


@pytest.mark.parametrize("site", ["embedding", "attention", "residual"])
def test_each_dropout_is_applied_and_follows_the_seed(site):
    loss = jax.jit(Objective(GPT(replace(CONFIG, init_std=0.5, **{f"{site}_dropout": 0.5}))))
    params = gpt1_jax.init(replace(CONFIG, init_std=0.5))
    losses = [float(loss(params, BATCH, seed)) for seed in (None, 1, 2, 1)]
    assert len(set(losses)) == 3 and losses[1] == losses[3]


def test_masks_are_unbiased_and_independent():
    ones = jnp.ones((512, 512))
    outputs = np.array([dropout(ones, 0.1, derive_seed(0, step)) for step in range(6)])
    np.testing.assert_allclose(outputs.mean((1, 2)), 1, atol=0.003)
    shifted = [np.roll(outputs[0], by) for by in (1, 2, 64, 512)]
    correlations = np.corrcoef([mask.ravel() for mask in (*outputs, *shifted)])
    assert np.abs(correlations - np.eye(10)).max() < 0.01  # five standard deviations


def test_no_two_sites_or_steps_share_a_seed():
    seeds = derive_seed(0, jnp.arange(2000))  # steps; then devices, slices, heads, blocks and sites
    for count in 4, 2, 2, 13, 3:
        seeds = derive_seed(seeds[..., None], jnp.arange(count))
    assert len(np.unique(seeds)) > 0.999 * seeds.size  # 32 bits allow a few coincidences


def test_remat_keeps_the_dropout_masks():
    config, params = replace(CONFIG, dropout=0.3), gpt1_jax.init(CONFIG)
    grads = [
        jax.jit(jax.grad(Objective(GPT(config, Backend(remat=remat)))))(params, BATCH, 5)
        for remat in (False, True)
    ]
    chex.assert_trees_all_close(*grads, atol=1e-6)


def test_the_loss_never_holds_all_logits():
    config, ids = replace(CONFIG, vocab_size=20_000, context=64), np.zeros((8, 64), np.int32)
    grad = jax.jit(jax.grad(Objective(GPT(config, Backend(logits_at_once=2**19)))))
    program = grad.lower(gpt1_jax.init(config), Batch(ids, ids, ids + np.float32(1))).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * ids.size * config.vocab_size / 2


def test_a_step_is_traced_once_and_decays_only_matrices():
    optimizer = gpt1_jax.make_optimizer(OptimConfig(lr=0.1, weight_decay=0.5, warmup=0), 100)
    params = gpt1_jax.init(CONFIG)
    updates, _ = optimizer.update(
        jax.tree.map(jnp.zeros_like, params), optimizer.init(params), params
    )
    for name, weight in dotted(params).items():
        np.testing.assert_allclose(dotted(updates)[name], -0.05 * weight * (weight.ndim == 2), 1e-5)

    @jax.jit
    @chex.assert_max_traces(1)
    def step(state, slices):
        objective = Objective(GPT(CONFIG))
        return gpt1_jax.train_step(state, slices, objective=objective, optimizer=optimizer)

    state = gpt1_jax.init_state(params, optimizer)
    for _ in range(3):
        state, _ = step(state, BATCH.map(lambda rows: rows[None]))
    assert state.step == 3


@pytest.mark.parametrize("rows", [1, 40])
def test_int8_survives_an_outlier(rows):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(rows, 256)).astype("f"), rng.normal(size=(64, 256)).astype("f")
    x[:, 0], weight[:, 0] = 300, 0
    error = project(jnp.array(x), quantize(weight)) - x @ weight.T
    assert np.std(error) < 0.015 * np.std(x @ weight.T)


@pytest.mark.parametrize("is_new, rounds", [(True, True), (False, True), (False, False)])
def test_only_those_who_would_gain_are_told_of_a_newer_jax(monkeypatch, is_new, rounds):
    monkeypatch.setattr("gpt1_jax.model.fast.matmul.HAS_FAST_TRANSPOSED_DOT", is_new)
    assert ("jax 0.12" in Backend(rounds_operands=rounds).advice()) == (rounds and not is_new)


def test_each_card_gets_a_path_that_it_has(monkeypatch):
    def card(capability):
        return SimpleNamespace(platform="gpu", compute_capability=capability, device_kind="card")

    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert choose_backend(ModelConfig(), card("9.0")).kernel == "cudnn"
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    chosen = [choose_backend(ModelConfig(), card(each)) for each in ("7.5", "8.6", "9.0", "12.0")]
    assert [each.dtype for each in chosen] == ["float16", "bfloat16", "bfloat16", "bfloat16"]
    assert choose_backend(ModelConfig(), card("6.1")).dtype == "float32"
    assert [each.kernel for each in chosen] == [None, "cudnn", "hopper", "cudnn"]
    assert choose_backend(ModelConfig(heads=16), card("9.0")).kernel == "cudnn"  # heads of 48
    assert choose_backend(ModelConfig(), card("9.0"), "float32").kernel is None
    with pytest.raises(UserError, match="no bfloat16"):
        choose_backend(ModelConfig(), card("7.5"), "bfloat16")
