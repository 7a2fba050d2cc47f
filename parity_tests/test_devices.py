"""Every way of using several devices gives the one-device result."""

import math
import re
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import optax
import pytest

from gpt1_jax.config import dotted, nested
from gpt1_jax.data.batch import Batch
from gpt1_jax.data.batching import Order, Slicing, StepBatches
from gpt1_jax.data.corpus.splits import Split
from gpt1_jax.data.datasets import text_dataset
from gpt1_jax.model.fast.backend import Backend
from gpt1_jax.model.gpt import GPT
from gpt1_jax.model.losses import Objective
from gpt1_jax.training.parallel import Devices
from gpt1_jax.training.step import init_state, train_step
from parity_tests.shared import SMALL, assert_close, shared_weights

WAYS = {"pmap": {"pmap": True}, "mesh": {}, "sharded": {"shard": True}}


def run(devices, batches, config=SMALL, steps=3):
    optimizer = optax.sgd(0.1, momentum=0.9)  # Adam would hide a wrongly scaled gradient
    state = jax.device_get(init_state(nested(shared_weights(config)), optimizer))
    state = jax.tree.map(devices.place_state, state)
    mesh = None if devices.pmap else devices.mesh
    objective = Objective(GPT(config, Backend(logits_at_once=900, mesh=mesh)))
    step = devices.compile(partial(train_step, objective=objective, optimizer=optimizer), state)
    for index in range(steps):
        state, metrics = step(state, batches(index))
    return state, metrics


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("lines", [False, True])
def test_four_devices_equal_one(way, lines):
    cpus, rng = jax.devices("cpu"), np.random.default_rng(0)
    assert len(cpus) == 4
    ends = np.cumsum(rng.integers(2, 20, 80))
    split = Split(rng.integers(SMALL.vocab_size, size=ends[-1]), ends, lines)
    dataset = text_dataset(split, SMALL.context, wrap=True)
    order = Order(dataset, 11, seed=0)  # which four devices do not divide

    one, expected = run(Devices(cpus[:1]), StepBatches(dataset, order, Slicing()))
    four, metrics = run(
        Devices(cpus, **WAYS[way]), StepBatches(dataset, order, Slicing(4, slices=2))
    )
    assert_close(np.array(metrics), np.array(expected), 2e-5)
    assert_close(four.params, dotted(one.params), 2e-5)
    weight = four.params["blocks_0"]["mlp"]["up"]["weight"]
    assert weight.is_fully_replicated == (way != "sharded")


@pytest.mark.parametrize("way", WAYS)
def test_devices_draw_different_masks(way):
    ids = np.tile(np.arange(SMALL.context, dtype=np.int32), (1, 4, 1))
    devices, config = Devices(jax.devices("cpu"), **WAYS[way]), replace(SMALL, dropout=0.3)
    losses = set()
    for device in 0, 1, 3:  # the same row everywhere, counted on one device at a time
        weight = np.zeros(ids.shape, np.float32)
        weight[0, device] = 1
        batch = Batch(ids, ids, weight)
        losses.add(round(float(run(devices, lambda _, b=batch: b, config, 1)[1].loss), 4))
    assert len(losses) == 3


def test_sharded_state_exchanges_weights_and_never_logits():
    """The devices do not divide this vocabulary, so the embedding is split by its columns."""
    devices, config = Devices(jax.devices("cpu"), shard=True), replace(SMALL, layers=1)
    assert config.vocab_size % 4
    params = jax.tree.map(devices.place_state, nested(shared_weights(config)))
    ids = np.zeros((64, config.context), np.int32)
    batch = devices.place_rows(Batch(ids, ids, np.ones(ids.shape, np.float32)))

    def largest_exchange(mesh):
        gradient = jax.jit(jax.grad(Objective(GPT(config, Backend(mesh=mesh)))))
        text = gradient.lower(params, batch).compile().as_text()
        results = re.findall(r"= (.*) (?:all-reduce|all-gather|all-to-all)(?:-start)?\(", text)
        shapes = re.findall(r"f32\[([\d,]+)\]", " ".join(results))
        return max(math.prod(map(int, shape.split(","))) for shape in shapes)

    assert (
        largest_exchange(devices.mesh) < ids.size * config.vocab_size / 4 <= largest_exchange(None)
    )
