from contextlib import nullcontext
from dataclasses import replace

import jax
import numpy as np
import pytest

from gpt1_jax.config import ModelConfig
from gpt1_jax.data.batch import Batch
from gpt1_jax.model.fast.backend import Backend, choose_backend
from gpt1_jax.model.gpt import GPT, Operations
from gpt1_torch import parity
from gpt1_torch.parity import in_float64
from parity_tests.shared import SMALL, both

ARCHITECTURES = {
    "gpt1": {},
    "gpt2": {"norm": "pre"},
    "erf": {"gelu": "erf"},
    "untied": {"tied_head": False},
    "mlp_width": {"mlp_width": 40},
    "norm_eps": {"norm_eps": 1e-3},
    "poems": {"norm": "pre", "gelu": "erf", "tied_head": False},
}


def compare(config, ops, rows=3, jax_config=None):
    """Each layer's output, the logits, the loss and every gradient."""
    rng = np.random.default_rng(0)
    ids, target = rng.integers(config.vocab_size, size=(2, rows, config.context), dtype=np.int32)
    batch = Batch(ids, target, (rng.random(ids.shape) < 0.8).astype(ops.dtype))
    params, reference = both(config, ops.dtype)
    results = parity.compare(GPT(jax_config or config, ops), params, reference, batch)
    assert len(results) >= 6 + 22 * config.layers
    for each in results:
        assert each.agrees, f"{each.kind} of {each.name}: off by {each.error:.2g}"


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_float32_on_the_fast_paths(name):
    backend = Backend("float32", query_block=10, logits_at_once=800)
    compare(replace(SMALL, **ARCHITECTURES[name]), backend)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_float64_on_the_plain_operations(name):
    with in_float64():
        compare(replace(SMALL, **ARCHITECTURES[name]), Operations("float64"))


def test_full_size():
    config = ModelConfig(dropout=0.0)
    compare(config, choose_backend(config, jax.devices()[0], "float32"), rows=1)


@pytest.mark.parametrize("mistake", [{"gelu": "erf"}, {"norm_eps": 1e-6}], ids=str)
@pytest.mark.parametrize("dtype", parity.TOLERANCE)
def test_a_swapped_default_is_caught(mistake, dtype):
    precision = in_float64() if dtype == "float64" else nullcontext()
    with precision, pytest.raises(AssertionError, match="off by"):
        compare(SMALL, Backend(dtype), jax_config=replace(SMALL, **mistake))
