from dataclasses import replace

import jax
import numpy as np
import pytest

from gpt1_jax.batch import Batch
from gpt1_jax.config import ModelConfig, dotted
from gpt1_jax.model.backend import Backend, choose_backend
from gpt1_jax.model.gpt import GPT, to_logits
from gpt1_jax.model.losses import Objective
from gpt1_torch.losses import IGNORED, lm_loss
from parity_tests.shared import SMALL, TOLERANCE, assert_close, both, gradients, tensor

ARCHITECTURES = {
    "gpt1": {},
    "gpt2": {"norm": "pre"},
    "erf": {"gelu": "erf"},
    "untied": {"tied_head": False},
    "mlp_width": {"mlp_width": 40},
    "norm_eps": {"norm_eps": 1e-3},
    "poems": {"norm": "pre", "gelu": "erf", "tied_head": False},
}


def compare(config, backend, rows=3, jax_config=None):
    """Each layer's output, the logits, the loss and every gradient."""
    rng, tolerance = np.random.default_rng(0), TOLERANCE[backend.dtype]
    ids, target = rng.integers(config.vocab_size, size=(2, rows, config.context), dtype=np.int32)
    counted = rng.random(ids.shape) < 0.8
    params, reference = both(config, backend.dtype)
    network = GPT(jax_config or config, backend)

    expected = {}
    for name, module in reference.named_modules():
        if name and name != "blocks" and not name.endswith(("dropout", "gelu")):
            key = name.replace("blocks.", "blocks_")
            module.register_forward_hook(lambda _, __, out, key=key: expected.update({key: out}))
    expected_logits = reference.logits(reference(tensor(ids)))
    expected_loss = lm_loss(reference, tensor(ids), tensor(np.where(counted, target, IGNORED)))
    expected_loss.backward()

    @jax.jit
    def run(params):
        (hidden, _), seen = network.apply({"params": params}, ids, capture_intermediates=True)
        outputs = {name: jax.tree.leaves(calls)[0] for name, calls in dotted(seen).items()}
        batch = Batch(ids, target, counted.astype(backend.dtype))
        loss, grads = jax.value_and_grad(Objective(network))(params, batch)
        return outputs, to_logits(network, params, hidden), loss, grads

    outputs, logits, loss, grads = run(params)
    assert len(expected) >= 2 + 9 * config.layers
    for name, output in expected.items():
        assert_close(outputs[f"intermediates.{name}.__call__"], output, tolerance, name)
    assert_close(logits, expected_logits, tolerance, "logits")
    assert_close(loss, expected_loss, tolerance, "loss")
    assert_close(grads, gradients(reference), tolerance, "gradient of")


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_float32_on_the_fast_paths(name):
    backend = Backend("float32", query_block=10, logits_at_once=800)
    compare(replace(SMALL, **ARCHITECTURES[name]), backend)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_float64_on_plain_attention(name):
    with jax.enable_x64():
        compare(replace(SMALL, **ARCHITECTURES[name]), Backend("float64"))


def test_full_size():
    config = ModelConfig(dropout=0.0)
    compare(config, choose_backend(config, jax.devices()[0], "float32"), rows=1)


@pytest.mark.parametrize("mistake", [{"gelu": "erf"}, {"norm_eps": 1e-6}], ids=str)
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_a_swapped_default_is_caught(mistake, dtype):
    with jax.enable_x64(dtype == "float64"), pytest.raises(AssertionError, match="off by"):
        compare(SMALL, Backend(dtype), jax_config=replace(SMALL, **mistake))
