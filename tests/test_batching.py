import numpy as np
import pytest

from gpt1_jax.data.batching import Order, Slicing, StepBatches, batches_in_order
from gpt1_jax.data.corpus.splits import Split
from gpt1_jax.data.datasets import Example, Examples, Windows, text_dataset


def counted(batch):
    return batch.target[batch.weight > 0].tolist()


def test_an_epoch_visits_each_window_once_in_a_new_order():
    windows = Windows(np.arange(121), 10, wrap=True)
    batches = StepBatches(windows, Order(windows, 4, seed=0), Slicing(devices=3))
    epochs = [sum((counted(batches(step)) for step in range(n, n + 3)), []) for n in (0, 3)]
    assert all(len(set(epoch)) == len(epoch) == 120 for epoch in epochs)
    assert sorted(epochs[0]) != epochs[0] != epochs[1]
    assert (batches(0).target == (batches(0).ids + 1) % 121).all()


@pytest.mark.parametrize("seed", range(8))
def test_evaluation_counts_each_token_once(seed):
    rng = np.random.default_rng(seed)
    ends = np.cumsum(rng.integers(1, 40, rng.integers(2, 300)))
    tokens, window = np.arange(ends[-1]), int(rng.integers(1, 30))
    for line_ends, first in (None, 1), (ends, 0):
        dataset = text_dataset(Split(tokens, line_ends, line_ends is not None), window)
        batches = [batch for _, batch in batches_in_order(dataset, Slicing(2, 300))]
        assert sorted(sum(map(counted, batches), [])) == list(range(first, len(tokens)))
        assert len({batch.ids.shape for batch in batches}) == 1
        assert line_ends is None or max(batch.positions.max() for batch in batches) < window


def test_packing_keeps_each_steps_examples_in_few_dense_shapes():
    sizes = np.random.default_rng(0).lognormal(3, 0.6, 3000).astype(int) + 2
    examples = [Example(np.array([0]), (np.full(n, 1),), i) for i, n in enumerate(sizes)]
    dataset = Examples(examples, is_task=True)
    order = Order(dataset, 32, seed=0)
    batches = list(map(StepBatches(dataset, order, Slicing()), range(150)))
    for step, batch in enumerate(batches):
        assert sorted(batch.labels.value[batch.labels.weight > 0]) == sorted(order(step))
    assert len({batch.ids.shape for batch in batches}) <= 5
    assert sum((b.example > 0).sum() for b in batches) > 0.8 * sum(b.ids.size for b in batches)


def test_hosts_share_a_step():
    windows = Windows(np.arange(500), 10, wrap=True)
    batches = StepBatches(windows, Order(windows, 14, seed=1), Slicing(devices=4, slices=2))
    shares = [batches(3, host, 2).ids for host in (0, 1)]
    assert (np.concatenate(shares, axis=1) == batches(3).ids).all()


def test_a_gpu_gets_one_shape_of_whole_tiles():
    rng = np.random.default_rng(0)
    ends = np.cumsum(rng.integers(2, 150, 3000))
    dataset = text_dataset(Split(rng.integers(50, size=ends[-1]), ends, True), 512)
    order = Order(dataset, 32, seed=0)
    batches = StepBatches(dataset, order, Slicing(slice_tokens=2**15, one_shape=True))
    [shape] = {batches(step).ids.shape for step in range(200)}
    assert shape[-1] == 192 and shape[1] < 32
    assert batches(199).weight.sum() == dataset.sizes[order(199)].sum()


def test_even_steps_hold_each_example_once_an_epoch_and_about_as_many_tokens():
    sizes = np.random.default_rng(0).geometric(0.05, 320)
    dataset = Examples(
        [Example(np.ones(1, int), (np.ones(n, int),), 0) for n in sizes], is_task=True
    )
    order = Order(dataset, 32, 0, even=True)
    epochs = np.reshape([order(step) for step in range(20)], (2, -1))
    assert (np.sort(epochs) == np.arange(320)).all() and (epochs[0] != epochs[1]).mean() > 0.7
    spreads = [
        np.std([dataset.sizes[each(step)].sum() for step in range(20)])
        for each in (order, Order(dataset, 32, 0))
    ]
    assert spreads[0] < spreads[1] / 3
