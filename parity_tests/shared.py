"""Shared weights and batches, and the comparison that every parity test makes."""

import jax
import numpy as np
import torch

import gpt1_torch
from gpt1_jax import GPT
from gpt1_jax.config import ModelConfig, dotted, nested
from gpt1_torch.parity import relative_error, telling_weights
from gpt1_torch.weights import named

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMALL = ModelConfig(layers=2, width=32, heads=4, context=24, vocab_size=53, dropout=0.0)


def shared_weights(config, dtype="float32", task=None):
    return {name: w.astype(dtype) for name, w in telling_weights(GPT(config), task).items()}


def both(config, dtype="float32", task=None):
    weights = shared_weights(config, dtype, task)
    return jax.device_put(nested(weights)), gpt1_torch.from_weights(config, weights, task).to(
        DEVICE
    )


def tensor(array):
    return torch.tensor(np.asarray(array), device=DEVICE).long()


def gradients(reference):
    return {name: parameter.grad for name, parameter in named(reference).items()}


def assert_close(ours, theirs, tolerance, what=""):
    """Each tensor is held to `tolerance` times its own largest magnitude."""
    if isinstance(ours, dict):
        ours = dotted(ours)
        assert ours.keys() == theirs.keys()
        for name in ours:
            assert_close(ours[name], theirs[name], tolerance, f"{what} {name}")
        return
    assert np.shape(ours) == tuple(theirs.shape if hasattr(theirs, "shape") else ()), what
    error = relative_error(ours, theirs)
    assert error <= tolerance, f"{what}: off by {error:.2g} of its largest magnitude"
